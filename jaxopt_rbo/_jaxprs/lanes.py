"""How a whole run behaves under `vmap`: its lanes go together, or on a CPU often in turn.

Together, every lane waits for the slowest, and every branch that any lane takes is a copy of all
their states. An accelerator repays that. A CPU does only if the lanes are many, and either tiny or
multiplying the same large data.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxopt_rbo._jaxprs.equations import as_function
from jaxopt_rbo._jaxprs.switch import is_on
from jaxopt_rbo.linalg.branching import in_groups

_FEW_LANES, _TINY_BYTES, _LARGE_BYTES = 8, 2**10, 2**17
_SMALL_BYTES, _GROUP = 2**14, 32


class Together(enum.Enum):
    """When a method's many lanes gain from running together on a CPU."""

    NEVER = enum.auto()
    """Its steps hold loops, or many branches."""
    ON_SHARED_DATA = enum.auto()
    """Its lanes take very different numbers of steps."""
    ALSO_IF_TINY = enum.auto()
    IN_GROUPS = enum.auto()
    """Its lanes take like numbers of steps, so small ones gain in groups that fit in the cache."""

    def pays(self, lanes: int, own_bytes: float, shared_bytes: float) -> bool:
        is_tiny = self is Together.ALSO_IF_TINY and own_bytes + shared_bytes < _TINY_BYTES
        shares = self is not Together.NEVER and shared_bytes > max(2 * own_bytes, _LARGE_BYTES)
        return lanes > _FEW_LANES and (is_tiny or shares)


def run_lanes(jaxpr: core.Jaxpr, constants: Sequence[Any], together: Together) -> list[Any]:
    """The outputs of a jaxpr that has only constants as inputs."""
    plain = as_function(jaxpr, list(jaxpr.constvars), list(jaxpr.outvars), list(jaxpr.eqns))
    # A progress bar, or a sum over the lanes, needs them together.
    if jaxpr.effects or not is_on("lanes"):
        return plain(*constants)
    lane = jax.custom_batching.custom_vmap(lambda *inputs: plain(*inputs))

    @lane.def_vmap
    def batched(count: int, varies: Sequence[bool], *inputs: Any) -> tuple[list[Any], list[bool]]:
        own = [a for a, is_own in zip(inputs, varies, strict=True) if is_own]

        def one(rows: list[Any], run: Callable[..., list[Any]] = lane) -> list[Any]:
            remaining = iter(rows)
            return run(*(next(remaining) if v else a for a, v in zip(inputs, varies, strict=True)))

        own_bytes, shared_bytes = _bytes(own) / max(count, 1), _bytes(inputs) - _bytes(own)
        if together.pays(count, own_bytes, shared_bytes):
            outputs = jax.vmap(plain, [0 if is_own else None for is_own in varies])(*inputs)
        elif together is Together.IN_GROUPS and count > _FEW_LANES and own_bytes < _SMALL_BYTES:
            outputs = in_groups(jax.vmap(functools.partial(one, run=plain)), own, _GROUP)
        else:
            outputs = jax.lax.map(one, own)
        return outputs, [True] * len(outputs)

    return lane(*constants)


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(a.size * a.dtype.itemsize for a in arrays)
