"""Hyperbolic space as the inside of a ball."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import row_dot, unfused
from jaxopt_rbo.manifolds.angles import arcsinh_ratio, tanh_ratio
from jaxopt_rbo.manifolds.base import Shape
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.hyperbolic import Hyperbolic


class PoincareBall(Hyperbolic, EmbeddedManifold):
    """Vectors with `c |x|^2 < 1` along the last axis; `<u, v> = 4 u.v / (1 - c |x|^2)^2`.

    The retraction follows the geodesic, for at most `5 / sqrt(c)`; `transport` is parallel. The
    dtype holds points up to about `35 / sqrt(c)` from the origin, or `15 / sqrt(c)` in float32;
    steps stop there.

    Args:
        curvature: -c. Its sign is ignored, so c itself will do.
    """

    requirement = "its last axis must have a norm below 1 / sqrt(|curvature|)"

    def contains(self, x: Array) -> Array:
        return self._room(x)[..., 0] > 0

    def nearest(self, x: Array) -> Array:
        return x * _pull_inside(self._c(x) * row_dot(x, x))

    def scale(self, x: Array) -> Array:
        return self._room(x) / 2

    def extent(self, x: Array) -> Array:
        return self._unit_extent(x)

    def project(self, x: Array, u: Array) -> Array:
        return u

    def bend(self, x: Array, u: Array) -> Array:
        return self._c(x) * (row_dot(u, u) * x - 2 * row_dot(x, u) * u) / self._room(x)

    def retract(self, x: Array, u: Array) -> Array:
        c, room = self._c(x), self._room(x)
        # Moebius addition of `rate * u`. Its length is bounded, so three dot products do for all.
        length = c * row_dot(u, u) / room**2
        rate = jax.lax.rsqrt(1 + 1.02 * length)
        reach, rate = length * rate**2, rate / room
        shrink = room / (1 + 2 * c * rate * row_dot(x, u) + (1 - room) * reach)
        inside = _pull_inside(1 - shrink * (1 - reach))
        return unfused(inside * (1 + shrink * reach)) * x + unfused(inside * shrink * rate) * u

    def exp(self, x: Array, u: Array) -> Array:
        c, room = self._c(x), self._room(x)
        w = u / room
        w *= tanh_ratio(c * row_dot(w, w))
        # Moebius addition of w, arranged so that nothing cancels near the boundary.
        reach = c * row_dot(w, w)
        y = x + room * (w + reach * x) / (room * (1 - reach) + c * row_dot(x + w, x + w))
        return y * _pull_inside(c * row_dot(y, y))

    def log(self, x: Array, y: Array) -> Array:
        room, separation = self._room(x), self._separation(x, y)
        heading = room * (y - x) - self._c(x) * row_dot(y - x, y - x) * x
        return heading * arcsinh_ratio(separation) / (self._room(y) * jnp.sqrt(1 + separation))

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        c, start, end, chord = self._c(x), self._room(x), self._room(y), y - x

        def turn(w: Array) -> Array:
            return c * (x * row_dot(chord, w) - chord * row_dot(x, w))

        gap, turned = c * row_dot(chord, chord), turn(u)
        gyration = ((start + end + gap) * turned + 2 * turn(turned)) / (start * end + gap)
        return (u + gyration) * (end / start)

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        u = jax.random.normal(key, shape, dtype)
        return self.exp(jnp.zeros_like(u), u * self._unit_extent(u) / 2)

    def _room(self, x: Array) -> Array:
        """`1 - c |x|^2`."""
        return 1 - self._c(x) * row_dot(x, x)

    def _separation(self, x: Array, y: Array) -> Array:
        start, end = self._room(x), self._room(y)
        inside = (start > 0) & (end > 0)
        return self._c(x) * row_dot(x - y, x - y) / jnp.where(inside, start * end, jnp.nan)


def _pull_inside(squared_radius: Array) -> Array:
    """The factor that keeps a point a few roundings away from the boundary."""
    edge = 1 - 8 * jnp.finfo(squared_radius.dtype).eps
    return jnp.sqrt(edge / jnp.maximum(squared_radius, edge))
