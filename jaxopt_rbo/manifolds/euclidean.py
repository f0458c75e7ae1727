"""Flat space."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.manifolds.base import Manifold, Shape
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.realified import parts_in


class Euclidean(EmbeddedManifold):
    """Unconstrained arrays.

    Args:
        axes: how many trailing axes make one point. By default the whole array is one point.
    """

    axes: int | None = eqx.field(static=True, default=None, kw_only=True)

    ndim = 0
    requirement = "its entries must be finite"

    def contains(self, x: Array) -> Array:
        return self._sum(~jnp.isfinite(x)) == 0

    def nearest(self, x: Array) -> Array:
        return x

    def project(self, x: Array, u: Array) -> Array:
        return u

    def bend(self, x: Array, u: Array) -> Array:
        return jnp.zeros_like(u)

    def retract(self, x: Array, u: Array) -> Array:
        return x + u

    def exp(self, x: Array, u: Array) -> Array:
        return x + u

    def log(self, x: Array, y: Array) -> Array:
        return y - x

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self._sum((y - x) ** 2)

    def in_parts(self) -> Manifold:
        return Euclidean(axes=None if self.axes is None else self.axes + 1)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        return parts_in(dtype) * math.prod(shape)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return jax.random.normal(key, shape, dtype)

    def _sum(self, a: Array, keepdims: bool = False) -> Array:
        axes = None if self.axes is None else tuple(range(-self.axes, 0))
        return jnp.sum(a, axis=axes, keepdims=keepdims)


def is_curved(manifold: Manifold) -> bool:
    return type(manifold) is not Euclidean
