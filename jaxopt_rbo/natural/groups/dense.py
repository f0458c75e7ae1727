"""Full and triangular matrices."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.branching import cond, in_groups
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import diagonal, eye_like, matmul, norm, solve_lower, sym
from jaxopt_rbo.natural.groups.base import Factor, limited, pace_of

_LEAST_CURVATURE = 1e-4
"""How far a fit to an indefinite Hessian may lower the precision: it is near an inflection."""


class Square(Factor):
    """A matrix held whole."""

    array: Array

    @property
    def size(self) -> int:
        return self.array.shape[-1]

    def _with(self, array: Array) -> Self:
        return dataclasses.replace(self, array=array)

    def identity(self) -> Self:
        return self._with(eye_like(self.array))

    def apply(self, v: Array) -> Array:
        return times_transposed(v, self.array)

    def apply_transposed(self, v: Array) -> Array:
        return matmul(v, self.array)

    def compose(self, other: Self) -> Self:
        return self._with(matmul(self.array, other.array))

    def variances(self) -> Array:
        return jnp.sum(self.array**2, -2)

    def bound(self) -> Array:
        return norm(self.array)

    def limited(self) -> Self:
        return self._with(limited(self.array))

    def paced(self, pairs: Array, misfit: Array) -> Self:
        pace = pace_of(self.size, self.size, pairs, misfit)
        return self._with(self.array * jnp.maximum(eye_like(self.array), pace))

    def from_diagonal(self, scales: Array) -> Self:
        return self._with(jnp.diag(scales))

    def products(self, probes: int) -> int:
        return self.size

    def probe_rows(self, probes: int, seed: ArrayLike) -> Array:
        return eye_like(self.array)


class Dense(Square):
    def inverse(self) -> Self:
        return self._with(jnp.linalg.inv(self.array))

    def log_det(self) -> Array:
        return jnp.linalg.slogdet(self.array)[1]

    def outer(self, u: Array, v: Array) -> Self:
        return self._with(sym(matmul(u.T, v)) / 2)

    def moved_along(self, rows: Array, weights: Array) -> Self:
        # The step has low rank, so `h(-M) K` needs no product of two full matrices.
        gram, half = times_transposed(rows, rows), weights / 2
        length = jnp.sqrt(jnp.maximum(jnp.sum(jnp.outer(half, half) * gram**2), 1))
        half = half / length
        core = jnp.outer(half, half) * gram / 2 - jnp.diag(half)
        return self._with(self.array + matmul(matmul(core, rows).T, matmul(rows, self.array)))

    def fitted(self, hessian: Operator, probes: int, seed: ArrayLike, rate: Array) -> Self:
        whitened = self.apply(in_groups(jax.vmap(hessian), self.array))
        return self._with(matmul(inverse_root(whitened), self.array))


class Triangle(Square):
    lower: bool = eqx.field(static=True)

    def inverse(self) -> Self:
        inverse = solve_lower(self.array if self.lower else self.array.T, eye_like(self.array))
        return self._with(inverse if self.lower else inverse.T)

    def log_det(self) -> Array:
        return jnp.sum(jnp.log(jnp.abs(diagonal(self.array))))

    def outer(self, u: Array, v: Array) -> Self:
        x = sym(matmul(u.T, v))
        return self._with((jnp.tril if self.lower else jnp.triu)(x) - eye_like(x) * x / 2)


def times_transposed(v: Array, matrix: Array) -> Array:
    """`v @ matrix.T`."""
    return matmul(matrix, v) if v.ndim == 1 else matmul(v, matrix.T)


def inverse_root(curvature: Array) -> Array:
    """N with `N |Y| N^T = I` for a whitened Hessian Y, as far as one fit may go.

    This is the group update with `expm` and the step `log|Y| / 2`, which agrees with the natural
    gradient `(Y - I) / 2` near the fixed point and reaches it at once.
    """
    curvature = sym(curvature)

    def by_eigenvalues() -> Array:
        values, vectors = jnp.linalg.eigh(curvature, symmetrize_input=False)
        rounding = jnp.finfo(values.dtype).eps * jnp.max(jnp.abs(values))
        roots = jax.lax.rsqrt(jnp.maximum(jnp.abs(values), _LEAST_CURVATURE + rounding))
        return matmul(vectors * roots[None], vectors.T)

    if not curvature.size:
        return curvature
    quick = solve_lower(jnp.linalg.cholesky(curvature), eye_like(curvature))
    return cond(jnp.isfinite(quick).all(), lambda: quick, by_eigenvalues)
