"""Unit vectors."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import divide, safe_sqrt
from jaxopt_rbo.manifolds.base import Shape, membership_tolerance
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold

_TERMS = 8
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(_TERMS)]
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(_TERMS)]
_ARC_OVER_CHORD = [math.comb(2 * k, k) / (16**k * (2 * k + 1)) for k in range(_TERMS)]


class Sphere(EmbeddedManifold):
    """Unit vectors along the last axis. A matrix is a stack of unit rows.

    The retraction normalises, and `transport` is parallel transport. Between opposite points,
    which no single shortest path joins, `log` is NaN.
    """

    ndim = 1
    requirement = "its last axis must have norm 1 (divide by the norm)"

    def contains(self, x: Array) -> Array:
        return jnp.abs(self._sum(x * x) - 1) <= membership_tolerance(x)

    def project(self, x: Array, u: Array) -> Array:
        return u - x * _dot(x, u)

    def bend(self, x: Array, u: Array) -> Array:
        return -x * _dot(u, u) / 2

    def retract(self, x: Array, u: Array) -> Array:
        return _normalise(x + u)

    def exp(self, x: Array, u: Array) -> Array:
        squared = _dot(u, u)
        cosine = _even(_COSINE, squared, lambda q: jnp.cos(jnp.sqrt(q)))
        sinc = _even(_SINC, squared, lambda q: jnp.sin(jnp.sqrt(q)) / jnp.sqrt(q))
        return _normalise(cosine * x + sinc * u)

    def log(self, x: Array, y: Array) -> Array:
        # The shorter of y - x and y + x has the same projection, with less cancellation.
        direction = self.project(x, y - jnp.where(_dot(x, y) >= 0, x, -x))
        return 2 * _arc_over_chord(x, y) * direction / jnp.sqrt(_dot(x + y, x + y))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return (_dot(x - y, x - y) * _arc_over_chord(x, y) ** 2)[..., 0]

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        middle = x + y
        return self.project(y, u - middle * divide(2 * _dot(middle, u), _dot(middle, middle)))

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        return _normalise(jax.random.normal(key, shape, dtype))


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-1, keepdims=True)


def _normalise(a: Array) -> Array:
    return a / jnp.sqrt(_dot(a, a))


def _even(series: list[float], squared: Array, formula: Callable[[Array], Array]) -> Array:
    """An even function of a length, given its square: by series near 0, so that it stays smooth."""
    small = squared < 0.03
    near = jnp.polyval(jnp.array(series[::-1], squared.dtype), jnp.where(small, squared, 0))
    return jnp.where(small, near, formula(jnp.where(small, 1, squared)))


def _arc_over_chord(x: Array, y: Array) -> Array:
    across = safe_sqrt(_dot(x + y, x + y))
    return _even(
        _ARC_OVER_CHORD,
        _dot(x - y, x - y),
        lambda q: 2 * jnp.arctan2(jnp.sqrt(q), across) / jnp.sqrt(q),
    )
