"""Orthogonal factors and Lyapunov solves, with derivatives that are right at repeated values."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import divide, matmul, sym
from jaxopt_rbo.linalg.frechet import Spectrum


def qr(a: Array) -> tuple[Array, Array]:
    """The QR factorisation whose R has a positive diagonal, so that it is continuous in a."""
    q, r = jnp.linalg.qr(a)
    flipped = jnp.diagonal(r, axis1=-2, axis2=-1) < 0
    return jnp.where(flipped[..., None, :], -q, q), jnp.where(flipped[..., None], -r, r)


def q_factor(a: Array) -> Array:
    """The Q of `qr`."""
    return qr(a)[0]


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
