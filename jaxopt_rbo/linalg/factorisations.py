"""Orthogonal factors and Lyapunov solves, with derivatives that are right at repeated values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, solve_lower, sym, unfused
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.linalg.meshes import may_be_sharded

_FEW_ROWS, _FEW_MATRICES = 4, 32
_SMALL_WORK = 50_000


@jax.custom_jvp
def qr(a: Array) -> tuple[Array, Array]:
    """The QR factorisation of a tall matrix, with a positive diagonal so that it is continuous."""
    q, r = jnp.linalg.qr(a)
    flipped = jnp.diagonal(r, axis1=-2, axis2=-1) < 0
    return jnp.where(flipped[..., None, :], -q, q), jnp.where(flipped[..., None], -r, r)


@qr.defjvp
def _qr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    """JAX's own rule multiplies at the default precision."""
    q, r = qr(*primals)
    scaled = solve_lower(r.mT, tangents[0].mT).mT
    inside = matmul(q.mT, scaled)
    below = jnp.tril(inside, -1)
    upper = inside - below + below.mT
    return (q, r), (scaled - matmul(q, upper), matmul(upper, r))


def q_factor(a: Array, full_rank: bool = False) -> Array:
    """The Q of `qr`, by the quickest method that keeps it orthonormal to rounding.

    If the columns are known to be independent, rows that are sharded stay so.
    """
    rows, columns = a.shape[-2:]
    if rows <= _FEW_ROWS and a.size > _FEW_MATRICES * rows * columns:
        return _gram_schmidt(a)
    by_gram = full_rank and may_be_sharded()
    if rows * columns**2 < _SMALL_WORK and not by_gram:
        return qr(a)[0]
    # A Cholesky factor squares the condition number, so it serves only after a short step.
    q, condition = _cholesky_q(a := unfused(a))
    return when(~jnp.all(condition <= 8), lambda _: _repeated_q(a) if by_gram else qr(a)[0], q)


def _cholesky_q(a: Array, shift: Array | None = None) -> tuple[Array, Array]:
    """Q from the Gram matrix, whose diagonal grows by this share; and that matrix's condition."""
    gram = unfused(matmul(a.mT, a))
    gram = gram if shift is None else gram * (1 + shift * eye_like(gram))
    # XLA would make a plain identity ahead of time, for all the weights of a model at once.
    identity = jnp.where(jnp.isnan(gram), gram, eye_like(gram))
    inverse = solve_lower(jnp.linalg.cholesky(gram), identity)
    condition = jnp.max(jnp.abs(gram).sum(-1), -1) * jnp.max(jnp.square(inverse).sum(-2), -1)
    return unfused(matmul(a, inverse.mT)), condition


def _repeated_q(a: Array) -> Array:
    """Shifted Cholesky QR (Fukaya et al., 2020). Each round takes the condition most of the way."""
    shift = 8 * a.shape[-1] * float(jnp.finfo(a.dtype).eps)
    shifts = jnp.asarray([shift] * 4 + [0, 0], a.dtype)
    return jax.lax.scan(lambda a, shift: (_cholesky_q(a, shift)[0], None), a, shifts)[0]


def _gram_schmidt(a: Array) -> Array:
    """For many small matrices, where a library call for each costs more than the arithmetic."""
    done: list[Array] = []
    for column in unfused(jnp.moveaxis(a, (-1, -2), (0, 1))):
        for _ in range(2):
            for q in done:
                column = column - q * sum(q * column)
            column = unfused(column / jnp.sqrt(sum(column * column)))
        done.append(column)
    return jnp.moveaxis(jnp.stack(done), (0, 1), (-1, -2))


def inverse_root(rows: Array, shift: Array) -> Array:
    """W with `W^T W` the inverse of `rows @ rows.T + shift I`, for rows no longer than about 1.

    It comes from a QR factorisation, which keeps the digits that the product would square away.
    Where the product is well conditioned, its Cholesky factor is as good and much quicker.
    """
    identity = jnp.eye(len(rows), dtype=rows.dtype)

    def by_qr(_: Array) -> Array:
        triangle = jnp.linalg.qr(jnp.concatenate([rows, jnp.sqrt(shift) * identity], 1).T, "r")
        return solve_lower(triangle.T, identity)

    gram = matmul(rows, rows.T) + shift * identity
    quick = solve_lower(jnp.linalg.cholesky(gram, symmetrize_input=False), identity)
    # The trace of the inverse bounds the condition number, and so the relative error.
    return when(~(jnp.finfo(rows.dtype).eps * jnp.sum(quick**2) < 1e-3), by_qr, quick)


def lyapunov(a: Spectrum, b: Array) -> Array:
    """Solve `a z + z a = b`. Components that a singular `a` leaves open are zero."""

    def solve(_: object, b: Array) -> Array:
        sums = a.values[..., :, None] + a.values[..., None, :]
        return matmul(a.vectors, divide(matmul(a.vectors.mT, b, a.vectors), sums), a.vectors.mT)

    b = jnp.broadcast_to(b, jnp.broadcast_shapes(a.matrix.shape, b.shape))
    return jax.lax.custom_linear_solve(
        lambda z: matmul(a.matrix, z) + matmul(z, a.matrix), b, solve, symmetric=True
    )


def polar(a: Array) -> Array:
    """The orthogonal matrix nearest to a square one."""
    return _polar(a, *jnp.linalg.svd(jax.lax.stop_gradient(a)))


@jax.custom_jvp
def _polar(a: Array, left: Array, values: Array, right: Array) -> Array:
    return matmul(left, right)


@_polar.defjvp
def _polar_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    a, _, values, right = primals
    q = _polar(*primals)
    turned = matmul(q.mT, tangents[0])
    spin = lyapunov(Spectrum(sym(matmul(q.mT, a)), values, right.mT), turned - turned.mT)
    return q, matmul(q, spin - spin.mT) / 2
