"""Arrays of positive numbers."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.manifolds.base import Manifold, Shape, just_above_zero
from jaxopt_rbo.manifolds.euclidean import Euclidean


class Positive(Euclidean):
    """Arrays of positive numbers, flat in their logarithms: `<u, v> = sum(u v / x^2)`.

    The retraction is `x + u + u^2 / (2 x)`, and `transport` is parallel transport.

    Args:
        axes: how many trailing axes make one point. By default the whole array is one point.
    """

    requirement = "its entries must be positive"

    def in_parts(self) -> Manifold:
        return Manifold.in_parts(self)

    def contains(self, x: Array) -> Array:
        return self._sum(~((x > 0) & jnp.isfinite(x))) == 0

    def nearest(self, x: Array) -> Array:
        return jnp.where(x > 0, x, just_above_zero(jnp.abs(x).max(initial=0)))

    def scale(self, x: Array) -> Array:
        return x

    def extent(self, x: Array) -> Array:
        return jnp.ones_like(x)

    def bend(self, x: Array, u: Array) -> Array:
        return u * (u / x) / 2

    def retract(self, x: Array, u: Array) -> Array:
        return x + u + self.bend(x, u)

    def exp(self, x: Array, u: Array) -> Array:
        return x * jnp.exp(u / x)

    def log(self, x: Array, y: Array) -> Array:
        return x * _log_ratio(x, y)

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self._sum(_log_ratio(x, y) ** 2)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return u / x * y

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return jnp.exp(super().random_point(key, shape, dtype))


def _log_ratio(x: Array, y: Array) -> Array:
    near = jnp.abs(y - x) < x / 2
    return jnp.where(near, jnp.log1p(jnp.where(near, y - x, 0) / x), jnp.log(y) - jnp.log(x))
