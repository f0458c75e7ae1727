"""The stiff directions of a large posterior, found a block at a time while they gain ELBO.

This is a factor analysis of the Hessian: a diagonal, plus as large a rank as repays. Each part is
easy to find given the other, so they take turns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import select, while_loop
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, matmul, sym
from jaxopt_rbo.linalg.draws import key_at
from jaxopt_rbo.linalg.factorisations import q_factor
from jaxopt_rbo.natural.groups.deflated import Deflation
from jaxopt_rbo.natural.groups.dense import times_transposed

_BLOCK, _MAX_RANK, _TURNS = 32, 512, 3


class _Basis(NamedTuple):
    rows: Array
    curvatures: Array
    """The lower triangle of the scaled Hessian in these rows."""
    blocks: Array
    rest: Array
    """The curvature of each entry, in what the rows before the last block leave."""
    gain: Array


def deflate(
    hessian: Operator, scales: Array, entries: int, tol: Array, key: Array
) -> tuple[Deflation, Array]:
    """Coordinates in which the Hessian is nearly diagonal, and the products taken.

    Args:
        hessian: that of the negated log density.
        scales: a first guess of each entry's width.
        entries: the most numbers that the directions may hold.
        tol: the least gain, in nats, for which to add more of them.
        key: seeds the probes.
    """
    size, dtype = scales.size, scales.dtype
    block = max(min(_BLOCK, entries // size), 1)
    blocks = max(min(_MAX_RANK, entries // size) // block, 1)

    def basis_for(scales: Array) -> _Basis:
        def scaled(rows: Array) -> Array:
            return scales[None] * jax.vmap(hessian)(scales[None] * rows)

        def extend(old: _Basis) -> _Basis:
            def beyond(rows: Array) -> Array:
                return rows - matmul(times_transposed(rows, old.rows), old.rows)

            probes = beyond(jax.random.rademacher(key_at(key, old.blocks), (block, size), dtype))
            images = beyond(scaled(probes))
            rest = jnp.sqrt(divide(jnp.sum(images**2, 0), jnp.sum(probes**2, 0)))
            new = beyond(q_factor(images.T).T)
            products, at = scaled(new), old.blocks * block
            rows = jax.lax.dynamic_update_slice_in_dim(old.rows, new, at, 0)
            seen = times_transposed(products, rows)
            # Giving a direction a width of its own gains this, by its curvature over the usual one.
            usual = jnp.sum(probes * images) / jnp.sum(probes**2)
            ratios = jnp.maximum(jnp.linalg.eigvalsh(times_transposed(products, new)) / usual, 1)
            gain = jnp.sum(ratios - 1 - jnp.log(ratios)) / 2
            curvatures = jax.lax.dynamic_update_slice_in_dim(old.curvatures, seen, at, 0)
            return _Basis(rows, curvatures, old.blocks + 1, rest, gain)

        rank, unknown = blocks * block, jnp.full((), jnp.inf, dtype)
        empty = jnp.zeros((rank, size), dtype), jnp.zeros((rank, rank), dtype)
        start = _Basis(*empty, jnp.int32(0), scales, unknown)
        return while_loop(lambda b: (b.blocks < blocks) & (b.gain > tol), extend, start)

    def turn(carry: tuple[Deflation, Array, Array, Array]) -> tuple[Deflation, Array, Array, Array]:
        old, scales, turns, products = carry
        basis = basis_for(scales)
        level = jnp.exp(jnp.mean(jnp.log(basis.rest)))
        lower = jnp.tril(basis.curvatures)
        values, vectors = jnp.linalg.eigh(sym(lower + jnp.tril(lower, -1)) / level)
        # The inner pattern is left to widen what is flat.
        stretches = jax.lax.rsqrt(jnp.maximum(values, 1))
        directions = jnp.where(values[:, None] > 1, matmul(vectors.T, basis.rows), 0)
        new = Deflation(scales / jnp.sqrt(level), directions, stretches)
        usable = jnp.isfinite(new.colour(jnp.ones_like(scales))).all()
        turns = jnp.where(usable & (basis.blocks > 1), turns + 1, _TURNS)
        products += 2 * block * basis.blocks
        return select(usable, new, old), scales / jnp.sqrt(basis.rest), turns, products

    plain = Deflation(
        scales, jnp.zeros((blocks * block, size), dtype), jnp.ones(blocks * block, dtype)
    )
    start = plain, scales, jnp.int32(0), jnp.int32(0)
    deflation, _, _, products = while_loop(lambda carry: carry[2] < _TURNS, turn, start)
    return deflation, products
