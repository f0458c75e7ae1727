"""The rows of the timings. To see a few: `python -m experiments.benchmarks.timings.table PCA`."""

import csv
import functools
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from experiments import report
from experiments.benchmarks.figures import DOCS
from experiments.benchmarks.timings import peers, sides
from experiments.benchmarks.timings.interfaces import LANES, SELF_STOPPING, Program, Timing, applies
from experiments.benchmarks.timings.jobs import JOBS, TINY
from experiments.benchmarks.timings.manifold_jobs import manifold_jobs
from experiments.benchmarks.timings.problems import Problem

Cells = dict[tuple[bool, str], tuple[str, ...]]
"""The interfaces to time, by whether the size is the large one and by dtype."""

EVERY: Cells = {
    (False, "float32"): ("jit", "call", "grad"),
    (True, "float64"): ("jit", "call", "grad"),
    (False, "float64"): ("update", "vmap"),
    (True, "float32"): ("update", "vmap"),
}
INTERFACES = ("call", "jit", "update", "vmap", "grad")
_FINEST = {"float32": 1e-6, "float64": 1e-12}
"""Smaller errors are lost in the rounding of a value."""


class Row(NamedTuple):
    job: str
    interface: str
    large: bool
    dtype: str
    ours: Timing
    peer_name: str
    peer: Timing

    @property
    def ratio(self) -> float:
        """If the peer gave up, that of its longest try, which is a lower bound."""
        return self.peer.seconds / self.ours.seconds if self.ours.steps else 0

    @property
    def shown(self) -> str:
        if not self.ours.steps:
            return "gave up"
        if not self.peer.seconds:
            return "the peer failed"
        return f"{'' if self.peer.steps else '>'}{_short(self.ratio)}"

    def record(self) -> dict[str, object]:
        return {
            "job": self.job,
            "interface": self.interface,
            "size": "large" if self.large else "small",
            "dtype": self.dtype,
            "first call s": f"{self.ours.first:.1f}",
            "ms": _short(1e3 * self.ours.seconds),
            "MB": _short(self.ours.megabytes),
            "steps": self.ours.steps,
            "peer": self.peer_name,
            "its first call s": f"{self.peer.first:.1f}",
            "its steps": self.peer.steps,
            "ratio": self.shown,
        }


def _short(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}" if 0 < number < math.inf else "-"


class _Size:
    """One job at one size. Its peer is the one that is fastest under `jit`, where first timed."""

    def __init__(self, name: str, problem: Problem, large: bool, lanes: int) -> None:
        self.name, self.problem, self.large = name, problem, large
        self.lanes = [problem.instance(large, seed) for seed in range(lanes)]
        self.ranking: list[int] = []

    def rows(self, dtype: str, interfaces: Sequence[str]) -> Iterator[Row]:
        problem, accuracy = self.problem, self.problem.accuracy[dtype == "float64"]
        ours, others = sides.ours(problem), list(peers.candidates(problem, accuracy))

        @functools.cache
        def program(index: int, interface: str) -> Program:
            return Program(others[index], interface, problem, self.lanes, dtype)

        @functools.cache
        def peer(index: int, interface: str, accuracy: float, patience: float) -> Timing:
            compiled = program(index, "jit" if interface == "call" else interface)
            try:
                return compiled.time(accuracy, patience)
            except ValueError, jax.errors.JaxRuntimeError:  # Lineax raises if a solve fails.
                return Timing(0.0, compiled.compiling, 0, math.nan)

        for interface in interfaces:
            if not (applies(ours, interface) and applies(others[0], interface)):
                continue
            timing = Program(ours, interface, problem, self.lanes, dtype).time(accuracy, 10)
            patience = max(1, round(2 * timing.seconds))
            if not self.ranking:
                ranks = [peer(k, "jit", accuracy, patience).rank for k in range(len(others))]
                self.ranking = np.argsort(ranks, stable=True).tolist()
            # Where we stop by ourselves, the peer must come as close, if it can.
            reached = max(timing.error, _FINEST[dtype]) if interface in SELF_STOPPING else accuracy
            tries = [
                (self.ranking[0], min(reached, accuracy)),
                *((k, accuracy) for k in self.ranking[:2]),
            ]
            for index, goal in tries:
                if (theirs := peer(index, interface, goal, patience)).steps:
                    break
            name = others[index].name
            if interface == "grad" and timing.steps and theirs.steps:
                gap = np.linalg.norm(timing.gradient - theirs.gradient)
                agree = gap <= 30 * accuracy**0.5 * np.linalg.norm(theirs.gradient)
                name += "" if agree else " (other gradient)"
            yield Row(self.name, interface, self.large, dtype, timing, name, theirs)


def measure(name: str, problem: Problem, cells: Cells) -> Iterator[Row]:
    jax.clear_caches()  # A process that holds too many programs runs out of memory mappings.
    lanes = LANES if any("vmap" in interfaces for interfaces in cells.values()) else 1
    sized = functools.cache(lambda large: _Size(name, problem, large, lanes))
    for (large, dtype), interfaces in cells.items():
        with jax.enable_x64(dtype == "float64"):
            rows = list(sized(large).rows(dtype, interfaces))
        for row in rows:
            print(*row.record().values(), sep="\t", file=sys.stderr)
        yield from rows


def _plan() -> Iterator[tuple[str, Problem, Cells]]:
    yield from ((name, problem, EVERY) for name, problem in JOBS.items())
    for name, problem in manifold_jobs().items():
        yield name, problem, {(True, "float64"): ("jit",)}
    for name, problem in TINY.items():
        yield name, problem, {(False, "float32"): ("jit", "call")}


def main(seeds: int) -> None:
    rows = [row for job in _plan() for row in measure(*job)]
    with (DOCS / "timings.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0].record()), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row.record() for row in rows)

    def ratios(job: str, interface: str) -> str:
        own = (row for row in rows if (row.job, row.interface) == (job, interface))
        return " / ".join(row.shown for row in sorted(own, key=lambda row: row.large))

    cells = [[job, *(ratios(job, interface) for interface in INTERFACES)] for job in JOBS]
    report.print_table("Ratios, small / large", ["job", *INTERFACES], cells)
    cells = [
        [type(job.manifold).__name__, name, ratios(name, "jit")]
        for name, job in manifold_jobs().items()
    ]
    report.print_table("Manifolds", ["manifold", "job", "ratio"], cells)
    cells = [[name, ratios(name, "call"), ratios(name, "jit")] for name in TINY]
    report.print_table("Two tiny jobs, which show overhead", ["job", "call", "jit"], cells)
    long = [row for row in rows if row.ours.seconds > 1e-3 and row.peer.seconds]
    groups = {"all": long} | {i: [row for row in long if row.interface == i] for i in INTERFACES}
    header = ["interface", "rows", "at least 2", "1 to 2", "below 1", "median", "of first calls"]
    cells = [[name, *_summary(group)] for name, group in groups.items()]
    report.print_table("The rows that take over 1 ms", header, cells)


def _summary(rows: list[Row]) -> list[str]:
    ratios = np.array([row.ratio for row in rows])
    counts = np.histogram(ratios, [0, 1, 2, np.inf])[0][::-1]
    first = statistics.median(row.peer.first / row.ours.first for row in rows)
    return [*map(str, (len(rows), *counts)), _short(float(np.median(ratios))), _short(first)]


if __name__ == "__main__":
    for job in _plan():
        if job[0] in sys.argv[1:]:
            list(measure(*job))
