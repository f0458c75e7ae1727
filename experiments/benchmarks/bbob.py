"""The default search beside pycma's IPOP-CMA-ES on the 24 BBOB functions, with 1000 d evaluations.

Each run starts uniformly in [-4, 4] with a scale of 2. It scores the targets that it reaches, of
51 from 1e2 to 1e-8 above the minimum. Our constants were chosen on instances 1 to 6.
"""

import functools
from collections.abc import Callable

import cma
import cocoex
import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import report

TARGETS = np.logspace(2, -8, 51)
FIRST_INSTANCE = 11


@functools.cache
def _problem(function: int, size: int, instance: int) -> cocoex.BareProblem:
    return cocoex.BareProblem("bbob", function, size, instance)


def _evaluate(which: np.ndarray, points: np.ndarray) -> np.ndarray:
    problem = _problem(*np.reshape(which, (-1, 3))[0].tolist())
    return np.apply_along_axis(problem, -1, np.array(points))


def _objective(x: jax.Array, which: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((), x.dtype)
    return jax.pure_callback(_evaluate, result, which, x, vmap_method="expand_dims")


def ours(which: tuple[int, int, int], start: np.ndarray, seed: int) -> float:
    goal, key = _problem(*which).best_value() + TARGETS[-1] / 2, jax.random.key(seed)
    args, budget = (np.array(which),), 1000 * len(start)
    return float(
        rbo.search(_objective, start, args, scale=2.0, budget=budget, target=goal, key=key).value
    )


def ipop(which: tuple[int, int, int], start: np.ndarray, seed: int) -> float:
    values: list[float] = []
    problem, rng, starts = _problem(*which), np.random.default_rng(seed), iter([start])

    def fn(x: np.ndarray) -> float:
        values.append(problem(x))
        return values[-1]

    def restart() -> np.ndarray:
        return next(starts, rng.uniform(-4, 4, len(start)))

    budget, goal = 1000 * len(start), problem.best_value() + TARGETS[-1] / 2
    options = {"maxfevals": budget, "ftarget": goal, "seed": seed, "verbose": -9}
    cma.fmin2(fn, restart, 2.0, options, restarts=9)
    return min(values[:budget])


def score(method: Callable[..., float], size: int, function: int, instance: int) -> int:
    which = function, size, instance
    start = np.random.default_rng([function, instance]).uniform(-4, 4, size)
    return int(
        np.sum(
            method(which, start, 100 * instance + function) - _problem(*which).best_value()
            <= TARGETS
        )
    )


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    columns = {}
    for size, count in ((10, seeds), (40, min(seeds, 3))):
        for name, method in (("ours", ours), ("IPOP", ipop)):
            run, instances = (
                functools.partial(score, method, size),
                range(FIRST_INSTANCE, FIRST_INSTANCE + count),
            )
            means = [np.mean([run(f, i) for i in instances]) for f in range(1, 25)]
            columns[f"{name}, d = {size}"] = [f"{mean:.1f}" for mean in (*means, np.sum(means))]
    rows = list(zip([*range(1, 25), "all"], *columns.values(), strict=True))
    report.print_table("Targets reached, of 51 a function", ["function", *columns], rows)
