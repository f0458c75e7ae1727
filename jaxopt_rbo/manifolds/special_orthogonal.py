"""Rotations."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import eye_like, matmul, skew, sym
from jaxopt_rbo.linalg.factorisations import polar
from jaxopt_rbo.manifolds.angles import angle_over_sine
from jaxopt_rbo.manifolds.base import Manifold, Shape
from jaxopt_rbo.manifolds.stiefel import Stiefel


class SpecialOrthogonal(Stiefel):
    """Orthogonal matrices of determinant 1. Tangent vectors are `x @ skew`.

    The metric is the ambient one, so a turn by an angle t has length `sqrt(2) t`. The retraction is
    the Q factor, and `transport` keeps the skew factor. At a half turn `log` is NaN.
    """

    requirement = "it must be orthogonal with determinant 1"

    def in_parts(self) -> Manifold:
        return Manifold.in_parts(self)

    def check_shape(self, shape: Shape, name: str) -> None:
        self._check_square(shape, name)

    def contains(self, x: Array) -> Array:
        return super().contains(x) & (jnp.linalg.det(x) > 0)

    def nearest(self, x: Array) -> Array:
        # A reflection turns back along the direction that x stretches least.
        q, weakest = polar(x), jnp.linalg.svd(jax.lax.stop_gradient(x))[2][..., -1:, :]
        reflects = (jnp.linalg.det(q) < 0)[..., None, None]
        return jnp.where(reflects, q - 2 * matmul(q, weakest.mT, weakest), q)

    def project(self, x: Array, u: Array) -> Array:
        return self.transport(x, x, u)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return matmul(y, skew(matmul(x.mT, u)))

    def log(self, x: Array, y: Array) -> Array:
        spin, unique = _logarithm(matmul(x.mT, y))
        return jnp.where(unique[..., None, None], matmul(x, spin), jnp.nan)

    def squared_dist(self, x: Array, y: Array) -> Array:
        spin, unique = _logarithm(matmul(x.mT, y))
        sines, cosines = (jnp.linalg.svdvals(jax.lax.stop_gradient(a)) for a in (x - y, x + y))
        by_angles = jnp.sum((2 * jnp.arctan2(sines, cosines[..., ::-1])) ** 2, -1)
        return jnp.where(unique, self._sum(spin**2), by_angles)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        q = super().random_point(key, shape, dtype)
        return q.at[..., 0].multiply(jnp.sign(jnp.linalg.det(q))[..., None])


def _logarithm(rotation: Array) -> tuple[Array, Array]:
    """The skew logarithm, and whether the rotation is far enough from a half turn to have one."""
    half = polar(eye_like(rotation) + rotation)
    # Near a half turn the root loses digits; what is left of the rotation after it restores them.
    rest = matmul(half.mT, rotation, half.mT)
    spin = skew(2 * matmul(half, angle_over_sine(sym(half))) + rest)
    limit = jnp.finfo(rotation.dtype).eps ** 0.5
    return spin, jnp.all(jnp.abs(rest - eye_like(rest)) <= limit, axis=(-2, -1))
