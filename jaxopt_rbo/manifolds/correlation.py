"""Correlation matrices."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import diagonal, eye_like, matmul, sym
from jaxopt_rbo.linalg.roots import find_root
from jaxopt_rbo.linalg.spectral import clip_eigenvalues
from jaxopt_rbo.manifolds.base import Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.isometric import IsometricManifold
from jaxopt_rbo.manifolds.spd import SPD


class Correlation(IsometricManifold):
    """Positive-definite matrices with a unit diagonal, under the Euclidean-Cholesky metric.

    That metric (Thanwerdas and Pennec, 2022) is flat in the Cholesky factor with its rows scaled to
    a unit diagonal. The retraction is `exp`, and `transport` is parallel transport. Singular
    matrices are infinitely far away; to reach them, write `X = Y Y^T` with Y on `Sphere`.
    """

    ndim = 2
    requirement = "it must be symmetric, with a unit diagonal and positive eigenvalues"

    @property
    def model(self) -> Manifold:
        return _UnitLowerTriangular(axes=2)

    def check_shape(self, shape: Shape, name: str) -> None:
        self._check_square(shape, name)

    def to_model(self, point: Array) -> Array:
        factor = jnp.linalg.cholesky(point)
        return factor / diagonal(factor)[..., None]

    def from_model(self, image: Array) -> Array:
        rows = image / jnp.linalg.norm(image, axis=-1, keepdims=True)
        return _off_diagonal(matmul(rows, rows.mT)) + eye_like(rows)

    def contains(self, x: Array) -> Array:
        return SPD().contains(x) & jnp.all(jnp.abs(diagonal(x) - 1) <= membership_tolerance(x), -1)

    def nearest(self, x: Array) -> Array:
        # By duality it is the definite part of x plus some diagonal (Qi and Sun, 2006).
        def definite(shift: Array) -> Array:
            return clip_eigenvalues(sym(x) + eye_like(x) * shift[..., None], 0)

        def excess(shift: Array) -> Array:
            return diagonal(definite(shift)) - 1

        inside = SPD().nearest(
            definite(find_root(excess, 1 - diagonal(x), 1 + jnp.abs(x).sum(-1).max(-1)))
        )
        roots = jnp.sqrt(diagonal(inside))
        return _off_diagonal(inside / roots[..., None] / roots[..., None, :]) + eye_like(x)

    def project(self, x: Array, u: Array) -> Array:
        return _off_diagonal(u)


class _UnitLowerTriangular(Euclidean):
    def project(self, x: Array, u: Array) -> Array:
        return jnp.tril(u, -1)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1) // 2

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        entries = jax.random.normal(key, shape, dtype) / math.sqrt(shape[-1])
        return jnp.tril(entries, -1) + eye_like(entries)


def _off_diagonal(a: Array) -> Array:
    return sym(a) * (1 - eye_like(a))
