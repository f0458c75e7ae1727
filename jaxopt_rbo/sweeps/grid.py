"""`rbo.sweep`: from a grid to programs, their lanes shared among hosts, and back to a grid."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxopt_rbo.loop.progress import open_bar
from jaxopt_rbo.programs.fingerprint import digest
from jaxopt_rbo.sweeps.axes import Axis, as_axis
from jaxopt_rbo.sweeps.execution import Arrays, execute
from jaxopt_rbo.sweeps.program import (
    UNTRACEABLE,
    misread,
    picks_data,
    plain_leaves,
    trace,
    traceable,
)
from jaxopt_rbo.sweeps.result import Sweep
from jaxopt_rbo.sweeps.storage import Checkpoint

MAX_LANES, MAX_BYTES = 10**8, 2**35


def sweep(
    run: Callable[..., Any],
    /,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **axes: Any,
) -> Sweep:
    """Call `run(**settings)` at every point of a grid, on all cores, devices and hosts.

    `run` is traced, as by `jax.jit`, and may return any pytree. It is traced at each sweep, and
    compiled only if that gives a new program.

    Args:
        run: a function with a keyword for each axis.
        checkpoint: a directory that keeps finished lanes, so that a killed sweep can continue. One
            from another function, data or grid is refused.
        progress: whether to show a bar.
        axes: for each keyword its values: a list, an array, keys, or a pytree of arrays with one
            first axis. Values that cannot be traced, such as names and solvers, loop outside. A
            dict of those gives them labels.
    """
    if not callable(run) or not axes:
        raise TypeError("Call sweep(run, name=values, ...), with a function and at least one axis.")
    # A sweep lays its lanes over the devices itself, whatever mesh the caller has set.
    is_set = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(Mesh(np.empty((), object), ())) if is_set else contextlib.nullcontext():
        grid = _Grid(run, {name: as_axis(name, values) for name, values in axes.items()})
        return _complete(grid, checkpoint, progress)


def _complete(grid: _Grid, checkpoint: str | os.PathLike[str] | None, progress: bool) -> Sweep:
    store = Checkpoint(checkpoint, grid.description()) if checkpoint else None
    if store is not None:
        grid.resume(store)
    mine = np.arange(jax.process_index(), grid.count, jax.process_count())
    with contextlib.ExitStack() as stack:
        bar = (
            stack.enter_context(open_bar(len(mine), "lane", int(grid.done[mine].sum())))
            if progress
            else None
        )
        if store is not None:
            stack.callback(store.flush)

        def deliver(lanes: np.ndarray, outputs: Arrays) -> None:
            grid.record(lanes, outputs)
            if store is not None:
                store.add(lanes, outputs)
            if bar is not None:
                bar.update(len(lanes))

        grid.run(mine[~grid.done[mine]], deliver)
    if jax.process_count() > 1:
        grid.share(mine)
    return grid.result()


class _Grid:
    """Lanes are numbered through the grid in row-major order."""

    def __init__(self, run: Callable[..., Any], axes: dict[str, Axis]) -> None:
        self.given, self.shape = axes, tuple(len(axis.labels) for axis in axes.values())
        self.count = math.prod(self.shape)
        if self.count > MAX_LANES:
            raise ValueError(
                f"A grid of shape {self.shape} is over the limit of {MAX_LANES:,} lanes."
            )
        try:
            self._trace(run, axes)
        except UNTRACEABLE:
            self._trace(run, axes := traceable(run, axes))
        while wrong := set().union(*(misread(p, self.stacked) for p in self.programs)):
            self._trace(run, axes := {n: a.listed() if n in wrong else a for n, a in axes.items()})
        first = self.programs[0]
        for program in self.programs[1:]:
            if jax.tree.flatten(program.output) != jax.tree.flatten(first.output):
                raise ValueError(
                    f"run must return one structure, shapes and dtypes along {list(self.listed)}, "
                    f"but gave {first.output} and {program.output}. Return only what they share."
                )
        if (size := self.count * first.lane_bytes) > MAX_BYTES:
            raise ValueError(
                f"The results would take {size / 2**30:,.0f} GB, and the limit is 32. Return less."
            )
        self.outputs = [np.zeros((self.count, *a.shape), a.dtype) for a in first.outputs]
        self.done = np.zeros(self.count, bool)

    def _trace(self, run: Callable[..., Any], axes: dict[str, Axis]) -> None:
        self.stacked = {name: axis for name, axis in axes.items() if axis.is_stacked}
        self.listed = {name: axis for name, axis in axes.items() if not axis.is_stacked}
        points = itertools.product(*(axis.values for axis in self.listed.values()))
        self.programs = [
            trace(run, dict(zip(self.listed, point, strict=True)), self.stacked) for point in points
        ]

    def _positions(self, lanes: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.given, np.unravel_index(lanes, self.shape), strict=True))

    @functools.cached_property
    def _stacks(self) -> list[tuple[str, np.ndarray]]:
        """Each input of a program, along its axis."""
        leaves = [
            (n, leaf) for n, axis in self.stacked.items() for leaf in plain_leaves(axis.values)
        ]
        return [
            (n, np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))) for n, leaf in leaves
        ]

    def run(self, lanes: np.ndarray, deliver: Callable[[np.ndarray, Arrays], None]) -> None:
        stacks, positions = self._stacks, self._positions(lanes)
        owners = np.zeros(len(lanes), int)
        for name, axis in self.listed.items():
            owners = owners * len(axis.labels) + positions[name]

        def inputs_of(lanes: np.ndarray) -> Arrays:
            positions = self._positions(lanes)
            return [stack[positions[name]] for name, stack in stacks]

        for owner in np.unique(owners):
            whole = self.count // len(self.programs) // jax.process_count()
            execute(self.programs[owner], lanes[owners == owner], whole, inputs_of, deliver)

    def record(self, lanes: np.ndarray, outputs: Arrays) -> None:
        for whole, part in zip(self.outputs, outputs, strict=True):
            whole[lanes] = part
        self.done[lanes] = True

    def description(self) -> dict[str, Any]:
        """What a checkpoint must agree with."""
        forms = jax.tree.leaves_with_path(self.programs[0].output)
        paths = [path for path, form in forms if isinstance(form, jax.ShapeDtypeStruct)]
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
        return {
            "axes": [[name, list(map(str, axis.labels))] for name, axis in self.given.items()],
            "values": digest(stack for _, stack in self._stacks),
            "program": digest(item for p in self.programs for item in (p.summary.digest, *p.data)),
            # As a set of arrays, since their order and the scalars can change with the software.
            "data": digest(sorted({digest([a]) for p in self.programs for a in p.data if a.ndim})),
            "outputs": [
                {"name": name, "shape": list(array.shape[1:]), "dtype": array.dtype.name}
                for name, array in zip(names, self.outputs, strict=True)
            ],
        }

    def resume(self, store: Checkpoint) -> None:
        for lanes, outputs in store.finished():
            self.record(lanes, outputs)
        if store.same_software or not (finished := np.flatnonzero(self.done)).size:
            return

        # Other software traces the same function differently, so some lanes are run again instead.
        def compare(lanes: np.ndarray, outputs: Arrays) -> None:
            for whole, new in zip(self.outputs, outputs, strict=True):
                old, new = whole[lanes].astype(complex), new.astype(complex)
                scale = np.abs(old[np.isfinite(old)]).max(initial=0)
                if not np.allclose(new, old, rtol=1e-4, atol=1e-6 * scale, equal_nan=True):
                    store.refuse(
                        "was begun with other software or settings of JAX, and its lanes now come "
                        "out differently: the function, its data or a solver has changed"
                    )

        if store.knows_data or not any(map(picks_data, self.programs)):
            finished = np.unique(finished[np.linspace(0, len(finished) - 1, 8).astype(int)])
        self.run(finished, compare)

    def share(self, mine: np.ndarray) -> None:
        """Give every host the lanes of all."""
        hosts = jax.process_count()
        padded = np.resize(mine if len(mine) else [0], -(-self.count // hosts))
        gathered = multihost_utils.process_allgather([whole[padded] for whole in self.outputs])
        self.outputs = [
            a.swapaxes(0, 1).reshape(hosts * len(padded), *a.shape[2:])[: self.count]
            for a in gathered
        ]

    def result(self) -> Sweep:
        arrays = [array.reshape(*self.shape, *array.shape[1:]) for array in self.outputs]
        return Sweep(self.programs[0].rebuild(arrays), self.given)
