"""Running a program's lanes on this process's cores or devices."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import (
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    Sharding,
)

from jaxopt_rbo.programs.cache import remembered
from jaxopt_rbo.sweeps.program import Program

_TINY_ENTRIES, _TINY_ENTRIES_IN_STEP, _TINY_WIDTH = 2, 200, 128
"""Below this mean size of array, `vmap` pays on a CPU; later, if no lane ever waits for another."""
_CALL_BYTES, _CALL_LANES, _CALL_SECONDS = 2**24, 2048, 0.05
_DEVICE_WIDTH = 4096
_UNKNOWN_BYTES = 2**30
"""What to count on where a device does not report its memory."""

Arrays = list[np.ndarray]


class Plan(NamedTuple):
    """A call runs up to `blocks` blocks in turn on each device, and a block is one `vmap`."""

    devices: tuple[Any, ...]
    threads: int
    blocks: int
    width: int


def plan_for(program: Program, lanes: int, devices: list[Any], cores: int) -> Plan:
    summary = program.summary
    if devices[0].platform == "cpu":
        limit = _TINY_ENTRIES if summary.diverges else _TINY_ENTRIES_IN_STEP
        is_tiny = summary.entries <= limit * summary.equations and not summary.callbacks
        width = _TINY_WIDTH if is_tiny and lanes >= 2 * _TINY_WIDTH else 1
        threads = cores if len(devices) == 1 else 1
    else:
        # Few intermediate arrays are alive at once, so counting them all leaves room to spare.
        memory = devices[0].memory_stats() or {}
        free = memory.get("bytes_limit", _UNKNOWN_BYTES) - memory.get("bytes_in_use", 0)
        # A callback must not see the lanes that pad a block.
        room = 0 if summary.callbacks else free / (8 * summary.entries + program.lane_bytes + 1)
        needed = 1 << (-(-lanes // len(devices)) - 1).bit_length()
        width, threads = min(needed, 1 << max(int(room).bit_length() - 1, 0), _DEVICE_WIDTH), 1
    blocks = min(_CALL_BYTES // (width * program.lane_bytes + 1), _CALL_LANES // width)
    return Plan(tuple(devices), threads, max(blocks, 1), width)


def _mesh(plan: Plan) -> Mesh:
    return Mesh(np.array(plan.devices), ("lanes",), axis_types=(AxisType.Auto,))


def _everywhere(plan: Plan) -> Sharding:
    if len(plan.devices) == 1:
        return jax.device_put(np.zeros(0), plan.devices[0]).sharding
    return NamedSharding(_mesh(plan), PartitionSpec())


def _compiled(program: Program, plan: Plan) -> Callable[..., Any]:
    jaxpr: Any = program.jaxpr
    code = program.code

    def call(data: list[Any], counts: Any, inputs: list[Any]) -> list[Any]:
        """Inputs and outputs have the axes (blocks, width). A device runs `counts` blocks."""
        lane = functools.partial(code.call, *data)

        def block(k: Any, outputs: list[Any]) -> list[Any]:
            if plan.width == 1:
                results = [a[None] for a in map(jnp.asarray, lane(*(a[k, 0] for a in inputs)))]
            else:
                results = jax.vmap(lane, axis_size=plan.width)(*(a[k] for a in inputs))
            return [rows.at[k].set(row) for rows, row in zip(outputs, results, strict=True)]

        avals = [var.aval for var in jaxpr.outvars]
        empty = [jnp.zeros((plan.blocks, plan.width, *a.shape), a.dtype) for a in avals]
        return jax.lax.fori_loop(0, counts[0, 0], block, empty)

    def forms(variables: list[Any], *lead: int, **options: Any) -> list[Any]:
        return [
            jax.ShapeDtypeStruct((*lead, *v.aval.shape), v.aval.dtype, **options) for v in variables
        ]

    if len(plan.devices) > 1:
        whole, split = PartitionSpec(), PartitionSpec(None, "lanes")
        call = jax.shard_map(
            call, mesh=_mesh(plan), in_specs=(whole, split, split), out_specs=split, check_vma=False
        )
    data = forms(jaxpr.invars[: len(program.data)], sharding=_everywhere(plan))
    inputs = forms(program.inputs, plan.blocks, plan.width * len(plan.devices))
    # Compiled now, since a worker thread would not see this one's JAX settings.
    return jax.jit(call).lower(data, np.zeros((1, len(plan.devices)), np.int32), inputs).compile()


def execute(
    program: Program,
    lanes: np.ndarray,
    planned: int,
    inputs_of: Callable[[np.ndarray], Arrays],
    deliver: Callable[[np.ndarray, Arrays], None],
) -> None:
    """Run these lanes. `deliver` gets some of them and their outputs, from one thread at a time.

    The plan is for the `planned` lanes of a whole sweep, so a resumed one rounds as that would.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    plan = plan_for(program, planned, jax.local_devices(), cores or 1)
    data, row = jax.device_put(program.data, _everywhere(plan)), plan.width * len(plan.devices)

    def arguments(chunk: np.ndarray) -> tuple[Any, ...]:
        padded = np.pad(chunk, (0, plan.blocks * row - len(chunk)), "edge")
        counts = -((np.arange(0, row, plan.width, dtype=np.int32) - len(chunk)) // row)
        return data, counts[None], inputs_of(padded.reshape(-1, row))

    # Some of JAX's settings, such as those of random bits, act only when it compiles.
    key = program.code.key, plan, repr(jax.config.values)
    call = remembered(key, functools.partial(_compiled, program, plan))
    lock, queue, x64 = threading.Lock(), [lanes], jax.config.values["jax_enable_x64"]

    def work() -> None:
        blocks = 1
        while True:
            with lock:
                # Short calls near the end, so that no core waits for another's last one.
                count = row * max(min(blocks, len(queue[0]) // (2 * plan.threads * row)), 1)
                chunk, queue[0] = queue[0][:count], queue[0][count:]
            if not len(chunk):
                return
            start = time.perf_counter()
            with jax.enable_x64(x64):
                outputs = [np.asarray(a) for a in call(*arguments(chunk))]
            pace = _CALL_SECONDS / (time.perf_counter() - start)
            blocks = min(int(count // row * min(pace, 32)) + 1, plan.blocks)
            with lock:
                deliver(
                    chunk,
                    [a.reshape(a.shape[0] * row, *a.shape[2:])[: len(chunk)] for a in outputs],
                )

    def guarded() -> None:
        try:
            work()
        finally:
            # After an error or an interrupt, the other threads take no more.
            queue[0] = lanes[:0]

    with ThreadPoolExecutor(plan.threads) as pool:
        others = [pool.submit(guarded) for _ in range(min(plan.threads, len(lanes)) - 1)]
        guarded()
        for other in others:
            other.result()
