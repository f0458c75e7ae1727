"""A diagonal with a few dense rows and columns: the diagonal, rank-k and Heisenberg patterns."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import beside, divide, matmul, norm, sym
from jaxopt_rbo.natural.groups.base import LONGEST_STEP, Factor, limited, pace_of
from jaxopt_rbo.natural.groups.dense import inverse_root, times_transposed

_SHORT_ROW = 64


class Arrow(Factor):
    """Dense rows at the head indices, dense columns at the tail indices, and a diagonal.

    The indices are arrays, so a compiled program can choose them. Every operation is linear in the
    size.
    """

    head: Array
    tail: Array
    rows: Array
    columns: Array
    """Transposed, and zero at the head, whose entries are in `rows`."""
    middle: Array
    """The diagonal; zero at the head and the tail."""

    @classmethod
    def of(cls, size: int, head: ArrayLike, tail: ArrayLike, dtype: DTypeLike) -> Arrow:
        """The identity."""
        head, tail = jnp.asarray(head, jnp.int32), jnp.asarray(tail, jnp.int32)
        rows, columns = (jax.nn.one_hot(index, size, dtype=dtype) for index in (head, tail))
        return cls(head, tail, rows, columns, 1 - rows.sum(0) - columns.sum(0))

    @property
    def size(self) -> int:
        return self.middle.shape[-1]

    def _with(self, **parts: Array) -> Self:
        return dataclasses.replace(self, **parts)

    def identity(self) -> Self:
        return self.of(self.size, self.head, self.tail, self.dtype)  # type: ignore[return-value]

    def apply(self, v: Array) -> Array:
        result = beside(self.middle, v) * v + matmul(v[..., self.tail], self.columns)
        return result.at[..., self.head].set(times_transposed(v, self.rows), unique_indices=True)

    def apply_transposed(self, v: Array) -> Array:
        result = beside(self.middle, v) * v + matmul(v[..., self.head], self.rows)
        return result.at[..., self.tail].add(times_transposed(v, self.columns), unique_indices=True)

    def covariance_terms(self) -> tuple[Array, Array, Array]:
        """A diagonal d and thin A and B, such that `covariance_times` is by `diag(d) + A^T B`."""
        one = self.identity()
        reads, writes = map(jnp.concatenate, ([one.columns, self.rows], [self.columns, one.rows]))
        scaled = writes * self.middle[None]
        onward = scaled + matmul(times_transposed(writes, writes), reads)
        return self.middle**2, jnp.concatenate([reads, scaled]), jnp.concatenate([onward, reads])

    def compose(self, other: Self) -> Self:
        return self._with(
            rows=other.apply_transposed(self.rows),
            columns=self.middle[None] * other.columns
            + matmul(other.columns[:, self.tail], self.columns),
            middle=self.middle * other.middle,
        )

    def inverse(self) -> Self:
        one = self.identity()
        middle = one.middle / jnp.where(one.middle > 0, self.middle, 1)
        corner = jnp.linalg.inv(self.columns[:, self.tail])
        columns = matmul(corner, one.columns - middle[None] * self.columns)
        below = self._with(rows=jnp.zeros_like(self.rows), columns=columns, middle=middle)
        rest = one.rows - below.apply_transposed(self.rows)
        return below._with(rows=matmul(jnp.linalg.inv(self.rows[:, self.head]), rest))

    def log_det(self) -> Array:
        corners = self.rows[:, self.head], self.columns[:, self.tail]
        middle = jnp.where(self.identity().middle > 0, jnp.abs(self.middle), 1)
        return sum((jnp.linalg.slogdet(c)[1] for c in corners if c.size), jnp.log(middle).sum())

    def variances(self) -> Array:
        squares = self.middle**2 + jnp.sum(self.rows**2, 0)
        return squares.at[self.tail].add(jnp.sum(self.columns**2, 1))

    def outer(self, u: Array, v: Array) -> Self:
        def rows_at(index: Array) -> Array:
            return (matmul(u[:, index].T, v) + matmul(v[:, index].T, u)) / 2

        return self._masked(rows_at(self.head), rows_at(self.tail), jnp.sum(u * v, 0))

    def stein(self, draws: Array, gradients: Array) -> Self:
        if self.size <= _SHORT_ROW:
            return self.outer(draws, gradients)

        def rows_at(index: Array) -> Array:
            # The transposed half would spread one entry's error over a whole row, and amplify it.
            rows = matmul(draws[:, index].T, gradients)
            return rows.at[:, index].set(sym(rows[:, index]))

        return self._masked(rows_at(self.head), rows_at(self.tail), jnp.sum(draws * gradients, 0))

    def _masked(self, head_rows: Array, tail_rows: Array, diagonal: Array) -> Self:
        """The natural gradient of a symmetric matrix, from the entries that it needs."""
        one = self.identity()
        in_head, in_tail = one.rows.sum(0)[None], one.columns.sum(0)[None]
        return self._with(
            rows=head_rows * (1 - in_head / 2),
            columns=tail_rows * (1 - in_head - in_tail / 2),
            middle=diagonal * one.middle / 2,
        )

    def bound(self) -> Array:
        return norm(self.rows) + norm(self.columns) + jnp.max(jnp.abs(self.middle))

    def clipped(self) -> Self:
        return self._cut(_shortened)

    def limited(self) -> Self:
        return self._cut(limited)

    def _cut(self, shorten: Callable[[Array], Array]) -> Self:
        middle = jnp.clip(self.middle, -LONGEST_STEP, LONGEST_STEP)
        return self._with(rows=shorten(self.rows), columns=shorten(self.columns), middle=middle)

    def paced(self, pairs: Array, misfit: Array) -> Self:
        # All the misfit's noise falls on a few long rows, and would bias their entries' variances.
        misfit *= 1 if self.size <= _SHORT_ROW else 8
        pace = pace_of(self.head.size + self.tail.size, self.size, pairs, misfit)
        one = self.identity()
        return self._with(
            rows=self.rows * jnp.maximum(one.rows, pace),
            columns=self.columns * jnp.maximum(one.columns, pace),
        )

    def from_diagonal(self, scales: Array) -> Self:
        one = self.identity()
        return one._with(
            rows=one.rows * scales[None],
            columns=one.columns * scales[None],
            middle=one.middle * scales,
        )

    def products(self, probes: int) -> int:
        return self.head.size + self.tail.size + min(probes, self.size)

    def fit_cost(self, probes: int) -> int:
        return self.products(probes) + 2 * self.head.size

    def curvature(self, hessian: Operator, probes: int, seed: ArrayLike) -> Self:
        one = self.identity()
        signs = one.middle[None] * self.probe_rows(probes, seed)
        products = self.whiten(hessian, jnp.concatenate([one.rows, one.columns, signs]))
        head, tail, rest = jnp.split(products, [len(one.rows), len(products) - len(signs)])
        return self._masked(head, tail, jnp.sum(signs * rest, 0))

    def fitted(self, hessian: Operator, probes: int, seed: ArrayLike, rate: Array) -> Self:
        """Eliminate the tail exactly, so that its stiffness is no noise to the other probes."""
        one, factor = self.identity(), self
        if self.tail.size:
            products = self.whiten(hessian, one.columns)
            root = inverse_root(products[:, self.tail])
            shear = -matmul(root.T, matmul(root, products * one.middle[None]))
            factor = one._with(columns=shear + matmul(root.T, one.columns)).compose(self)
        signs = one.middle[None] * self.probe_rows(probes, seed)
        seen = jnp.abs(jnp.sum(signs * factor.whiten(hessian, signs), 0))
        factor = one._with(middle=one.middle * jax.lax.rsqrt(1 - rate + rate * seen)).compose(
            factor
        )
        return factor._with_fitted_head(hessian) if self.head.size else factor

    def _with_fitted_head(self, hessian: Operator) -> Self:
        """The head's fixed point needs the inverse of all the rest: take one exact search to it."""
        one = self.identity()
        products = self.whiten(hessian, one.rows)
        coupling = products * (1 - one.rows.sum(0)[None])
        lengths = jax.vmap(norm)(coupling)[:, None]
        directions = divide(coupling, lengths)
        bends = jnp.sum(directions * self.whiten(hessian, directions), 1, keepdims=True)
        sizes = lengths / jnp.maximum(jnp.abs(bends), 0.1)
        rows = one.rows - sizes * directions
        curvature = times_transposed(rows, self.whiten(hessian, rows))
        return one._with(rows=matmul(inverse_root(curvature), rows)).compose(self)


def _shortened(block: Array) -> Array:
    return block * (LONGEST_STEP / jnp.maximum(norm(block), LONGEST_STEP))
