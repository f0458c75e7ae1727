"""Hyper-cleaning and per-feature ridge tuning: the time to one validation loss, in float64.

That loss lies nine tenths of the way from the start to the best that 30 steps of our default reach,
and is always judged with the lower problem solved. Both sides are told the first step that gets
there. Our time includes the final certificate. On a small problem the peers get the best of a grid
of inner settings; on its large sibling, where a bad setting takes minutes, the best of that grid's
winner and a tenth of it.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import digits, hyper_cleaning, report
from experiments.benchmarks import jax_peers
from experiments.benchmarks.measure import fastest

TOLERANCES = list(itertools.product((1e-3, 1e-2, 1e-4), (1e-2, 1e-3)))
Rows = tuple[Array, Array]


def held_out_error(_: Array, weights: Array, __: Rows, rows: Rows) -> Array:
    return jnp.mean((rows[0] @ weights - rows[1]) ** 2)


def penalised_error(logs: Array, weights: Array, rows: Rows, _: Rows) -> Array:
    misfit = jnp.sum((rows[0] @ weights - rows[1]) ** 2) / len(rows[0])
    return misfit + jnp.sum(jnp.exp(logs) * weights.T**2)


def cleaning(features: int | None) -> tuple[Any, ...]:
    """On the digits' pixels, or on this many random features of them."""
    train, clean, _ = digits.load([600, 300], 0)
    sets = [hyper_cleaning.corrupt(train, 0)[0], clean]
    if features is not None:
        lift = np.random.default_rng(0).normal(size=(65, features)) * (2 / features) ** 0.5
        sets = [images._replace(pixels=jax.nn.relu(images.pixels @ lift)) for images in sets]
    return hyper_cleaning.PROBLEM, jnp.zeros(600), jnp.zeros((features or 65, 10)), tuple(sets)


def ridge(features: int, outputs: tuple[int, ...]) -> tuple[Any, ...]:
    """A fifth of the features matter, and there are as many rows as features."""
    rng = np.random.default_rng(0)
    truth = (rng.normal(size=(*outputs, features)) * (rng.random(features) < 0.2)).T
    inputs = rng.normal(size=(2, features, features))
    targets = inputs @ truth + 0.1 * features**0.5 * rng.normal(size=(2, features, *outputs))
    data = jax.device_put(tuple(zip(inputs, targets, strict=True)))
    problem = rbo.Bilevel(held_out_error, penalised_error)
    return problem, jnp.full(features, -2.0), jnp.zeros(truth.shape), data


def measure(case: tuple[Any, ...], grids: dict[str, list[tuple[float, float]]]) -> list[str]:
    """One row. Each peer's grid is narrowed, in place, for the next call."""
    problem, x0, y0, data = case
    ours = functools.partial(rbo.solve, problem, x0, y0, data)
    start = ours(max_steps=0)
    target = float(start.value - 0.9 * (start.value - ours(max_steps=30).value))
    steps = next(k for k in itertools.count(1) if ours(max_steps=k).value <= target)
    seconds = fastest(functools.partial(ours, max_steps=steps), 3)

    def suffices(x: Array) -> bool:
        return bool(rbo.solve(problem, x, start.y, data, max_steps=0).value <= target)

    task = jax_peers.Task(jax_peers.Flat(jnp.asarray, problem.upper, problem.lower), x0, y0, data)
    peers = []
    for peer, grid in grids.items():
        took, setup, _ = task.tune(peer, grid, suffices, 30 * seconds + 1)
        grids[peer] = [setup.tol, (setup.tol.lower / 10, setup.tol.linear)]
        peers.append(took)
    return [*(f"{1e3 * t:.1f}" for t in (seconds, *peers)), f"{min(peers) / seconds:.1f}"]


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    families = {
        "hyper-cleaning": (cleaning(None), cleaning(10_000)),
        "ridge": (ridge(100, ()), ridge(500, (200,))),
    }
    for name, cases in families.items():
        grids = dict.fromkeys(jax_peers.PEERS, TOLERANCES)
        report.print_table(
            f"Time to the same validation loss: {name}",
            ["lower unknowns", "ms", *(f"{peer} ms" for peer in grids), "ratio"],
            [[case[2].size, *measure(case, grids)] for case in cases],
        )
