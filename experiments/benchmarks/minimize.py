"""`rbo.minimize` at its defaults, beside the best solver of Pymanopt and of GeoJAX.

Every run goes from the same start to a millionth of its gradient norm, in float64.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import geojax
import jax
import pymanopt

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks import manifold_problems as problems
from experiments.benchmarks.manifold_problems import Case
from experiments.benchmarks.measure import fastest

CASES: dict[str, Callable[[int], Case]] = {
    "PCA, 100 x 10": functools.partial(problems.principal_components, 100, 10),
    "Karcher mean, 20 of 45 x 45": functools.partial(problems.karcher_mean, 45, 20),
    "completion, 100 x 100, rank 5": functools.partial(problems.completion, 100, 5),
    "synchronisation, 333": functools.partial(problems.synchronisation, 333),
    "PCA, 2000 x 50": functools.partial(problems.principal_components, 2000, 50),
    "Brockett cost, 10,000 x 10": functools.partial(problems.ordered_components, 10_000, 10),
    "Karcher mean, 5 of 450 x 450": functools.partial(problems.karcher_mean, 450, 5),
    "completion, 1000 x 1000, rank 50": functools.partial(problems.completion, 1000, 50),
    "synchronisation, 33,333": functools.partial(problems.synchronisation, 33_333),
}

Peer = Callable[[float], float]
"""Runs for at most this many seconds, and returns the gradient norm reached."""


def peers(case: Case, tol: float) -> Iterator[tuple[str, Peer]]:
    def with_pymanopt(solver: Any, problem: pymanopt.Problem, seconds: float) -> float:
        optimiser = solver(
            min_gradient_norm=tol,
            max_time=seconds,
            min_step_size=0,
            max_iterations=10**5,
            max_cost_evaluations=10**6,
            verbosity=0,
        )
        point = optimiser.run(problem, initial_point=case.pymanopt_start).point
        return problem.manifold.norm(point, problem.riemannian_gradient(point))

    for problem in case.pymanopt_problems:
        for name in ("ConjugateGradient", "TrustRegions", "SteepestDescent"):
            if name != "TrustRegions" or not isinstance(case.manifold, rbo.FixedRank):
                solver = getattr(pymanopt.optimizers, name)
                yield f"Pymanopt {name}", functools.partial(with_pymanopt, solver, problem)
    if case.geojax_manifold is None:
        return
    args, start = jax.device_put((case.args, case.start))
    value, gradient = jax.jit(case.fn), jax.jit(jax.grad(case.fn))
    product = jax.jit(lambda x, u, *args: jax.jvp(lambda x: gradient(x, *args), (x,), (u,))[1])

    def with_geojax(solver: Any, seconds: float) -> float:
        return (
            geojax.Minimize(
                M=case.geojax_manifold,
                cost=lambda x: value(x, *args),
                egrad=lambda x: gradient(x, *args),
                ehess_vec=lambda x, u: product(x, u, *args),
                x0=start,
                solver=solver(tolgradnorm=tol, maxtime=seconds, verbosity=0),
            )
            .solve()[2][-1]
            .gradnorm
        )

    for name in ("LBFGS", "BarzilaiBorwein", "ConjugateGradient", "TrustRegions"):
        run = functools.partial(with_geojax, getattr(geojax, name))
        run(0.3)  # Its operations compile on first use.
        yield f"GeoJAX {name}", run


def measure(case: Case) -> tuple[float, float, float, str]:
    """Our first and later calls, and the best peer's time and name."""
    args, start = jax.device_put((case.args, case.start))
    manifold = case.manifold

    def grad_norm(x: jax.Array) -> float:
        gradient = manifold.gradient(x, jax.grad(case.fn)(x, *args))
        return math.sqrt(manifold.inner(x, gradient, gradient).sum())

    tol = 1e-6 * grad_norm(start)
    ours = functools.partial(rbo.minimize, case.fn, start, args, manifold=manifold, tol=tol)
    solution, first = report.timed(ours)
    if not solution.converged or grad_norm(solution.x) > 1.001 * tol:
        raise RuntimeError(f"Our run missed {tol}: {solution.status}")
    time.sleep(0.5)  # NumPy's BLAS threads spin for a while after their last call.
    later = fastest(ours, 2 if first > 3 else 5)
    best, winner = 60.0, "none within a minute"
    for name, peer in peers(case, tol):
        run = functools.partial(peer, 1.5 * best)
        reached, seconds = report.timed(run)
        if reached <= tol:
            seconds = min(seconds, fastest(run, 3)) if seconds < 1 else seconds
            best, winner = min((best, winner), (seconds, name))
    return first, later, best, winner


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []
    for index, (label, make) in enumerate(CASES.items()):
        runs = [measure(make(seed)) for seed in range(seeds if index < 4 else 1)]
        _, ours, theirs, winners = zip(*runs, strict=True)
        later, peer = map(statistics.geometric_mean, (ours, theirs))
        winner = statistics.mode(winners)
        times = (f"{1e3 * seconds:.1f}" for seconds in (runs[0][0], later, peer))
        rows.append([label, *times, winner, f"{peer / later:.1f}"])
    report.print_table(
        f"rbo.minimize; the small problems are geometric means of {seeds} seed(s)",
        ["problem", "first call ms", "ms", "peer ms", "best peer", "ratio"],
        rows,
    )
