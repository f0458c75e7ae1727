"""Branches that stay cheap under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Carry = TypeVar("Carry")


def when(condition: Array, fn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`fn(carry)` if the condition holds, else `carry`.

    Under `vmap` a plain `cond` always runs both branches; this skips `fn` if no lane wants it.
    """

    def unchanged(carry: Carry) -> Carry:
        return carry

    def by_lane(carry: Carry) -> Carry:
        return jax.lax.cond(condition, fn, unchanged, carry)

    return jax.lax.cond(greatest_of_lanes(condition), by_lane, unchanged, carry)


@jax.custom_batching.custom_vmap
def greatest_of_lanes(value: Array) -> Array:
    """A scalar; under `vmap`, the greatest of all lanes, as one unbatched value."""
    return value


@greatest_of_lanes.def_vmap
def _greatest_batched(_size: int, _batched: Any, value: Array) -> tuple[Array, bool]:
    return greatest_of_lanes(jnp.max(value)), False


def select(condition: Array, if_true: Carry, if_false: Carry) -> Carry:
    """Choose between two pytrees of the same structure."""
    # A `cond` compiles no kernels, where `where` would compile one for each leaf.
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)
