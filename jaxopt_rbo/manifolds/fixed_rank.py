"""Matrices of one rank."""

import math
import operator
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import matmul, solve_lower
from jaxopt_rbo.linalg.factorisations import q_factor, qr
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape, just_above_zero, membership_tolerance


class FixedRank(Manifold):
    """m x n matrices of exactly this rank, held as whole matrices, under the ambient metric.

    Operations cost O(m n rank). The retraction projects `X + U` on the columns of `(X + U) V`, for
    the row space V of X; it is the truncated SVD to second order, and unlike that is smooth where
    singular values repeat. `transport` projects. `exp`, `log` and `dist` raise.
    """

    rank: int = eqx.field(static=True, converter=operator.index)

    ndim = 2
    requirement = "it must have exactly the given rank"

    def check_shape(self, shape: Shape, name: str) -> None:
        super().check_shape(shape, name)
        if not 1 <= self.rank <= min(shape[-2:]):
            raise ValueError(f"{name} has shape {shape}, so it cannot have rank {self.rank}.")

    def frame(self, x: Array) -> _SubspaceFrame:
        # Random combinations of the columns span them; a second pass removes the bad luck.
        sketch = np.random.default_rng(0).normal(size=(x.shape[-1], self.rank)).astype(x.dtype)
        right = q_factor(matmul(q_factor(matmul(x, jnp.asarray(sketch))).mT, x).mT)
        left, core = qr(matmul(x, right))
        return _SubspaceFrame(x, left, core, right)

    def contains(self, x: Array) -> Array:
        frame = self.frame(x)
        values = jnp.linalg.svdvals(frame.core)
        rest = (x - matmul(frame.left, frame.core, frame.right.mT)) / values[..., :1, None]
        full = values[..., -1] > 10 * jnp.finfo(x.dtype).eps * values[..., 0]
        return full & (jnp.sqrt(self._sum(rest**2)) <= membership_tolerance(x))

    def nearest(self, x: Array) -> Array:
        left, values, right = jnp.linalg.svd(x, full_matrices=False)
        kept = jnp.maximum(values, 100 * just_above_zero(values[..., :1]))[..., None, : self.rank]
        return matmul(left[..., : self.rank] * kept, right[..., : self.rank, :])

    def project(self, x: Array, u: Array) -> Array:
        return self.frame(x).project(u)

    def retract(self, x: Array, u: Array) -> Array:
        return self.frame(x).retract(u)

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-2]) * (shape[-2] + shape[-1] - self.rank) * self.rank

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        *batch, m, n = shape
        factors = jax.random.normal(key, (*batch, m + n, self.rank), dtype)
        return matmul(factors[..., :m, :], factors[..., m:, :].mT) / math.sqrt(self.rank)


class _SubspaceFrame(Frame):
    """The point is `left @ core @ right.T`, with an upper-triangular core."""

    left: Array
    core: Array
    right: Array

    def project(self, m: Array) -> Array:
        outside = _without(self.left, matmul(m, self.right))
        return matmul(self.left, matmul(self.left.mT, m)) + matmul(outside, self.right.mT)

    def tangent(self, m: Array) -> Array:
        return m

    def coordinates(self, u: Array) -> Array:
        return u

    def pull(self, euclidean: Array) -> Array:
        return euclidean

    def bend(self, m: Array) -> Array:
        columns = _without(self.left, matmul(m, self.right))
        rows = _without(self.right, matmul(self.left.mT, m).mT).mT
        return matmul(columns, solve_lower(self.core.mT, rows, transposed=True))

    def curvature(self, euclidean: Array) -> Callable[[Array], Array]:
        # Only the normal part matters, and a large tangent part would leave its rounding behind.
        return super().curvature(euclidean - self.project(euclidean))

    def retract(self, m: Array) -> Array:
        moved = self.point + m
        left = q_factor(matmul(moved, self.right))
        return matmul(left, matmul(left.mT, moved))

    def extent(self) -> Array:
        return self.point


def _without(basis: Array, a: Array) -> Array:
    return a - matmul(basis, matmul(basis.mT, a))
