"""What the default verdict costs on easy problems, beside a `tol` that is as accurate."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import raw_regressions, report
from experiments.benchmarks import manifold_problems
from experiments.benchmarks.measure import fastest
from experiments.similarity_problem import PROBLEM, make_instance


def jobs() -> Iterator[tuple[str, Callable[..., rbo.Solution]]]:
    rng = np.random.default_rng(0)
    for rows, columns in (200, 8), (10_000, 100), (10_000, 1000):
        matrix = rng.normal(size=(rows, columns))
        labels = 1.0 * (matrix[:, 0] + 2 * rng.normal(size=rows) > 0)
        inputs = jax.device_put((np.zeros(columns), (matrix, labels, 0.0)))
        label = f"logistic regression, {rows:,} x {columns:,}"
        yield label, functools.partial(rbo.minimize, raw_regressions.logistic, *inputs)
    for label, case in {
        "PCA, 100 x 10": manifold_problems.principal_components(100, 10, 0),
        "Karcher mean, 20 of 45 x 45": manifold_problems.karcher_mean(45, 20, 0),
        "completion, 100 x 100, rank 5": manifold_problems.completion(100, 5, 0),
        "synchronisation, 333": manifold_problems.synchronisation(333, 0),
    }.items():
        inputs = jax.device_put((case.start, case.args))
        yield label, functools.partial(rbo.minimize, case.fn, *inputs, manifold=case.manifold)
    w, m, *data = jax.device_put(make_instance(1000, 50, 20, 0))
    yield "bilevel matrix similarity, n = 1000", functools.partial(rbo.solve, PROBLEM, w, m, data)


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []
    for label, default in jobs():
        solution, first = report.timed(default)
        if not solution.converged:
            raise RuntimeError(f"{label} ended {solution.status}")
        plain = functools.partial(default, tol=1.5 * solution.grad_norm)
        plain_first = report.timed(plain)[1]
        later, plain_later = fastest(default), fastest(plain)
        times = (f"{1e3 * seconds:.1f}" for seconds in (later, plain_later))
        firsts = f"{first:.1f}", f"{plain_first:.1f}"
        rows.append([label, *times, f"{later / plain_later:.1f}", *firsts])
    header = ["problem", "ms", "ms with a tol", "ratio", "first call s", "with a tol"]
    report.print_table("The default verdict beside a tol", header, rows)
