"""NIST's nonlinear regressions, from both of their starts, beside SciPy and Optimistix.

A run is right if its value is within a thousandth of the least that any solver finds in float64,
or within what the rounding of the residuals explains. It is falsely converged if it claims a point
from which SciPy, in float64, gains more than that.
"""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks import cutest

NAMES = [
    "BENNETT5",
    "BOXBOD",
    "DANIWOOD",
    "ECKERLE4",
    "ENSO",
    "GAUSS1",
    "GAUSS2",
    "GAUSS3",
    "KIRBY2",
    "LANCZOS1",
    "LANCZOS2",
    "LANCZOS3",
    "MGH09",
    "MGH10",
    "MGH17",
    "MISRA1A",
    "MISRA1B",
    "MISRA1C",
    "MISRA1D",
    "NELSON",
    "RAT42",
    "RAT43",
]

Residuals = Callable[[Any], jax.Array]
Fit = Callable[[np.ndarray], tuple[Any, Any]]
"""From a start to a point, and whether the solver claims it."""


def ours(residuals: Residuals) -> Fit:
    return lambda start: ((sol := rbo.least_squares(residuals, start)).x, sol.converged)


def with_scipy(residuals: Residuals, **options: Any) -> Fit:
    values, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def fit(start: np.ndarray) -> tuple[Any, Any]:
        def called(fn: Residuals) -> Callable[[np.ndarray], np.ndarray]:
            return lambda x: np.array(fn(x.astype(start.dtype)), float)

        with warnings.catch_warnings(action="ignore"):
            found = scipy.optimize.least_squares(
                called(values), start, called(jacobian), max_nfev=10_000, **options
            )
        return found.x, found.success

    return fit


def with_optimistix(residuals: Residuals) -> Fit:
    @jax.jit
    def fit(start: Any) -> tuple[Any, Any]:
        tol = 1e-8 if start.dtype == np.float64 else 1e-4
        found = optimistix.least_squares(
            lambda x, _: residuals(x),
            optimistix.LevenbergMarquardt(tol, tol**2),
            start,
            max_steps=10_000,
            throw=False,
        )
        return found.value, found.result == optimistix.RESULTS.successful

    return fit


SOLVERS: dict[str, Callable[[Residuals], Fit]] = {
    "rbo.least_squares": ours,
    "SciPy trf": with_scipy,
    "SciPy lm": lambda residuals: with_scipy(residuals, method="lm"),
    "Optimistix": with_optimistix,
}


def outcomes(name: str, solvers: dict[str, Any] = SOLVERS) -> dict[tuple[str, str], list[str]]:
    """For each solver and dtype, how the run from each start ended."""
    ends = {}
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            residuals, starts = cutest.regression(name, dtype)
            for solver, make in solvers.items():
                fit = make(residuals)
                ends[solver, dtype] = [jax.device_get(fit(start)) for start in starts]
    with jax.enable_x64(True):
        residuals, starts = cutest.regression(name, "float64")
        value = jax.jit(lambda x: jnp.sum(residuals(x.astype(float)) ** 2))
        polish = with_scipy(residuals, method="lm", ftol=1e-15, xtol=1e-15, gtol=1e-15)
        points = [x.astype(float) for runs in ends.values() for x, _ in runs]
        best = min((polish(x)[0] for x in points + starts if np.isfinite(value(x))), key=value)
        spread = np.sum((jax.jacfwd(residuals)(best) * best[None]) ** 2)

        def outcome(x: np.ndarray, claimed: bool, dtype: str) -> str:
            def is_near(other: np.ndarray) -> bool:
                rounding = (8 * np.finfo(dtype).eps) ** 2 * spread
                return bool(value(x) <= 1.001 * value(other) + rounding)

            if is_near(best):
                return "right and converged" if claimed else "right, with a warning"
            if not claimed:
                return "not solved"
            is_local = np.isfinite(value(x)) and is_near(polish(x.astype(float))[0])
            return "another stationary point" if is_local else "falsely converged"

        return {
            key: [outcome(x, claimed, key[1]) for x, claimed in runs] for key, runs in ends.items()
        }


def main(seeds: int) -> None:
    counts: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name in NAMES:
        for key, runs in outcomes(name).items():
            counts[key].update(runs)
        jax.clear_caches()
    kinds = ["right and converged", "right, with a warning", "another stationary point"]
    kinds += ["not solved", "falsely converged"]
    report.print_table(
        f"{len(NAMES)} of NIST's regressions, from each of their starts",
        ["solver", "dtype", *kinds],
        [[*key, *(count[kind] for kind in kinds)] for key, count in counts.items()],
    )
