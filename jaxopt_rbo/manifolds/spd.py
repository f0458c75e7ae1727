"""Symmetric positive-definite matrices under the affine-invariant metric."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import diagonal, eye_like, matmul, solve_lower, sym
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.linalg.scalar_functions import Log, Sqrt
from jaxopt_rbo.linalg.spectral import expm
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape, membership_tolerance


class PositiveDefinite(Manifold):
    """The set of symmetric positive-definite matrices, whatever the metric."""

    ndim = 2
    requirement = "it must be symmetric with positive eigenvalues (add a multiple of the identity)"

    def check_shape(self, shape: Shape, name: str) -> None:
        self._check_square(shape, name)

    def contains(self, x: Array) -> Array:
        scale = jnp.sqrt(diagonal(x))
        bound = membership_tolerance(x) * scale[..., :, None] * scale[..., None, :]
        # Rounding can leave a singular matrix a tiny positive pivot.
        pivots = diagonal(jnp.linalg.cholesky(x))
        definite = pivots > jnp.sqrt(2 * jnp.finfo(x.dtype).eps) * scale
        return jnp.all((jnp.abs(x - x.mT) <= bound) & definite[..., None], axis=(-2, -1))

    def project(self, x: Array, u: Array) -> Array:
        return sym(u)

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * (shape[-1] + 1) // 2

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        # Scaled so that the condition number stays near 17 at any size.
        self.check_shape(shape, "the point")
        return expm(jax.random.normal(key, shape, dtype) / math.sqrt(shape[-1]))


class SPD(PositiveDefinite):
    """Symmetric positive-definite matrices, with `<U, V> = tr(X^-1 U X^-1 V)`.

    The retraction is `X + U + U X^-1 U / 2` and `transport` is parallel transport. Float32 holds
    condition numbers up to about 1e6; beyond that use float64.
    """

    def frame(self, x: Array) -> "_CholeskyFrame":
        return _CholeskyFrame(x, jnp.linalg.cholesky(x))

    def retract(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.retract(frame.coordinates(u))

    def exp(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return sym(frame.tangent(expm(frame.coordinates(u))))

    def log(self, x: Array, y: Array) -> Array:
        frame = self.frame(x)
        return sym(frame.tangent(_whiten(frame.factor, y).map(Log()).matrix))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self._sum(_whiten(self.frame(x).factor, y).map(Log()).matrix ** 2)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        frame = self.frame(x)
        carrier = matmul(frame.factor, _whiten(frame.factor, y).map(Sqrt()).matrix)
        return sym(matmul(carrier, frame.coordinates(u), carrier.mT))


class _CholeskyFrame(Frame):
    """The tangent vector with coordinates m is `L m L^T`, where the point is `L L^T`."""

    factor: Array

    def project(self, m: Array) -> Array:
        return sym(m)

    def tangent(self, m: Array) -> Array:
        return matmul(self.factor, m, self.factor.mT)

    def coordinates(self, u: Array) -> Array:
        return sym(solve_lower(self.factor, solve_lower(self.factor, u).mT))

    def pull(self, euclidean: Array) -> Array:
        return matmul(self.factor.mT, euclidean, self.factor)

    def bend(self, m: Array) -> Array:
        return self.tangent(matmul(m, m)) / 2

    def curvature(self, euclidean: Array) -> Callable[[Array], Array]:
        # One product where differentiating `bend` takes two; the caller's projection does the rest.
        gradient = sym(self.pull(euclidean))
        return lambda m: matmul(m, gradient)

    def retract(self, m: Array) -> Array:
        # Half the point plus half a Gram matrix is positive definite whatever the rounding.
        moved = self.factor + matmul(self.factor, m)
        return sym(self.point + matmul(moved, moved.mT)) / 2

    def extent(self) -> Array:
        return eye_like(self.point)


def _whiten(factor: Array, y: Array) -> Spectrum:
    """`L^-1 y L^-T`. An SVD of its root keeps the digits of the small eigenvalues."""
    root = solve_lower(factor, jnp.linalg.cholesky(y))
    vectors, singular_values, _ = jnp.linalg.svd(jax.lax.stop_gradient(root))
    matrix = sym(solve_lower(factor, solve_lower(factor, y).mT))
    return Spectrum(matrix, singular_values**2, vectors)
