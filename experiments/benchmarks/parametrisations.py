"""Points of manifolds from free variables, for peers that have no manifolds."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def orthonormal(free: ArrayLike) -> Array:
    q, r = jnp.linalg.qr(free)
    return q * jnp.sign(jnp.diagonal(r))


def definite(free: Array) -> Array:
    factor = jnp.tril(free, -1) + jnp.diag(jnp.exp(jnp.diagonal(free)))
    return factor @ factor.T


def unit_rows(free: ArrayLike) -> Array:
    return free / jnp.linalg.norm(free, axis=-1, keepdims=True)


def correlation(free: Array) -> Array:
    rows = unit_rows(jnp.tril(free, -1) + jnp.eye(len(free)))
    return rows @ rows.T


def coupling(free: Array) -> Array:
    def scale(matrix: Array, _: None) -> tuple[Array, None]:
        matrix /= matrix.sum(0)
        return matrix / matrix.sum(1, keepdims=True), None

    return jax.lax.scan(scale, jnp.exp(free), length=30)[0]


def hyperboloid(free: Array) -> Array:
    space = free / free.shape[1] ** 0.5
    return jnp.concatenate([jnp.sqrt(1 + jnp.sum(space**2, 1, keepdims=True)), space], 1)


def ball(free: Array) -> Array:
    return hyperboloid(free)[:, 1:] / (1 + hyperboloid(free)[:, :1])


def low_rank(free: Array) -> Array:
    left, right = jnp.split(free, 2)
    return left @ right.T
