"""A Newton step for the mean, along the flat directions that a small structure cannot hold.

The natural gradient is tiny along them however much is left to gain, so it can neither get there
nor tell.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.natural.density import Density, mirrored
from jaxopt_rbo.natural.groups.base import Factor

_PAIRS, _JUDGING_GROUPS, _FRACTIONS = 4, 4, (0, 0.1, 0.4, 1)
_MAX_PRODUCTS = 500


def recentre(
    density: Density, mean: Array, factor: Factor, key: Array
) -> tuple[Array, Array, Array]:
    """The shift of the mean, the ELBO that it gains on fresh draws, and the gradients taken."""
    draws = jax.random.normal(key, (1 + _JUDGING_GROUPS, _PAIRS, mean.size), mean.dtype)
    groups = mirrored(jax.vmap(factor.apply_transposed)(draws))
    gradient = density.smoothed_gradient(mean, groups[0])

    def whitened(u: Array) -> Array:
        hessian = density.hessian(mean, groups[0], gradient, lambda _: u)
        return factor.apply(hessian(factor.apply_transposed(u)))

    rtol, cap = Precision.of(mean.dtype).gradient, min(20 * mean.size, _MAX_PRODUCTS)
    solve = cg(whitened, -factor.apply(gradient), rtol=rtol, max_steps=cap)
    step, fractions = factor.apply_transposed(solve.x), jnp.array(_FRACTIONS, mean.dtype)

    def judged(fraction: Array) -> Array:
        return jax.lax.map(density.values, (mean + fraction * step)[None, None] + groups[1:]).mean()

    values = jax.lax.map(judged, fractions)
    gains = jnp.nan_to_num(values - values[0], nan=0, posinf=0)
    shift = jnp.nan_to_num(fractions[jnp.argmax(gains)] * step)
    return shift, gains.max(), 2 * _PAIRS * (solve.products + 1)
