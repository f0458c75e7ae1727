"""How a whole run behaves under `vmap`: its lanes go together, or on a CPU often in turn.

Together, every lane waits for the slowest, and every branch that any lane takes is a copy of all
their states. An accelerator repays that. A CPU does only if the lanes are many, and either tiny or
multiplying the same large data.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxopt_rbo.loop.jaxprs import as_function

_FEW_LANES, _TINY_BYTES = 8, 1024


def run_lanes(jaxpr: core.Jaxpr, constants: Sequence[Any], nested: bool) -> list[Any]:
    """The outputs of a jaxpr that has only constants as inputs.

    A `nested` one has loops or many branches inside its steps, so its lanes never gain together.
    """
    plain = as_function(jaxpr, list(jaxpr.constvars), list(jaxpr.outvars), list(jaxpr.eqns))
    # A progress bar, or a sum over the lanes, needs them together.
    if jaxpr.effects or not _has_one_cpu():
        return plain(*constants)
    lane = jax.custom_batching.custom_vmap(lambda *inputs: plain(*inputs))

    @lane.def_vmap
    def batched(count: int, varies: Sequence[bool], *inputs: Any) -> tuple[list[Any], list[bool]]:
        own = [a for a, is_own in zip(inputs, varies, strict=True) if is_own]

        def one(rows: list[Any]) -> list[Any]:
            remaining = iter(rows)
            return lane(*(next(remaining) if v else a for a, v in zip(inputs, varies, strict=True)))

        own_bytes, shared_bytes = _bytes(own) / max(count, 1), _bytes(inputs) - _bytes(own)
        if not nested and count > _FEW_LANES and own_bytes < max(_TINY_BYTES, shared_bytes):
            outputs = jax.vmap(plain, [0 if is_own else None for is_own in varies])(*inputs)
        else:
            outputs = jax.lax.map(one, own)
        return outputs, [True] * len(outputs)

    return lane(*constants)


def _has_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(a.size * a.dtype.itemsize for a in arrays)
