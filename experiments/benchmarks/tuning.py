"""Hyper-cleaning, and a penalty for each feature: the time to one validation loss.

That loss lies 99% of the way from the start to what 30 steps of our default reach, and is always
judged with the lower problem solved. Both sides are told the first step that gets there. On a small
problem the peers get the best of a grid of inner settings; on its large sibling, where a bad
setting takes minutes, the best of that grid's winner and a tenth of it.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import digits, hyper_cleaning, report
from experiments.benchmarks import jax_peers
from experiments.benchmarks.measure import fastest
from experiments.digits import Images

TOLERANCES = list(itertools.product((1e-3, 1e-2, 1e-4), (1e-2, 1e-3)))
STEPS, SHARE, PATIENCE = 30, 0.99, 4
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


def held_out_loss(_: Array, weights: Array, __: Images, images: Images) -> Array:
    return digits.losses(weights, images).mean()


def penalised_loss(logs: Array, weights: Array, images: Images, _: Images) -> Array:
    return digits.losses(weights, images).mean() + jnp.sum(jnp.exp(logs)[:, None] * weights**2)


def pixels(large: bool) -> tuple[Any, ...]:
    """Softmax regression with a penalty for each pixel, on half of MNIST or of the digits."""
    sets = digits.load_mnist([2500], 0) if large else digits.load([900], 0)
    size = sets[0].pixels.shape[1]
    problem = rbo.Bilevel(held_out_loss, penalised_loss)
    return problem, jnp.full(size, -9.0), jnp.zeros((size, 10)), tuple(sets)


class Judge:
    """The upper value at any x, by L-BFGS on the lower problem from its last solution."""

    def __init__(self, problem: rbo.Bilevel, x: Array, y: Array, data: tuple[Any, ...]) -> None:
        self.problem, self.y, self.data = problem, y, data
        share = 1e-6 if y.dtype == jnp.float64 else 3e-6
        self.tol = share * jnp.linalg.norm(jax.grad(problem.lower, 1)(x, y, *data))

    def __call__(self, x: Array) -> float:
        def lower(y: Array, x: Array, data: tuple[Any, ...]) -> Array:
            return self.problem.lower(x, y, *data)

        y = rbo.minimize(lower, self.y, (x, self.data), tol=self.tol, max_steps=3000).x
        self.y = jnp.where(jnp.isfinite(y), y, self.y)
        return float(self.problem.upper(x, y, *self.data))


def measure(case: tuple[Any, ...], grids: dict[str, list[tuple[float, float]]]) -> list[object]:
    """One row. Each peer's grid is narrowed, in place, for the next call."""
    problem, x0, y0, data = case
    judge = Judge(*case)
    first = judge(x0)
    # As for the peers: compiled, and with no stopping rule.
    ours = functools.partial(jax.jit(rbo.solve, static_argnums=0), *case, tol=0.0)
    whole = rbo.solve(*case, tol=0.0, max_steps=STEPS, history=True)
    assert whole.history is not None
    target = first - SHARE * (first - judge(whole.x))
    near = target + (first - target) / 50
    for steps in itertools.count(int(np.argmax(whole.history.value <= target))):
        solution, seconds = report.timed(functools.partial(ours, max_steps=steps))
        if judge(solution.x) <= target:
            break
    seconds = fastest(functools.partial(ours, max_steps=steps), 1 if seconds > 3 else 5)

    def suffices(progress: jax_peers.Progress) -> bool:
        return optax.tree.get(progress.state, "value") <= near and judge(progress.x) <= target

    task = jax_peers.Task(jax_peers.Flat(jnp.asarray, problem.upper, problem.lower), x0, y0, data)
    peers, patience = [], PATIENCE * seconds + 1
    for peer, grid in grids.items():
        took, setup, _ = task.tune(peer, grid, suffices, patience)
        grids[peer] = [setup.tol, (setup.tol.lower / 10, setup.tol.linear)]
        peers.append(took)
    times = [f"{1e3 * t:.1f}" if t < math.inf else "gave up" for t in (seconds, *peers)]
    ratio = f"{min(peers) / seconds:.1f}" if min(peers) < math.inf else f"over {PATIENCE}"
    return [y0.size, steps, int(solution.counts.hessian_products), *times, ratio]


def main(seeds: int) -> None:
    families = {
        "hyper-cleaning, float64": lambda: (cleaning(None), cleaning(10_000)),
        "ridge, float64": lambda: (ridge(100, ()), ridge(500, (200,))),
        "softmax, float32": lambda: (pixels(False), pixels(True)),
    }
    rows = []
    for name, cases in families.items():
        grids = dict.fromkeys(jax_peers.PEERS, TOLERANCES)
        with jax.enable_x64(name.endswith("64")):
            for case in cases():
                rows.append([name, *measure(case, grids)])
                print(*rows[-1], flush=True)
    peers = [f"{peer} ms" for peer in jax_peers.PEERS]
    header = ["problem", "lower unknowns", "steps", "Hessian products", "ms", *peers, "ratio"]
    report.print_table("Time to the same validation loss", header, rows)
