"""A plain call of `rbo.minimize` on logistic regressions with raw columns, beside two peers.

Ours has no settings and stops by itself. `optax.lbfgs` is told its steps, and scikit-learn's
`newton-cholesky` gets the loosest tolerance that suffices.
"""

import functools
import math
import time
import warnings

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

from experiments import report
from experiments.benchmarks.measure import fastest
from experiments.benchmarks.timings import data, jobs, peers, sides
from experiments.benchmarks.timings.interfaces import Program
from experiments.benchmarks.timings.problems import Instance, Problem

ROWS = 10_000


def newton_cholesky(problem: Problem, instance: Instance, accuracy: float) -> float:
    """In float64 whatever our dtype, since in float32 it fails on these columns."""

    def fit(tol: float) -> np.ndarray:
        settings = {"solver": "newton-cholesky", "fit_intercept": False, "tol": tol}
        return LogisticRegression(C=1 / (jobs.RIDGE * ROWS), **settings).fit(*rows).coef_[0]

    rows = instance.data
    with warnings.catch_warnings(action="ignore"):
        for tol in 10.0 ** -np.arange(1, 13):
            if problem.error(fit(tol), instance) <= accuracy:
                return fastest(functools.partial(fit, tol), 10)
    return math.inf


def measure(name: str, dtype: str) -> list[object]:
    def make(large: bool, rng: np.random.Generator) -> Instance:
        table, labels = data.raw_table(name, ROWS, rng)
        return jobs.flat(np.zeros(table.shape[1]), table, labels)

    problem = Problem("minimize", jobs.logistic, make)
    instance, accuracy = problem.instance(True, 1), problem.accuracy[dtype == "float64"]
    with jax.enable_x64(dtype == "float64"):
        ours = Program(sides.ours(problem), "call", problem, [instance], dtype).time(accuracy)
        side = next(peers.candidates(problem, accuracy))
        lbfgs = Program(side, "jit", problem, [instance], dtype).time(accuracy)
    lbfgs_seconds = lbfgs.seconds if lbfgs.steps else math.inf
    seconds = ours.seconds, lbfgs_seconds, newton_cholesky(problem, instance, accuracy)
    time.sleep(0.5)  # NumPy's BLAS threads spin for a while after their last call.
    times = (f"{1e3 * t:.1f}" if t < math.inf else "gave up" for t in seconds)
    ratio = f"{min(seconds[1:]) / seconds[0]:.1f}" if ours.steps else "gave up"
    return [name.replace("_", " "), instance.start.size, dtype, f"{ours.first:.1f}", *times, ratio]


def main(seeds: int) -> None:
    header = [
        "data",
        "columns",
        "dtype",
        "first call s",
        "ms",
        "optax ms",
        "scikit-learn ms",
        "ratio",
    ]
    rows = [
        measure(name, dtype)
        for name in ("breast_cancer", "digits")
        for dtype in ("float32", "float64")
    ]
    report.print_table(f"Logistic regression on {ROWS:,} rows", header, rows)
