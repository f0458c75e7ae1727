"""`rbo.least_squares` beside Optimistix's Levenberg-Marquardt, in float64.

A fit is solved once its value is within a millionth of the least that any run finds. Each solver
gets the loosest of its tolerances that solves as many fits as our default does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import fastest

Solver = Callable[[Array, Array], Array]


def decay(x: Any, t: Any) -> Array:
    return x[0] * jnp.exp(-x[1] * t) + x[2]


def peaks(x: Any, t: Any) -> Array:
    heights, centres, widths = x.reshape(3, -1, 1)
    return jnp.sum(heights * jnp.exp(-(((t - centres) / widths) ** 2)), 0)


def small_fits(rng: np.random.Generator) -> tuple[Any, ...]:
    t, truth = np.linspace(0, 4, 50), rng.uniform([1, 0.5, -1], [5, 2, 1], (10_000, 3))
    data = jax.vmap(decay, (0, None))(truth, t) + 0.05 * rng.normal(size=(10_000, 50))
    return lambda x, y: decay(x, t) - y, np.ones((10_000, 3)), data


def large_fit(rng: np.random.Generator) -> tuple[Any, ...]:
    t = np.linspace(0, 11, 100_000)
    start = np.concatenate([np.ones(10), np.arange(1, 11), np.full(10, 0.3)])
    truth = start + rng.uniform(-1, 1, 30) * np.repeat([0.5, 0.15, 0.1], 10)
    data = peaks(truth, t) + 0.05 * rng.normal(size=len(t))
    return lambda x, y: peaks(x, t) - y, start, data


def compare(residuals: Callable[..., Array], start: np.ndarray, data: Array) -> list[str]:
    each = jax.vmap if start.ndim > 1 else lambda fn: fn
    inputs = jax.device_put((start, data))
    value = each(lambda x, y: jnp.sum(residuals(x, y) ** 2))

    def ours(x: Array, y: Array, tol: Array | None = None) -> Array:
        return rbo.least_squares(residuals, x, (y,), tol=tol).x

    def peer(x: Array, y: Array, tol: float) -> Array:
        solver = optimistix.LevenbergMarquardt(tol, tol)
        return optimistix.least_squares(residuals, solver, x, y, throw=False).value

    def timed(solve: Solver) -> tuple[Array, float, float]:
        run = functools.partial(jax.jit(each(solve)), *inputs)
        x, first = report.timed(run)
        return value(x, data), first, fastest(run, 2)

    least, *default = timed(ours)

    def loosest(solve: Callable[..., Array], tolerances: list[float]) -> tuple[float, float]:
        for tol in tolerances:
            found, first, later = timed(functools.partial(solve, tol=tol))
            if jnp.all(found <= least * (1 + 1e-6)):
                return first, later
        return np.inf, np.inf

    own = loosest(ours, [1e-1, 1e-2, 1e-3, 1e-4, 1e-5])
    theirs = loosest(peer, [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8])
    cells = [f"{later:.2f} ({first:.1f})" for first, later in (default, own, theirs)]
    return [*cells, f"{theirs[1] / default[1]:.1f}", f"{theirs[1] / own[1]:.1f}"]


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    cases = {
        "10,000 decays of 50 points, under vmap": small_fits,
        "ten peaks, 100,000 points": large_fit,
    }
    report.print_table(
        "Curve fits: seconds, with the first call in brackets",
        ["problem", "default", "with a tol", "Optimistix", "ratio, default", "ratio, tol"],
        [[name, *compare(*make(np.random.default_rng(0)))] for name, make in cases.items()],
    )
