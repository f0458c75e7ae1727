"""Matrices of low rank, held as thin factors."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import (
    beside,
    diagonal,
    eye_like,
    matmul,
    noise,
    solve_lower,
    sym,
    widened,
)
from jaxopt_rbo.linalg.factorisations import qr
from jaxopt_rbo.manifolds.base import Frame, Manifold, Recast, Shape


class LowRank(Manifold):
    """A pair `(L, R)` that stands for `L R^T`, or one factor Y that stands for `Y Y^T`.

    The factors are m x r and n x r, of full rank. The metric is
    `tr(R^T R U^T U') + tr(L^T L V^T V')` (Mishra, Apuroop and Sepulchre, 2012), under which the
    matrix's condition number hardly matters near a minimum. With one factor it is
    `tr(Y^T Y U^T U')`. Operations cost O((m + n) r^2). The retraction adds, and `transport`
    projects. `exp`, `log` and `dist` raise. For a pair, a `shape` is a pair of shapes.

    Tangent vectors leave out the moves that only trade one factor against the other. Solvers allow
    those too if the objective tells the factors apart, as a ridge penalty on them does.
    """

    rows: int | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    """Inside a solver, R lies below L in one array, and L has this many rows."""
    is_quotient: Array | bool = eqx.field(default=True, kw_only=True, repr=False)
    """Whether the objective depends on the product alone."""

    ndim = 2
    requirement = "each factor must have independent columns, so none can be zero"

    def check_shape(self, shape: Shape, name: str) -> None:
        super().check_shape(shape, name)
        if not 1 <= shape[-1] <= shape[-2]:
            raise ValueError(
                f"{name} has shape {shape}, but a factor on LowRank is tall. A pair (L, R) stands "
                "for L @ R.T."
            )

    def factors(self, stacked: Array) -> list[Array]:
        return [stacked] if self.rows is None else jnp.split(stacked, [self.rows], -2)

    def frame(self, x: Array) -> _FactorFrame:
        bases, roots = zip(*map(qr, self.factors(x), strict=True), strict=True)
        inverses = tuple(solve_lower(root.mT, eye_like(root)).mT for root in roots)
        return _FactorFrame(x, self, bases, roots, inverses)

    def contains(self, x: Array) -> Array:
        return self.frame(x).has_full_rank()

    def nearest(self, x: Array) -> Array:
        def mended(factor: Array) -> Array:
            size = jnp.abs(factor).max((-2, -1), keepdims=True)
            size = jnp.finfo(x.dtype).eps ** 0.5 * jnp.where(size > 0, size, 1)
            moved = factor + size * noise(factor.size, x.dtype).reshape(factor.shape)
            return jnp.where(LowRank().contains(factor)[..., None, None], factor, moved)

        return jnp.concatenate(list(map(mended, self.factors(x), strict=True)), -2)

    def project(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.tangent(frame.project(frame.coordinates(u)))

    def retract(self, x: Array, u: Array) -> Array:
        return x + u

    def squared_gap(self, x: Array, y: Array) -> Array:
        return self.inner(x, y - x, y - x)

    def equivalent(self, x: Array) -> Array:
        """Very different factors with the same product."""
        normal = noise(x.shape[-1], x.dtype)[:, None]
        mirror = eye_like(normal.T) - 2 * matmul(normal, normal.T) / jnp.sum(normal**2)
        left, *right = self.factors(matmul(x, beside(mirror, x)))
        if not right:
            return left
        traded = left.at[..., 0].multiply(2**10), right[0].at[..., 0].divide(2**10)
        return jnp.concatenate(traded, -2)

    def dimension(self, shape: Any) -> int:
        manifold, (*batch, rows, rank) = self.for_shape(shape)
        symmetries = rank * (rank - 1) // 2 if manifold.rows is None else rank**2
        return math.prod(batch) * (rows * rank - symmetries)

    def random_point(self, key: Array, shape: Any, dtype: DTypeLike = float) -> Any:
        manifold, stacked = self.for_shape(shape)
        self.check_shape(stacked, "the point")
        draws = jax.random.normal(key, stacked, dtype)
        return draws if manifold is self else tuple(manifold.factors(draws))

    def for_shape(self, shape: Any) -> tuple[LowRank, Shape]:
        if not _is_pair(shape, lambda item: isinstance(item, tuple | list)):
            return self, tuple(shape)
        left, right = map(tuple, shape, strict=True)
        for one in (left, right):
            self.check_shape(one, "A factor")
        if (left[:-2], left[-1]) != (right[:-2], right[-1]):
            raise ValueError(
                f"A pair (L, R) on LowRank stands for L @ R.T, so its shapes cannot be {left} and "
                f"{right}. To have two points of one factor each, put each in a tuple of its own."
            )
        return dataclasses.replace(self, rows=left[-2]), (
            *left[:-2],
            left[-2] + right[-2],
            left[-1],
        )

    def _recast(self, arguments: dict[str, Any]) -> Recast | None:
        if not _is_pair(pair := arguments["x"], lambda item: jnp.asarray(item).ndim >= 2):
            return super()._recast(arguments)
        manifold, _ = self.for_shape([jnp.asarray(factor).shape for factor in pair])

        def stacked(pair: Any, name: str) -> Array:
            return jnp.concatenate([widened(factor, name) for factor in pair], -2)

        return Recast(manifold, stacked, lambda array: type(pair)(manifold.factors(array)))


def _is_pair(value: Any, is_member: Callable[[Any], bool]) -> bool:
    return type(value) in (tuple, list) and len(value) == 2 and all(map(is_member, value))


class _FactorFrame(Frame):
    """Each factor is `basis @ root`. Its coordinates are its change times its partner's `root.T`.

    A lone factor is its own partner.
    """

    manifold: LowRank
    bases: tuple[Array, ...]
    roots: tuple[Array, ...]
    inverses: tuple[Array, ...]

    def project(self, m: Array) -> Array:
        blocks = self.manifold.factors(m)
        overlaps = [matmul(q.mT, a) for q, a in zip(self.bases, blocks, strict=True)]
        rows = zip(blocks, self.bases, overlaps, overlaps[::-1], strict=True)
        share = jnp.where(self.manifold.is_quotient, 0.5, 0).astype(m.dtype)
        return jnp.concatenate([a - matmul(q, share * (t - s.mT)) for a, q, t, s in rows], -2)

    def tangent(self, m: Array) -> Array:
        return self._times_partners(m, [inverse.mT for inverse in self.inverses])

    def coordinates(self, u: Array) -> Array:
        return self._times_partners(u, [root.mT for root in self.roots])

    def pull(self, euclidean: Array) -> Array:
        return self._times_partners(euclidean, list(self.inverses))

    def bend(self, m: Array) -> Array:
        # The geodesic equation is U' R^T R = L V^T V - 2 U sym(R^T V), and the same with L for R.
        factors, moves = map(self.manifold.factors, (self.point, self.tangent(m)), strict=True)
        rows = zip(factors, moves, factors[::-1], moves[::-1], strict=True)
        forces = [
            matmul(own, matmul(v.mT, v)) / 2 - matmul(u, sym(matmul(other.mT, v)))
            for own, u, other, v in rows
        ]
        return self.tangent(self.project(self.pull(jnp.concatenate(forces, -2))))

    def retract(self, m: Array) -> Array:
        return self.point + self.tangent(m)

    def extent(self) -> Array:
        return self.coordinates(self.point)

    def tempered(self, m: Array, error: Array) -> Array:
        """A singular value far below the error moves as slowly as it would in flat space.

        At the metric's full pace it would fit the error of the greater ones. In completion it then
        runs away on entries that are never seen. Zhang, Fattahi and Zhang (2021) damp it likewise.
        """
        matrices = []
        for own, other in zip(self.roots, self.roots[::-1], strict=True):
            _, values, vectors = jnp.linalg.svd(matmul(other, own.mT))
            trust = values / (values + error.astype(values.dtype))
            matrices.append(
                matmul(vectors.mT, jnp.sqrt(trust / trust[..., :1])[..., None] * vectors)
            )
        return self._times_partners(m, matrices)

    def has_full_rank(self) -> Array:
        least = 10 * jnp.finfo(self.point.dtype).eps
        checks = [diagonal(root) > least * jnp.abs(root).max(-2) for root in self.roots]
        return jnp.concatenate(checks, -1).all(-1)

    def is_sound(self) -> Array:
        return self.has_full_rank().all()

    def _times_partners(self, stacked: Array, matrices: list[Array]) -> Array:
        pairs = zip(self.manifold.factors(stacked), matrices[::-1], strict=True)
        return jnp.concatenate([matmul(block, matrix) for block, matrix in pairs], -2)
