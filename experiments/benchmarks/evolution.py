"""`structured_nes` and the default search beside pycma, from 1 with scale 1 to 1e-8; float64.

Figures are medians over the seeds. The peer evaluates NumPy functions, and runs once from p = 100.
"""

import functools
import itertools
from typing import Any

import cma
import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import report
from experiments.natural_search import TARGET, quadratics

CASES = [
    ("stiff", 40),
    ("stiff", 100),
    ("stiff", 200),
    *itertools.product(("flat", "rotated"), (10, 40)),
]


def peer(name: str, size: int, seed: int) -> int:
    fn, args = quadratics(size, seed)[name]
    options = {"ftarget": TARGET, "seed": seed, "verbose": -9}
    result = cma.CMAEvolutionStrategy(np.ones(size), 1, options).optimize(fn, args=args).result
    if result.fbest > TARGET:
        raise RuntimeError(f"pycma missed the target on {name}, {size}.")
    return result.evaluations


def ours(name: str, size: int, solver: object, seed: int) -> tuple[int, float]:
    fn, args = quadratics(size, seed)[name]
    options: dict[str, Any] = {"solver": solver, "target": TARGET, "key": jax.random.key(seed)}
    run = functools.partial(rbo.search, fn, np.ones(size), jax.device_put(args), **options)
    if not run().converged:
        raise RuntimeError(f"We missed the target on {name}, {size}.")
    sol, seconds = report.timed(run)
    return int(sol.counts.evaluations), seconds


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    rows, fresh = [], range(100, 100 + seeds)
    for name, size in CASES:
        runs = [functools.partial(peer, name, size, seed) for seed in fresh]
        count, seconds = np.median(list(map(report.timed, runs[: seeds if size < 100 else 1])), 0)
        rows.append([name, size, f"{count:,.0f}", f"{seconds:.2f}"])
        for solver in (rbo.structured_nes(), None):
            used, took = np.median([ours(name, size, solver, seed) for seed in fresh], 0)
            rows[-1] += [f"{used / count:.2f}", f"{seconds / took:.0f}"]
    header = [
        "problem",
        "p",
        "pycma",
        "s",
        "NES: share of evaluations",
        "ratio",
        "default: share",
        "ratio",
    ]
    report.print_table("Search on quadratics", header, rows)
