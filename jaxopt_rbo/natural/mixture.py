"""Mixtures of structured Gaussians."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg.branching import scan
from jaxopt_rbo.linalg.dense import beside
from jaxopt_rbo.linalg.meshes import varied, varying_along, varying_axes
from jaxopt_rbo.loop.inputs import as_draws
from jaxopt_rbo.manifolds.base import is_false
from jaxopt_rbo.natural.gaussian import Gaussian, log_density, require_one
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.vectors import to_tree, to_variances, to_vector, to_vector_like


class Components(eqx.Module):
    """Gaussians of one structure over vectors, stacked along a first axis."""

    means: Array
    factors: Factor
    log_weights: Array

    def mean_of(self, values: Array) -> Array:
        """The weighted mean of a number for each component."""
        return jnp.sum(jnp.exp(self.log_weights) * values)

    def colour(self, noise: Array) -> Array:
        """Each component's own rows of noise, as points."""
        offsets = jax.vmap(lambda factor, z: factor.apply_transposed(z))(self.factors, noise)
        return self.means[:, None] + offsets

    def log_prob(self, points: Array) -> Array:
        return self.log_prob_function()(points)

    def log_prob_function(self) -> Callable[[Array], Array]:
        """`log_prob` for many calls, which inverts the factors once."""
        roots = jax.vmap(lambda factor: factor.inverse())(self.factors)
        peaks = self.log_weights + self.peaks

        def log_prob(points: Array) -> Array:
            def under(mean: Array, root: Factor, peak: Array) -> Array:
                return (
                    peak
                    - jnp.sum(root.apply_transposed(points - beside(mean, points)) ** 2, -1) / 2
                )

            return jax.nn.logsumexp(jax.vmap(under)(self.means, roots, peaks), 0)

        return log_prob

    @property
    def peaks(self) -> Array:
        """Each component's own log density at its mean."""
        return jax.vmap(log_density)(self.factors, jnp.zeros_like(self.means))


class Mixture(eqx.Module):
    """A weighted sum of Gaussians. `Mixture.of` builds one, and `mixture[i]` is a component."""

    stacked: Components
    like: PyTree

    @classmethod
    def of(cls, components: Sequence[Gaussian], weights: ArrayLike | None = None) -> Mixture:
        """From Gaussians of one shape and structure. The weights are equal unless given."""
        if not components or not all(isinstance(c, Gaussian) for c in components):
            raise TypeError("components must be a list of one or more rbo.natural.Gaussian.")
        like, forms = components[0].mean, [jax.eval_shape(c.factor.unit) for c in components]
        if not eqx.tree_equal(*forms):
            raise ValueError("The components must all have one size, dtype and structure.")
        means = jnp.stack([to_vector_like(like, c.mean, "Each mean") for c in components])
        factors = jax.tree.map(lambda *a: jnp.stack(a), *(c.factor for c in components))
        weights = jnp.asarray(jnp.ones(len(means)) if weights is None else weights, means.dtype)
        if weights.shape != (len(means),) or is_false(jnp.all(weights > 0)):
            raise ValueError(f"weights must be {len(means)} positive numbers, got {weights}.")
        return cls(Components(means, factors, jnp.log(weights / weights.sum())), like)

    @property
    def _one(self) -> Components:
        require_one(self.stacked.means.ndim == 2)
        return self.stacked

    def __len__(self) -> int:
        return self.stacked.log_weights.shape[-1]

    def __getitem__(self, index: int) -> Gaussian:
        index = range(len(self))[index]
        one = jax.tree.map(lambda leaf: leaf[index], self._one)
        return Gaussian(to_tree(self.like, one.means), one.factors)

    @property
    def weights(self) -> Array:
        return jnp.exp(self.stacked.log_weights)

    @property
    def mean(self) -> PyTree:
        return to_tree(self.like, self._average(self._one.means))

    @property
    def variance(self) -> PyTree:
        """The marginal variances, in the structure of the mean."""
        within = jax.vmap(lambda factor: factor.variances())(self._one.factors)
        between = (self.stacked.means - to_vector(self.mean)[None]) ** 2
        return to_variances(self.like, self._average(within + between))

    def sample(self, key: Array, n: int | None = None) -> PyTree:
        """n points, along a new first axis of every leaf; without n, one point."""
        key, lead = as_draws(key, n)
        stacked, count = self._one, math.prod(lead)
        for_choice, for_noise = jax.random.split(key)
        with varying_along(varying_axes(stacked)):
            for_choice, for_noise = varied((for_choice, for_noise))
        chosen = jax.random.categorical(for_choice, stacked.log_weights, shape=(count, 1))
        noise = jax.random.normal(for_noise, (count, stacked.means.shape[-1]), stacked.means.dtype)

        def fill(points: Array, one: tuple[Array, Array, Factor]) -> tuple[Array, None]:
            index, mean, factor = one
            return jnp.where(chosen == index, factor.colour(mean, noise), points), None

        points, _ = scan(fill, noise, (jnp.arange(len(self)), stacked.means, stacked.factors))
        return to_tree(self.like, points[0] if n is None else points)

    def log_prob(self, x: PyTree) -> Array:
        """The log density at one point."""
        return self._one.log_prob(to_vector_like(self.like, x, "x"))

    def _average(self, rows: Array) -> Array:
        return jnp.sum(self.weights[:, None] * rows, 0)
