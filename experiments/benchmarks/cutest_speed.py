"""The default `rbo.minimize` beside the fastest JAX peer on each of some CUTEst problems."""

import functools
import statistics
import sys
import warnings

import jax
import numpy as np

from experiments import report
from experiments.benchmarks import cutest
from experiments.benchmarks.measure import fastest
from experiments.benchmarks.timings import peers, sides
from experiments.benchmarks.timings.interfaces import Program
from experiments.benchmarks.timings.jobs import flat
from experiments.benchmarks.timings.problems import Problem

ACCURACY, STEPS = 1e-6, 10_000


def ratios(name: str) -> tuple[float, float] | None:
    """The best peer's time over ours, when told our steps and when not; None unless both solve."""
    objective, start = cutest.load(name, "float64")
    instance = flat(start, np.ones_like(start))
    problem = Problem("minimize", objective, lambda *_: instance)

    run = sides.ours(problem).run
    side = sides.Side("with no tol", lambda it, steps, tol: run(it, steps, None))
    ours = Program(side, "jit", problem, [instance], "float64")
    whole = functools.partial(ours.run, STEPS, ours.zero)
    x, converged, _ = whole()
    if not converged:
        return None
    first, least = (problem.value(point, instance) for point in (start, x))
    # A minimum of zero has no digits of its own.
    instance = instance._replace(least=least, span=max(abs(least), ACCURACY * abs(first)))
    ours.lanes = [instance]
    others = [
        *peers.candidates(problem, ACCURACY),
        *([peers.bfgs(problem)] if start.size <= 100 else []),
    ]
    timings = [
        Program(side, "jit", problem, [instance], "float64").time(ACCURACY) for side in others
    ]
    best, told = min(timings, key=lambda timing: timing.rank), ours.time(ACCURACY)
    if not (best.steps and told.steps):
        return None
    return best.seconds / told.seconds, best.seconds / fastest(whole, 3)


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", "Explicitly requested dtype", module="sif2jax")
    rows = []
    for label, every in ("up to 100", cutest.small()), ("1,000 to 10,000", cutest.large()):
        names = every[1::8]
        found: list[tuple[float, float]] = []
        for name in names:
            jax.clear_caches()
            found += filter(None, [pair := ratios(name)])
            print(name, pair, file=sys.stderr)
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*found, strict=True))
        rows.append([label, len(names), len(found), *means])
    header = ["unknowns", "problems", "solved by both", "told our steps", "with the verdict"]
    report.print_table("CUTEst: geometric means of the ratios", header, rows)
