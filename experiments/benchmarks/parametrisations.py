"""Points of manifolds from free variables, for peers that have no manifolds."""

import jax.numpy as jnp
from jax import Array


def orthonormal(free: Array) -> Array:
    q, r = jnp.linalg.qr(free)
    return q * jnp.sign(jnp.diagonal(r))


def definite(free: Array) -> Array:
    factor = jnp.tril(free, -1) + jnp.diag(jnp.exp(jnp.diagonal(free)))
    return factor @ factor.T
