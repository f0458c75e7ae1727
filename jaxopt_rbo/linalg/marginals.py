"""Scaling the rows and columns of a positive matrix to given sums."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, solve_lower

_MAX_ROUNDS = 200


class Marginals(NamedTuple):
    """How the sums of a positive matrix respond to scaling its rows and columns, factorised."""

    matrix: Array
    factor: Array
    """For the shorter side, once the longer one is eliminated."""

    @classmethod
    def of(cls, matrix: Array) -> Marginals:
        tall = matrix.mT if _is_wide(matrix) else matrix
        columns = tall.sum(-2, keepdims=True)
        links = matmul(tall.mT, tall / tall.sum(-1, keepdims=True))
        identity = eye_like(links)
        links *= 1 - identity
        # A Laplacian, with its diagonal summed so that nothing cancels. Near the boundary its graph
        # falls apart, which the shift covers; the last term fixes the scaling that changes nothing.
        shift = 8 * jnp.finfo(matrix.dtype).eps * columns
        system = identity * (links.sum(-2, keepdims=True) + shift) - links
        system += columns.mT * (columns / columns.sum(-1, keepdims=True))
        return cls(matrix, jnp.linalg.cholesky(system))

    def exponents(self, rows: Array, columns: Array) -> Array:
        """The `a_i + b_j` for which `matrix * (a_i + b_j)` has these sums, each kept as an axis."""
        if _is_wide(self.matrix):
            return self._solve(self.matrix.mT, columns.mT, rows.mT).mT
        return self._solve(self.matrix, rows, columns)

    def remove(self, u: Array) -> Array:
        """The matrix with zero sums that is nearest to u in the norm `sum(u^2 / matrix)`."""
        return u - self.matrix * self.exponents(u.sum(-1, keepdims=True), u.sum(-2, keepdims=True))

    def _solve(self, tall: Array, rows: Array, columns: Array) -> Array:
        weights = tall.sum(-1, keepdims=True)
        rest = columns.mT - matmul(tall.mT, rows / weights)
        b = solve_lower(self.factor, solve_lower(self.factor, rest), transposed=True)
        return (rows - matmul(tall, b)) / weights + b.mT


def balance(weights: Array, rows: Array, columns: Array) -> Array:
    """Sinkhorn's limit: positive weights with rows and columns scaled to these sums, or NaN.

    Sinkhorn's own iteration crawls near the boundary, so each round adds a damped Newton step.
    """
    return _balance(weights, rows[..., :, None], columns[..., None, :])


@jax.custom_jvp
def _balance(weights: Array, rows: Array, columns: Array) -> Array:
    eps = float(jnp.finfo(weights.dtype).eps)

    def sweep(matrix: Array) -> Array:
        matrix *= columns / matrix.sum(-2, keepdims=True)
        return matrix * (rows / matrix.sum(-1, keepdims=True))

    def error(matrix: Array) -> Array:
        return jnp.max(jnp.abs(matrix.sum(-2, keepdims=True) / columns - 1), (-2, -1))

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        matrix, previous, rounds = state
        now = error(matrix)
        at_rounding = (now <= 4 * eps) | ((now <= 100 * eps) & (now > previous / 2))
        return jnp.any(jnp.isfinite(now) & ~at_rounding) & (rounds < _MAX_ROUNDS)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        matrix, _, rounds = state
        missing = columns - matrix.sum(-2, keepdims=True)
        step = Marginals.of(matrix).exponents(jnp.zeros_like(matrix[..., :1]), missing)
        # This damping lowers the dual objective from any start.
        longest = jnp.max(jnp.abs(step), (-2, -1), keepdims=True)
        moved = matrix * jnp.exp(step * divide(jnp.log1p(longest), longest))
        return sweep(moved), error(matrix), rounds + 1

    start = sweep(weights)
    state = (start, jnp.full_like(error(start), jnp.inf), jnp.int32(0))
    matrix = jax.lax.while_loop(unfinished, improve, state)[0]
    matrix = jnp.maximum(matrix, jnp.finfo(weights.dtype).tiny)
    return jnp.where((error(matrix) <= 500 * eps)[..., None, None], matrix, jnp.nan)


@_balance.defjvp
def _balance_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    matrix = _balance(*primals)
    marginals = Marginals.of(matrix)
    reweighted = marginals.remove(matrix / primals[0] * tangents[0])
    return matrix, reweighted + matrix * marginals.exponents(*tangents[1:])


def _is_wide(matrix: Array) -> bool:
    return matrix.shape[-2] < matrix.shape[-1]
