"""Hyperbolic space as a hyperboloid."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import row_dot
from jaxopt_rbo.manifolds.angles import arcsinh_ratio, cosh, sinh_ratio
from jaxopt_rbo.manifolds.base import Frame, Shape, membership_tolerance
from jaxopt_rbo.manifolds.hyperbolic import Hyperbolic
from jaxopt_rbo.manifolds.sphere import Sphere


class Lorentz(Hyperbolic):
    """Vectors with `x[0]^2 - |x[1:]|^2 = 1 / c` and `x[0] > 0`, under the Minkowski product.

    The retraction is `exp`, and `transport` is parallel transport. Rounding moves a point by about
    `eps * x[0]`, which grows exponentially with its distance from the origin.

    Args:
        curvature: -c. Its sign is ignored, so c itself will do.
    """

    requirement = "its first entry must be sqrt(1 / |curvature| + sum of the squares of the rest)"

    def frame(self, x: Array) -> _BoostFrame:
        return _BoostFrame(x, 1 / jnp.sqrt(self._c(x)), self._unit_extent(x))

    def contains(self, x: Array) -> Array:
        time = self.frame(x).lift(x[..., 1:])[..., 0]
        return jnp.abs(x[..., 0] / time - 1) <= membership_tolerance(x)

    def nearest(self, x: Array) -> Array:
        # It lies on the meridian through x, at the one radius where the distance stops falling.
        frame, time, space = self.frame(x), x[..., :1], x[..., 1:]
        heading = Sphere().nearest(space)
        reach = row_dot(space, heading)

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            rises = middle * (2 - time / jnp.hypot(frame.radius, middle)) > reach
            return jnp.where(rises, ends[0], middle), jnp.where(rises, middle, ends[1])

        ends = jnp.zeros_like(reach), reach + jnp.abs(time)
        return frame.lift(heading * jax.lax.fori_loop(0, 60, halve, ends)[0])

    def project(self, x: Array, u: Array) -> Array:
        return u + self._c(x) * _minkowski(x, u) * x

    def retract(self, x: Array, u: Array) -> Array:
        return self.exp(x, u)

    def exp(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.retract(frame.coordinates(u))

    def log(self, x: Array, y: Array) -> Array:
        separation = self._separation(x, y)
        return (y - x - 2 * separation * x) * arcsinh_ratio(separation) / jnp.sqrt(1 + separation)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return u + (x + y) * self._c(x) * _minkowski(y - x, u) / (2 + 2 * self._separation(x, y))

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        u = jax.random.normal(key, shape, dtype)
        return self.frame(u).lift((u * self._unit_extent(u))[..., 1:])

    def _separation(self, x: Array, y: Array) -> Array:
        # Through the ball, where the error grows with x[0]; the Minkowski product's grows with its
        # square.
        start, end = self.frame(x), self.frame(y)
        chord = start.in_ball() - end.in_ball()
        heights = (1 + x[..., :1] / start.radius) * (1 + y[..., :1] / end.radius)
        return row_dot(chord, chord) * heights / 4


class _BoostFrame(Frame):
    """The origin's axes, carried along the geodesic to the point. The first coordinate is zero."""

    radius: Array
    size: Array

    def in_ball(self) -> Array:
        """The point in the unit Poincare ball."""
        return self.point[..., 1:] / (self.radius + self.point[..., :1])

    def lift(self, space: Array) -> Array:
        return _join(jnp.sqrt(self.radius**2 + row_dot(space, space)), space)

    def project(self, m: Array) -> Array:
        return m.at[..., 0].set(0)

    def tangent(self, m: Array) -> Array:
        time = row_dot(self.point[..., 1:], m[..., 1:]) / self.radius
        return _join(time, m[..., 1:] + time * self.in_ball())

    def coordinates(self, u: Array) -> Array:
        space = u[..., 1:] - u[..., :1] * self.in_ball()
        return _join(jnp.zeros_like(space[..., :1]), space)

    def pull(self, euclidean: Array) -> Array:
        along = euclidean[..., :1] + row_dot(self.in_ball(), euclidean[..., 1:])
        space = euclidean[..., 1:] + along * self.point[..., 1:] / self.radius
        return _join(jnp.zeros_like(along), space)

    def bend(self, m: Array) -> Array:
        return self.point * row_dot(m, m) / (2 * self.radius**2)

    def retract(self, m: Array) -> Array:
        squared = row_dot(m, m) / self.radius**2
        moved = cosh(squared) * self.point + sinh_ratio(squared) * self.tangent(m)
        return self.lift(moved[..., 1:])

    def extent(self) -> Array:
        return self.size


def _join(time: Array, space: Array) -> Array:
    return jnp.concatenate([time, space], -1)


def _minkowski(a: Array, b: Array) -> Array:
    return row_dot(a[..., 1:], b[..., 1:]) - a[..., :1] * b[..., :1]
