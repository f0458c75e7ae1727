"""Choosing a head and a tail from Hessian products."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, matmul, noise, norm, sym
from jaxopt_rbo.linalg.preconditioner import EQUILIBRATION_PRODUCTS, equilibrate
from jaxopt_rbo.natural.groups.arrow import Arrow

_BLOCK = 4
"""A repeated eigenvalue shows as many of its directions as the Krylov space has starts."""


def products(like: Arrow) -> int:
    """Those that `arrow_for` takes."""
    return EQUILIBRATION_PRODUCTS + _krylov_size(like)


def _krylov_size(like: Arrow) -> int:
    return min(like.size, 16 + 2 * (like.head.size + like.tail.size))


def arrow_for(hessian: Operator, like: Arrow) -> Arrow:
    """A diagonal scaling with a pattern as large as that of `like`, placed to suit the Hessian.

    The tail goes where the stiffest directions of the scaled Hessian are largest, and the head
    where the flattest are.
    """
    scales = equilibrate(hessian, jnp.ones(like.size, like.dtype))
    values, directions = _ritz_pairs(lambda v: scales * hessian(scales * v), like)
    order, free = jnp.argsort(jnp.abs(values)), jnp.ones(like.size, bool)
    tail, free = _pivots(directions[order[::-1][: like.tail.size]], free)
    head, _ = _pivots(directions[order[: like.head.size]], free)
    one = Arrow.of(like.size, head, tail, like.dtype)
    scales *= jax.lax.rsqrt(jnp.median(jnp.abs(values)))
    scales = jnp.where(jnp.isfinite(scales).all(), scales, like.variances() ** 0.5)
    return Arrow(head, tail, one.rows * scales, one.columns * scales, one.middle * scales)


def _ritz_pairs(operator: Operator, like: Arrow) -> tuple[Array, Array]:
    """Estimates of the eigenvalues at both ends of the spectrum, and their vectors as rows."""
    size, dtype, count = like.size, like.dtype, _krylov_size(like)

    def extend(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, projected = carry
        # Rows from k on are products that wait their turn; noise stands in for one that is spent.
        vector = divide(basis[k], norm(basis[k])) + jnp.finfo(dtype).eps * noise(size, dtype, k)
        for _ in range(2):
            overlaps = jnp.where(jnp.arange(len(basis)) < k, matmul(basis, vector), 0)
            vector = vector - matmul(overlaps, basis)
            vector = divide(vector, norm(vector))
        product, basis = operator(vector), basis.at[k].set(vector)
        projected = projected.at[k].set(matmul(basis, product)[:count])
        return basis.at[k + _BLOCK].set(product), projected

    start = jnp.zeros((count + _BLOCK, size), dtype), jnp.zeros((count,) * 2, dtype)
    basis, projected = jax.lax.fori_loop(0, count, extend, start)
    values, vectors = jnp.linalg.eigh(sym(jnp.tril(projected) + jnp.tril(projected, -1)))
    return values, matmul(vectors.T, basis[:count])


def _pivots(directions: Array, free: Array) -> tuple[Array, Array]:
    """For each direction, the free entry where it is largest once earlier ones are eliminated."""

    def choose(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        rows, free = carry
        index = jnp.argmax(jnp.where(free, jnp.nan_to_num(jnp.abs(rows[k])), -1))
        rows -= rows[:, index, None] * divide(rows[k], rows[k, index])
        return (rows, free.at[index].set(False)), index.astype(jnp.int32)

    if not len(directions):
        return jnp.zeros(0, jnp.int32), free
    (_, free), indices = jax.lax.scan(choose, (directions, free), jnp.arange(len(directions)))
    return indices, free
