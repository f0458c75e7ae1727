"""A Newton step for the mean, along the flat directions that a small structure cannot hold.

The natural gradient is tiny along them however much is left to gain, so it can neither get there
nor tell.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.autodiff import linearize
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.linalg.draws import normal
from jaxopt_rbo.loop.solution import MinimizeCounts
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.natural.groups.base import Factor

_PAIRS, _JUDGING_PAIRS, _FRACTIONS = 4, 16, (0, 0.1, 0.4, 1)


def recentre(
    density: Objective, chart: Chart, mean: Array, factor: Factor, seed: Array, enabled: Array
) -> tuple[Array, Array, MinimizeCounts]:
    """The new mean, the ELBO that it gains on fresh samples, and the cost."""
    draws = normal(seed, (_PAIRS + _JUDGING_PAIRS, mean.size), mean.dtype)

    def loss(shift: Array, half: Array) -> Array:
        points = factor.colour(mean, shift[None] + jnp.concatenate([half, -half]))
        return -jax.vmap(lambda w: density(chart.parts(w))[0])(points).mean()

    origin = Chart.at((Euclidean(),), [jnp.zeros_like(mean)], mean.dtype)
    _, here, hessian = linearize(lambda x: (loss(x[0], draws[:_PAIRS]), None), origin)
    cap = jnp.where(enabled, min(20 * mean.size, 500), 0)
    solve = cg(hessian, -here.gradient, rtol=density.precision.gradient, max_steps=cap)
    fractions, groups = (
        jnp.array(_FRACTIONS, mean.dtype),
        draws[_PAIRS:].reshape(-1, _PAIRS, mean.size),
    )

    def judged(fraction: Array) -> Array:
        return jax.lax.map(lambda half: loss(fraction * solve.x, half), groups).mean()

    losses = jax.lax.map(judged, fractions)
    gains = jnp.nan_to_num(losses[0] - losses, nan=0, posinf=0)
    shift = jnp.nan_to_num(fractions[jnp.argmax(gains)] * solve.x)
    gradients = 2 * (_PAIRS + len(fractions) * _JUDGING_PAIRS)
    counts = MinimizeCounts(jnp.int32(gradients), 2 * _PAIRS * solve.products)
    return factor.colour(mean, shift), gains.max(), counts
