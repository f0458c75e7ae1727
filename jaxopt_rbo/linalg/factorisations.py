"""Orthogonal factors and Lyapunov solves, with derivatives that are right at repeated values."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, solve_lower, sym, unfused
from jaxopt_rbo.linalg.frechet import Spectrum

_FEW_ROWS, _FEW_MATRICES = 4, 32
_SMALL_WORK = 50_000


def qr(a: Array) -> tuple[Array, Array]:
    """The QR factorisation whose R has a positive diagonal, so that it is continuous in a."""
    q, r = jnp.linalg.qr(a)
    flipped = jnp.diagonal(r, axis1=-2, axis2=-1) < 0
    return jnp.where(flipped[..., None, :], -q, q), jnp.where(flipped[..., None], -r, r)


def q_factor(a: Array) -> Array:
    """The Q of `qr`, by the quickest method that keeps it orthonormal to rounding."""
    rows, columns = a.shape[-2:]
    if rows <= _FEW_ROWS and a.size > _FEW_MATRICES * rows * columns:
        return _gram_schmidt(a)
    if rows * columns**2 < _SMALL_WORK:
        return qr(a)[0]
    # A Cholesky factor squares the condition number, so it serves only after a short step.
    a = unfused(a)
    gram = unfused(matmul(a.mT, a))
    inverse = solve_lower(jnp.linalg.cholesky(gram), eye_like(gram))
    condition = jnp.max(jnp.abs(gram).sum(-1), -1) * jnp.max(jnp.square(inverse).sum(-2), -1)
    q = unfused(matmul(a, inverse.mT))
    return when(~jnp.all(condition <= 8), lambda _: qr(a)[0], q)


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
