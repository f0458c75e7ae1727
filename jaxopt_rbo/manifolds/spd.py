"""Symmetric positive-definite matrices under the affine-invariant metric."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.dense import diagonal, eye_like, matmul, solve_lower, sym, unfused
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.linalg.scalar_functions import Log, Sqrt
from jaxopt_rbo.linalg.spectral import clip_eigenvalues, expm
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.realified import Realified, parts_in


class PositiveDefinite(Manifold):
    """The set of symmetric positive-definite matrices, whatever the metric."""

    ndim = 2
    requirement = "it must be symmetric with positive eigenvalues"

    def check_shape(self, shape: Shape, name: str) -> None:
        self._check_square(shape, name)

    def contains(self, x: Array) -> Array:
        scale = jnp.sqrt(diagonal(x))
        bound = membership_tolerance(x) * scale[..., :, None] * scale[..., None, :]
        definite = _clear_pivots(x, jnp.linalg.cholesky(x))
        return jnp.all((jnp.abs(x - x.mT) <= bound) & definite[..., None], axis=(-2, -1))

    def nearest(self, x: Array) -> Array:
        x, size = sym(x), jnp.abs(x).sum(-1).max(-1)[..., None, None]
        size = jax.lax.stop_gradient(jnp.where(size > 0, size, 1))
        raised = size * clip_eigenvalues(x / size, least_eigenvalue(x))
        # A matrix that is only badly scaled may have smaller eigenvalues, and stays as it is.
        return jnp.where(self.contains(x)[..., None, None], x, raised)

    def project(self, x: Array, u: Array) -> Array:
        return sym(u)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        return math.prod(shape[:-1]) * (parts_in(dtype) * (shape[-1] - 1) + 2) // 2

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        return self._from_normal(jax.random.normal(key, shape, dtype))

    def _from_normal(self, draws: Array) -> Array:
        # Scaled so that the condition number stays near 17 at any size.
        return expm(draws / math.sqrt(draws.shape[-1]))


class SPD(PositiveDefinite):
    """Symmetric or Hermitian positive-definite matrices, with `<U, V> = tr(X^-1 U X^-1 V)`.

    The retraction is `X + U + U X^-1 U / 2` and `transport` is parallel transport. Float32 holds
    condition numbers up to about 1e6; beyond that use float64.
    """

    def in_parts(self) -> Manifold:
        return Realified(self)

    def frame(self, x: Array) -> _CholeskyFrame:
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
        return _squared_dist(x, y)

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

    def is_sound(self) -> Array:
        # The margin covers a different rounding of the pivots in `contains`.
        return jnp.all(_clear_pivots(4 * self.point, self.factor))


def least_eigenvalue(x: Array) -> float:
    """The least, beside 1 for the greatest, that rounding cannot hide in a matrix like this."""
    return 8 * x.shape[-1] ** 0.5 * float(jnp.finfo(x.dtype).eps)


def _clear_pivots(x: Array, factor: Array) -> Array:
    """Rounding can leave a singular matrix a tiny positive pivot."""
    return diagonal(factor) > jnp.sqrt(2 * jnp.finfo(x.dtype).eps) * jnp.sqrt(diagonal(x))


def _whiten(factor: Array, y: Array) -> Spectrum:
    """`L^-1 y L^-T`. Where its eigenvalues lie far apart, an SVD of its root keeps their digits."""
    inverse = solve_lower(factor, eye_like(factor))
    spectrum = Spectrum.of(unfused(matmul(inverse, y, inverse.mT)))
    factor, y = jax.lax.stop_gradient((factor, y))

    def by_svd(quick: tuple[Array, Array]) -> tuple[Array, Array]:
        vectors, roots, _ = jnp.linalg.svd(solve_lower(factor, jnp.linalg.cholesky(y)))
        return roots**2, vectors

    limit = 1e4 if y.dtype == jnp.float64 else 1e2
    benign = jnp.all(spectrum.values[..., -1] < limit * spectrum.values[..., 0])
    return Spectrum(spectrum.matrix, *when(~benign, by_svd, (spectrum.values, spectrum.vectors)))


@jax.custom_jvp
def _squared_dist(x: Array, y: Array) -> Array:
    return jnp.sum(jnp.log(_whiten(jnp.linalg.cholesky(x), y).values) ** 2, -1)


@functools.partial(_squared_dist.defjvp, symbolic_zeros=True)
def _squared_dist_jvp(
    primals: tuple[Array, Array], tangents: tuple[Any, Any]
) -> tuple[Array, Array]:
    """The gradient at either end is -2 times the logarithm there, which saves an order."""
    ends = [(*primals, tangents[0]), (*primals[::-1], tangents[1])]
    changes = []
    for start, end, tangent in ends:
        if not isinstance(tangent, SymbolicZero):
            frame = SPD().frame(start)
            logarithm = unfused(_whiten(frame.factor, end).map(Log()).matrix)
            changes.append(-2 * jnp.sum(logarithm * frame.coordinates(tangent), (-2, -1)))
    return jnp.sum(logarithm**2, (-2, -1)), functools.reduce(jnp.add, changes)
