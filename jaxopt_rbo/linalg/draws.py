"""Draws for the tight loops of searches, from a 64-bit seed.

On a CPU, each call of `jax.random` is a loop of kernels, and costs more than a small objective
does. A counter and a hash are one kernel. Seeds come from JAX keys. Inference needs a normal
distribution's whole tails, so it takes only its keys from here.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.dense import scramble, unfused


def seed_from(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


def seed_at(seed: Array, step: Array) -> Array:
    """An unrelated seed for each step."""
    return scramble(scramble(seed + step.astype(jnp.uint32)) ^ seed[::-1])


def key_at(key: Array, number: ArrayLike) -> Array:
    """`jax.random.fold_in`, as one kernel."""
    words = seed_at(jax.random.key_data(key), jnp.asarray(number))
    return jax.random.wrap_key_data(unfused(words), impl=jax.random.key_impl(key))


def normal(seed: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal entries of float32 resolution, which reach 5.3 standard deviations."""
    return unfused(
        (2**0.5 * jax.lax.erf_inv(2 * uniform(seed, shape, jnp.float32) - 1)).astype(dtype)
    )


def uniform(seed: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Entries of that resolution, strictly between 0 and 1."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = scramble(scramble(counter + seed[0]) ^ seed[1])
    return ((bits >> 9).astype(dtype) + 0.5) * 2.0**-23
