"""Loops and branches for solvers: typed for `shard_map`, and cheap under `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.meshes import varied


def while_loop[Carry](
    goes_on: Callable[[Any], Any], step: Callable[[Any], Any], start: Carry
) -> Carry:
    return jax.lax.while_loop(goes_on, _varying(step), varied(start))


def fori_loop[Carry](low: Any, high: Any, step: Callable[[Any, Any], Any], start: Carry) -> Carry:
    return jax.lax.fori_loop(low, high, _varying(step), varied(start))


def scan[Carry](step: Callable[..., Any], start: Carry, rows: Any = None, **options: Any) -> Any:
    return jax.lax.scan(_varying(step), varied(start), rows, **options)


def in_groups[Result](fn: Callable[[Any], Result], rows: Any, most: int = 64) -> Result:
    """`fn(rows)` for a function that treats each row alone, with the memory of `most` rows.

    The last group is padded, since `lax.map` would compile `fn` again for a remainder.
    """
    count = len(jax.tree.leaves(rows)[0])
    if (groups := -(-count // most)) <= 1:
        return fn(rows)

    def grouped(a: Array) -> Array:
        padded = jnp.concatenate([a, jnp.broadcast_to(a[-1:], (-count % groups, *a.shape[1:]))])
        return padded.reshape(groups, len(padded) // groups, *a.shape[1:])

    results = jax.lax.map(fn, jax.tree.map(grouped, rows))
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:count], results)


def cond(condition: Any, if_true: Callable[..., Any], if_false: Any, *operands: Any) -> Any:
    return jax.lax.cond(condition, _varying(if_true), _varying(if_false), *operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return jax.lax.switch(index, list(map(_varying, branches)), *operands)


def _varying(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: varied(fn(*args))


def when[Carry](condition: Array, fn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`fn(carry)` if the condition holds, else `carry`.

    Under `vmap` a plain `cond` always runs both branches; this skips `fn` if no lane wants it.
    """

    def unchanged(carry: Carry) -> Carry:
        return carry

    def by_lane(carry: Carry) -> Carry:
        return cond(condition, fn, unchanged, carry)

    return cond(greatest_of_lanes(condition), by_lane, unchanged, carry)


@jax.custom_batching.custom_vmap
def greatest_of_lanes(value: Array) -> Array:
    """A scalar; under `vmap`, the greatest of all lanes, as one unbatched value."""
    return value


@greatest_of_lanes.def_vmap
def _greatest_batched(_size: int, _batched: Any, value: Array) -> tuple[Array, bool]:
    return greatest_of_lanes(jnp.max(value)), False


def select[Carry](condition: Array, if_true: Carry, if_false: Carry) -> Carry:
    """Choose between two pytrees of the same structure."""
    # A `cond` compiles no kernels, where `where` would compile one for each leaf.
    return cond(condition, lambda: if_true, lambda: if_false)
