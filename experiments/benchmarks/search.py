"""The default search beside pycma and evosax on Rastrigin's function, with 1000 d evaluations.

Times are for each evaluation, in float32. Evosax's CMA-ES runs in one jitted scan with our batch
size. A second table runs IPOP-CMA-ES on the instances of `experiments.rugged_search`.
"""

import functools
from typing import Any

import cma
import jax
import numpy as np
from evosax.algorithms import CMA_ES, Sep_CMA_ES
from jax import Array

import jaxopt_rbo as rbo
from experiments import landscapes, report, rugged_search
from experiments.benchmarks.measure import fastest


@functools.partial(jax.jit, static_argnums=(0, 1))
def evosax(kind: Any, population: int, start: Array, rotation: Array, shift: Array) -> Array:
    strategy = kind(population_size=population, solution=start)
    params = strategy.default_params

    def step(state: Any, key: Array) -> tuple[Any, None]:
        points, state = strategy.ask(key, state, params)
        values = jax.vmap(lambda x: landscapes.placed(x, landscapes.rastrigin, rotation, shift))(
            points
        )
        return strategy.tell(key, points, values, state, params)[0], None

    keys = jax.random.split(jax.random.key(0), 1000 * len(start) // population)
    return jax.lax.scan(step, strategy.init(keys[0], start, params), keys)[0].best_fitness


def ipop(name: str, size: int, seed: int) -> tuple[float, int]:
    """The best value of all restarts, and the evaluations made."""
    (start, args, half), values = landscapes.rugged_instance(name, size, seed), []

    def fn(x: Any) -> Any:
        values.append(landscapes.placed(x, *args))
        return values[-1]

    options = {"maxfevals": 1000 * size, "ftarget": rugged_search.TARGET, "seed": seed}
    cma.fmin2(fn, start, half / 2, options | {"verbose": -9}, restarts=9)
    return float(np.min(values[: 1000 * size])), len(values)


def speeds(size: int) -> list[str]:
    start, (fn, *data), half = landscapes.rugged_instance("Rastrigin", size, 1)
    x0, *arrays = jax.device_put((start, *data))
    ours = functools.partial(rbo.search, landscapes.placed, x0, (fn, *arrays), scale=half / 2)
    sol, first = report.timed(ours)
    seconds, population = fastest(ours), int(sol.counts.evaluations // sol.steps)
    (_, count), theirs = report.timed(lambda: ipop("Rastrigin", size, 1))
    row = [
        f"{1e6 * seconds / sol.counts.evaluations:.2f}",
        f"{first:.1f}",
        f"{theirs / count / seconds * sol.counts.evaluations:.0f}",
    ]
    for kind in (CMA_ES, Sep_CMA_ES):
        run = functools.partial(evosax, kind, population, x0, *arrays)
        their_first = report.timed(run)[1]
        row += [f"{fastest(run, 3) / seconds:.1f} ({their_first / first:.1f})"]
    return row


def main(seeds: int) -> None:
    header = [
        "d",
        "µs",
        "first call s",
        "ratio to pycma",
        "to CMA_ES (first calls)",
        "to Sep_CMA_ES",
    ]
    report.print_table("Time for each evaluation", header, [[d, *speeds(d)] for d in (10, 30, 100)])
    rows = []
    for name in landscapes.RUGGED:
        rows.append([name])
        for size, count in ((10, 2 * seeds), (30, seeds), (100, 2)):
            runs = [ipop(name, size, rugged_search.FIRST_SEED + seed) for seed in range(count)]
            rows[-1].append(rugged_search.summary(*np.transpose(runs)))
    report.print_table(
        "IPOP-CMA-ES: runs that reach 1e-3", ["function", "d = 10", "30", "100"], rows
    )
