"""Positive matrices with given row and column sums."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.dense import as_real
from jaxopt_rbo.linalg.marginals import Marginals, balance
from jaxopt_rbo.linalg.roots import find_root
from jaxopt_rbo.manifolds.base import (
    Manifold,
    Shape,
    is_false,
    just_above_zero,
    membership_tolerance,
)
from jaxopt_rbo.manifolds.simplex import FisherFrame


class Couplings(Manifold):
    """Positive n x m matrices with given marginals, under `<U, V> = sum(U V / X)`.

    The retraction is that of `Simplex`, followed by scaling rows and columns to their sums.
    `transport` projects. `exp`, `log` and `dist` have no closed form, and raise.

    Args:
        rows: the row sums, as a vector or one number for all: `rows=1` gives doubly stochastic
            matrices. By default they are equal, and add up to the columns' total or to 1.
        columns: the same for the column sums.
    """

    rows: Array | None
    columns: Array | None

    ndim = 2
    requirement = (
        "its entries must be positive, with the row and column sums given to Couplings (by default "
        "1 / n and 1 / m; pass rows=1 for doubly stochastic matrices)"
    )

    def __init__(self, rows: ArrayLike | None = None, columns: ArrayLike | None = None) -> None:
        self.rows, self.columns = _as_marginal(rows, "rows"), _as_marginal(columns, "columns")

    def check_shape(self, shape: Shape, name: str) -> None:
        super().check_shape(shape, name)
        for sums, size, axis in (
            (self.rows, shape[-2], "rows"),
            (self.columns, shape[-1], "columns"),
        ):
            if sums is not None and sums.shape[-1] not in (1, size):
                raise ValueError(f"{name} has shape {shape}, but {axis} has {sums.shape[-1]} sums.")
        if self.rows is not None and self.columns is not None:
            with jax.ensure_compile_time_eval():
                ratio = shape[-2] * self.rows.mean(-1) / (shape[-1] * self.columns.mean(-1))
                if is_false(jnp.all(jnp.abs(ratio - 1) <= 1e-5)):
                    raise ValueError(f"rows and columns must have equal totals for shape {shape}.")

    def frame(self, x: Array) -> _CouplingFrame:
        return _CouplingFrame(x, jnp.sqrt(x), Marginals.of(x), *self._sums(x))

    def contains(self, x: Array) -> Array:
        rows, columns = self._sums(x)
        errors = jnp.concatenate([x.sum(-1) / rows, x.sum(-2) / columns], -1) - 1
        return jnp.all(x > 0, (-2, -1)) & jnp.all(jnp.abs(errors) <= membership_tolerance(x), -1)

    def nearest(self, x: Array) -> Array:
        # By duality it is the positive part of x plus a number for each row and for each column.
        (rows, columns), (n, m) = self._sums(x), x.shape[-2:]

        def positive(shifts: Array) -> Array:
            return jnp.maximum(x + shifts[..., :n, None] / m + shifts[..., None, n:] / n, 0)

        def excess(shifts: Array) -> Array:
            sums = positive(shifts).sum(-1) - rows, positive(shifts).sum(-2) - columns
            return jnp.concatenate(sums, -1) / 2

        sums = jnp.concatenate([rows, columns], -1)
        size = sums.max(-1) + jnp.abs(x).max((-2, -1))
        edge = positive(find_root(excess, jnp.zeros_like(sums), size))
        floor = just_above_zero(jnp.minimum(rows[..., None], columns[..., None, :]))
        return balance(jnp.where(edge > 0, edge, floor), rows, columns)

    def project(self, x: Array, u: Array) -> Array:
        return Marginals.of(x).remove(u)

    def retract(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.retract(frame.coordinates(u))

    def squared_gap(self, x: Array, y: Array) -> Array:
        return 4 * self._sum((jnp.sqrt(x) - jnp.sqrt(y)) ** 2)

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-2]) * (shape[-2] - 1) * (shape[-1] - 1)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        weights = jnp.exp(jax.random.normal(key, shape, dtype))
        return balance(weights, *self._sums(weights))

    def _sums(self, point: Array) -> tuple[Array, Array]:
        """The marginals for this point, with totals that agree in its dtype."""
        *batch, n, m = point.shape
        rows, columns = (
            jnp.broadcast_to(1 / size if sums is None else sums, (*batch, size)).astype(point.dtype)
            for sums, size in ((self.rows, n), (self.columns, m))
        )
        total = jnp.sum(columns if self.rows is None else rows, -1, keepdims=True)
        rows, columns = (sums * (total / sums.sum(-1, keepdims=True)) for sums in (rows, columns))
        return rows, columns


class _CouplingFrame(FisherFrame):
    marginals: Marginals
    rows: Array
    columns: Array

    def project(self, m: Array) -> Array:
        return self.coordinates(self.marginals.remove(self.tangent(m)))

    def bend(self, m: Array) -> Array:
        return self.marginals.remove(m * m / 4)

    def retract(self, m: Array) -> Array:
        moved = balance(self._squares(m, self.rows[..., None]), self.rows, self.columns)
        return jnp.maximum(moved, 2 * jnp.finfo(m.dtype).eps * self.point)


def _as_marginal(sums: ArrayLike | None, name: str) -> Array | None:
    if sums is None:
        return None
    with jax.ensure_compile_time_eval():
        sums = jnp.atleast_1d(as_real(sums, name))
        if is_false(jnp.all((sums > 0) & jnp.isfinite(sums))):
            raise ValueError(f"{name} must be positive and finite. Leave out empty {name}.")
    return sums
