"""The rows of the table of timings.

To see a few: `python -m experiments.benchmarks.timings.table SPD dog`.
"""

import collections
import functools
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from experiments import report
from experiments.benchmarks.timings import ours, peers
from experiments.benchmarks.timings.interfaces import LANES, Program, Timing, applies
from experiments.benchmarks.timings.problems import MANIFOLDS, PROBLEMS

# Each interface meets both sizes and both dtypes, and each subject all four pairs of them.
CELLS = {
    (False, "float32"): ("jit", "call", "grad"),
    (True, "float64"): ("jit", "call", "grad"),
    (False, "float64"): ("update", "vmap"),
    (True, "float32"): ("update", "vmap"),
}
INTERFACES = ("call", "jit", "update", "vmap", "grad")
DEFAULTS = {*MANIFOLDS, "lbfgs", "implicit_lbfgs", "minimax", "search", "infer"}
HEADER = [
    "subject",
    "interface",
    "size",
    "dtype",
    "first call s",
    "ms",
    "MB",
    "steps",
    "peer",
    "its steps",
    "ratio",
    "of first calls",
]


class Row(NamedTuple):
    subject: str
    interface: str
    large: bool
    dtype: str
    ours: Timing
    peer_name: str
    peer: Timing

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds

    def cells(self) -> list[object]:
        first, milli, steps, megabytes = (
            self.ours.first,
            1e3 * self.ours.seconds,
            self.ours.steps,
            self.ours.megabytes,
        )
        return [
            self.subject,
            self.interface,
            "large" if self.large else "small",
            self.dtype,
            f"{first:.1f}",
            _short(milli) if steps else "gave up",
            _short(megabytes),
            steps or "",
            self.peer_name,
            self.peer.steps or "gave up",
            _short(self.ratio),
            f"{self.peer.first / first:.1f}",
        ]


def _short(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}" if 0 < number < math.inf else "-"


class _Cell:
    """One problem at one size and dtype."""

    def __init__(self, name: str, large: bool, dtype: str, winners: dict[bool, int]) -> None:
        self.name, self.large, self.dtype, self.winners = name, large, dtype, winners
        self.problem = problem = PROBLEMS[name](large)
        self.size, self.accuracy = problem.sizes[large], problem.accuracy[dtype == "float64"]
        lanes = [
            problem.make(self.size, np.random.default_rng(seed))
            for seed in range(LANES if "vmap" in CELLS[large, dtype] else 1)
        ]
        self.lanes = jax.tree.map(lambda a: np.asarray(a, dtype), lanes)
        self.peers = list(peers.candidates(problem, self.size, self.accuracy))
        self._program, self._time = (
            functools.cache(self._peer_program),
            functools.cache(self._peer_time),
        )

    def _peer_program(self, index: int, interface: str) -> Program:
        return Program(self.peers[index], interface, self.problem, self.lanes)

    def _peer_time(self, index: int, interface: str, accuracy: float) -> Timing:
        return self._program(index, interface).time(accuracy)

    def _best_peer(self, interface: str, accuracy: float) -> tuple[str, Timing]:
        """The one that is fastest under `jit` at this size; another, if that fails here."""
        indices = range(len(self.peers))
        if self.large not in self.winners:
            self.winners[self.large] = min(
                indices, key=lambda k: self._time(k, "jit", self.accuracy).seconds
            )
        for index in sorted(indices, key=lambda k: k != self.winners[self.large]):
            timing = self._time(index, "jit" if interface == "call" else interface, accuracy)
            if timing.steps and (timing.gradient is None or np.isfinite(timing.gradient).all()):
                return self.peers[index].name, timing
        return self.peers[index].name, timing._replace(seconds=math.inf, steps=0)

    def rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        for side in ours.subjects(self.name, self.problem, self.size):
            if wanted and side.name not in wanted:
                continue
            accuracy, megabytes = side.accuracy or self.accuracy, math.nan
            for interface in CELLS[self.large, self.dtype]:
                if not (applies(side, interface) and applies(self.peers[0], interface)):
                    continue
                timing = Program(side, interface, self.problem, self.lanes).time(accuracy)
                if interface == "call":
                    timing = timing._replace(megabytes=megabytes)
                megabytes, (name, peer) = timing.megabytes, self._best_peer(interface, accuracy)
                if interface == "grad" and timing.steps and peer.steps:
                    gap = np.linalg.norm(timing.gradient - peer.gradient) / np.linalg.norm(
                        peer.gradient
                    )
                    name += "" if gap <= 100 * accuracy else " (other gradient)"
                yield Row(side.name, interface, self.large, self.dtype, timing, name, peer)


def measure(wanted: Sequence[str] = ()) -> Iterator[Row]:
    for name, sized in PROBLEMS.items():
        labels = [side.name for side in ours.subjects(name, sized(False), 1)]
        if wanted and not set(wanted) & set(labels):
            continue
        winners: dict[bool, int] = {}
        for large, dtype in CELLS:
            with jax.enable_x64(dtype == "float64"):
                for row in _Cell(name, large, dtype, winners).rows(wanted):
                    print(*row.cells(), sep="\t", file=sys.stderr)
                    yield row


def main(seeds: int) -> None:
    by_subject = collections.defaultdict(list)
    for row in measure():
        by_subject[row.subject].append(row)
    rows = [
        row
        for own in by_subject.values()
        for row in sorted(own, key=lambda r: (INTERFACES.index(r.interface), r.large))
    ]

    def ratios(own: list[Row], interface: str) -> str:
        pair = sorted((row for row in own if row.interface == interface), key=lambda row: row.large)
        return " / ".join(_short(row.ratio) for row in pair)

    def first_call(own: list[Row]) -> str:
        small = [row for row in own if not row.large]
        return f"{max(row.ours.first for row in small):.1f}"

    report.print_table(
        "Ratios, small / large",
        ["subject", *INTERFACES, "slowest small first call s"],
        [
            [name, *(ratios(own, i) for i in INTERFACES), first_call(own)]
            for name, own in by_subject.items()
        ],
    )
    groups = {
        "defaults and manifolds": [r for r in rows if r.subject in DEFAULTS],
        "other solvers": [r for r in rows if r.subject not in DEFAULTS],
    }
    report.print_table(
        "In sum",
        [
            "subjects",
            "rows",
            "at least 2",
            "1 to 2",
            "below 1",
            "median ratio",
            "median of first calls",
        ],
        [[name, *_summary(group)] for name, group in groups.items()],
    )
    for name, group in groups.items():
        worst = sorted(
            (row for row in group if not math.isnan(row.ratio)), key=lambda row: row.ratio
        )[:10]
        report.print_table(f"The ten worst rows: {name}", HEADER, [row.cells() for row in worst])
    report.print_table("Every row", HEADER, [row.cells() for row in rows])


def _summary(rows: list[Row]) -> list[object]:
    ratios = np.nan_to_num([row.ratio for row in rows], posinf=np.inf)
    counts = [np.sum(ratios >= 2), np.sum((ratios >= 1) & (ratios < 2)), np.sum(ratios < 1)]
    first = statistics.median(row.peer.first / row.ours.first for row in rows)
    return [len(rows), *counts, _short(float(np.median(ratios))), _short(first)]


if __name__ == "__main__":
    print(*HEADER, sep="\t", file=sys.stderr)
    list(measure(sys.argv[1:]))
