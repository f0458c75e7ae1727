"""Probability vectors."""

import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import row_dot
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.sphere import Sphere

_SPHERE = Sphere()


class Simplex(Manifold):
    """Positive vectors that sum to 1 along the last axis, with `<u, v> = sum(u v / p)`.

    This Fisher metric is that of a sphere of radius 2 in `2 sqrt(p)`. The retraction squares
    `sqrt(p) + u / (2 sqrt(p))` and normalises, so a minimum on the boundary is reached as fast as
    any other. Both it and `exp` reflect off the boundary. `transport` is parallel transport.
    """

    ndim = 1
    requirement = "its entries must be positive and sum to 1 along the last axis"

    def frame(self, x: Array) -> _SimplexFrame:
        return _SimplexFrame(x, jnp.sqrt(x))

    def contains(self, x: Array) -> Array:
        return jnp.all(x > 0, -1) & (jnp.abs(self._sum(x) - 1) <= membership_tolerance(x))

    def nearest(self, x: Array) -> Array:
        project = jnp.vectorize(optax.projections.projection_simplex, signature="(n)->(n)")
        edge = project(x - x.max(-1, keepdims=True)).astype(x.dtype)
        inside = jnp.where(edge > 0, edge, jnp.finfo(x.dtype).eps / x.shape[-1])
        inside /= self._sum(inside, keepdims=True)
        return jnp.where(self.contains(x)[..., None], x / self._sum(x, keepdims=True), inside)

    def project(self, x: Array, u: Array) -> Array:
        return u - x * self._sum(u, keepdims=True)

    def retract(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.retract(frame.coordinates(u))

    def exp(self, x: Array, u: Array) -> Array:
        root = jnp.sqrt(x)
        return jnp.maximum(_SPHERE.exp(root, u / (2 * root)) ** 2, jnp.finfo(x.dtype).tiny)

    def log(self, x: Array, y: Array) -> Array:
        return 2 * jnp.sqrt(x) * _SPHERE.log(jnp.sqrt(x), jnp.sqrt(y))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return 4 * _SPHERE.squared_dist(jnp.sqrt(x), jnp.sqrt(y))

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return jnp.sqrt(y) * _SPHERE.transport(jnp.sqrt(x), jnp.sqrt(y), u / jnp.sqrt(x))

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return jax.nn.softmax(jax.random.normal(key, shape, dtype))


class FisherFrame(Frame):
    """Coordinates are twice the change of the point's entrywise square root."""

    root: Array

    def tangent(self, m: Array) -> Array:
        return self.root * m

    def coordinates(self, u: Array) -> Array:
        return u / self.root

    def pull(self, euclidean: Array) -> Array:
        return self.root * euclidean

    def extent(self) -> Array:
        return self.root

    def mirror(self, step: Array, m: Array) -> Array:
        return jnp.where(self.root + step / 2 < 0, -m, m)

    def _squares(self, m: Array, total: Array | float) -> Array:
        """The moved entries. The floor survives `point + (new - point)`, and never underflows."""
        eps = jnp.finfo(m.dtype).eps
        floor = jnp.maximum(4 * eps * self.point, eps**2 * total)
        return jnp.maximum((self.root + m / 2) ** 2, floor)


class _SimplexFrame(FisherFrame):
    def project(self, m: Array) -> Array:
        return m - self.root * row_dot(self.root, m)

    def bend(self, m: Array) -> Array:
        return (m * m - self.point * row_dot(m, m)) / 4

    def retract(self, m: Array) -> Array:
        squares = self._squares(m, 1.0)
        moved = squares / jnp.sum(squares, -1, keepdims=True)
        return jnp.maximum(moved, 2 * jnp.finfo(m.dtype).eps * self.point)
