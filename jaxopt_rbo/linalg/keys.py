"""A user's random key, checked."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


def as_key(key: Any, *, required: bool = False) -> Array:
    """A typed key. For None it is a fixed one, unless one is `required`."""
    if key is None and not required:
        return _fixed_key()
    is_typed = eqx.is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (is_typed or (eqx.is_array(key) and key.ndim and key.dtype == jnp.uint32)):
        hint = key if isinstance(key, int) else 0
        raise TypeError(f"key must be a JAX key, such as jax.random.key({hint}); got {key!r}.")
    if key.ndim != (0 if is_typed else 1):
        raise ValueError(f"key must be one key, got shape {key.shape}. For several, use jax.vmap.")
    return key if is_typed else jax.random.wrap_key_data(jnp.asarray(key))


def _fixed_key() -> Array:
    with jax.ensure_compile_time_eval():
        return jax.random.key(0)
