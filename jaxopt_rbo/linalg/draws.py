"""Normal draws for tight loops, from a 64-bit seed.

On a CPU, each call of `jax.random` is a loop of kernels, and costs more than a small objective
does. A counter and a hash are one kernel. Seeds come from JAX keys.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import scramble, unfused


def seed_from(key: Array) -> Array:
    return jax.random.bits(key, (2,), jnp.uint32)


def seed_at(seed: Array, step: Array) -> Array:
    """An unrelated seed for each step."""
    return scramble(scramble(seed + step.astype(jnp.uint32)) ^ seed[::-1])


def normal(seed: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal entries of float32 resolution, which reach 5.3 standard deviations."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = scramble(scramble(counter + seed[0]) ^ seed[1])
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
    return unfused((2**0.5 * jax.lax.erf_inv(uniform)).astype(dtype))
