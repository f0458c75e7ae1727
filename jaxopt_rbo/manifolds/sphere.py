"""Unit vectors."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import divide, row_dot, safe_sqrt
from jaxopt_rbo.manifolds import angles
from jaxopt_rbo.manifolds.base import Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.realified import Realified, parts_in


class Sphere(EmbeddedManifold):
    """Unit vectors along the last axis, real or complex. A matrix is a stack of unit rows.

    The retraction normalises, and `transport` is parallel transport. Between opposite points,
    which no single shortest path joins, `log` is NaN.
    """

    ndim = 1
    requirement = "its last axis must have norm 1"

    def contains(self, x: Array) -> Array:
        return jnp.abs(self._sum(x * x) - 1) <= membership_tolerance(x)

    def nearest(self, x: Array) -> Array:
        largest = jnp.abs(x).max(-1, keepdims=True)
        return _normalise(jnp.where(largest == 0, 1, divide(x, largest)))

    def project(self, x: Array, u: Array) -> Array:
        return u - x * row_dot(x, u)

    def bend(self, x: Array, u: Array) -> Array:
        return -x * row_dot(u, u) / 2

    def retract(self, x: Array, u: Array) -> Array:
        return _normalise(x + u)

    def exp(self, x: Array, u: Array) -> Array:
        squared = row_dot(u, u)
        return _normalise(angles.cos(squared) * x + angles.sin_ratio(squared) * u)

    def log(self, x: Array, y: Array) -> Array:
        # The shorter of y - x and y + x has the same projection, with less cancellation.
        direction = self.project(x, y - jnp.where(row_dot(x, y) >= 0, x, -x))
        return 2 * _arc_over_chord(x, y) * direction / jnp.sqrt(row_dot(x + y, x + y))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return (row_dot(x - y, x - y) * _arc_over_chord(x, y) ** 2)[..., 0]

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        middle = x + y
        return self.project(y, u - middle * divide(2 * row_dot(middle, u), row_dot(middle, middle)))

    def in_parts(self) -> Manifold:
        return Realified(self)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        return math.prod(shape[:-1]) * (parts_in(dtype) * shape[-1] - 1)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return self._from_normal(jax.random.normal(key, shape, dtype))

    def _from_normal(self, draws: Array) -> Array:
        return _normalise(draws)


def _normalise(a: Array) -> Array:
    return a / jnp.sqrt(row_dot(a, a))


def _arc_over_chord(x: Array, y: Array) -> Array:
    return angles.arcsin_ratio(row_dot(x - y, x - y) / 4, safe_sqrt(row_dot(x + y, x + y)) / 2)
