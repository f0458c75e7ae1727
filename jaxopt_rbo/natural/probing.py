"""A first scaling, and a choice of head and tail, from Hessian products."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import fori_loop, scan
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.curvature import Hessian, equilibrate
from jaxopt_rbo.linalg.dense import divide, matmul, noise, norm, sym
from jaxopt_rbo.natural.groups.arrow import Arrow

_BLOCK = 4
"""A repeated eigenvalue shows as many of its directions as the Krylov space has starts."""


def first_factor(
    hessian: Operator, like: Arrow, placing: bool, guess: Array
) -> tuple[Arrow, Array]:
    """A diagonal scaling that suits the Hessian, improved from a `guess`, and the products taken.

    With `placing`, the tail goes where the stiffest directions of the scaled Hessian are largest,
    and the head where the flattest are.
    """
    operator = Hessian.of(hessian, lambda v: v, like.dtype)
    scales, _, products = equilibrate(operator, guess, spread=5, rounds=5)
    fallback = jnp.sqrt(like.variances())
    signs = jnp.sign(noise(like.size, like.dtype))
    scales *= jax.lax.rsqrt(norm(scales * hessian(scales * signs)) / like.size**0.5)
    scales = jnp.where(jnp.isfinite(scales).all(), scales, fallback)
    if placing:
        values, directions = _ritz_pairs(lambda v: scales * hessian(scales * v), like)
        logs = jnp.log(jnp.abs(values))
        order, sizes = jnp.argsort(logs), (like.head.size, like.tail.size)
        wanted = jnp.concatenate([order[: sizes[0]], order[::-1][: sizes[1]]])
        # One entry can matter to both sides, so the most extreme direction chooses first.
        turns = jnp.argsort(-jnp.abs(logs[wanted]))
        head, tail = jnp.split(_pivots(directions[wanted[turns]])[jnp.argsort(turns)], [sizes[0]])
        like, products = Arrow.of(like.size, head, tail, like.dtype), products + len(values)
    return like.from_diagonal(scales), products + 1


def _ritz_pairs(operator: Operator, like: Arrow) -> tuple[Array, Array]:
    """Estimates of the eigenvalues at both ends of the spectrum, and their vectors as rows."""
    size, dtype = like.size, like.dtype
    count = min(like.size, 16 + 2 * (like.head.size + like.tail.size))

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
    basis, projected = fori_loop(0, count, extend, start)
    values, vectors = jnp.linalg.eigh(sym(jnp.tril(projected) + jnp.tril(projected, -1)))
    return values, matmul(vectors.T, basis[:count])


def _pivots(directions: Array) -> Array:
    """For each direction, the free entry where it is largest once earlier ones are eliminated."""

    def choose(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        rows, free = carry
        index = jnp.argmax(jnp.where(free, jnp.nan_to_num(jnp.abs(rows[k])), -1))
        rows -= rows[:, index, None] * divide(rows[k], rows[k, index])[None]
        return (rows, free.at[index].set(False)), index.astype(jnp.int32)

    if not len(directions):
        return jnp.zeros(0, jnp.int32)
    start = directions, jnp.ones(directions.shape[1], bool)
    return scan(choose, start, jnp.arange(len(directions)))[1]
