"""One optimiser step on a given gradient, in float32, as a Python training loop takes it."""

import time
from collections.abc import Callable
from typing import Any

import geoopt
import jax
import numpy as np
import optax
import torch
from jaxtyping import PyTree

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import fastest

STEPS, RATE = 200, 1e-3
CASES = {
    "Stiefel 64 x 16": (
        rbo.Stiefel(),
        (64, 16),
        [geoopt.EuclideanStiefel, geoopt.CanonicalStiefel],
    ),
    "Stiefel 1024 x 64": (rbo.Stiefel(), (1024, 64), [geoopt.EuclideanStiefel]),
    "SPD 32": (rbo.SPD(), (32, 32), [geoopt.SymmetricPositiveDefinite]),
    "10,000 Poincare points of size 10": (rbo.PoincareBall(), (10_000, 10), [geoopt.PoincareBall]),
}


def optax_loop(
    tx: optax.GradientTransformation, start: PyTree, gradient: PyTree
) -> Callable[[], Any]:
    @jax.jit
    def step(params: PyTree, state: optax.OptState, gradient: PyTree) -> tuple[PyTree, PyTree]:
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    first = start, tx.init(start)

    def loop() -> PyTree:
        params, state = first
        for _ in range(STEPS):
            params, state = step(params, state, gradient)
        return params

    return loop


def geoopt_loop(manifold: Any, start: jax.Array, gradient: jax.Array) -> Callable[[], None]:
    initial, given = torch.tensor(np.asarray(start)), torch.tensor(np.asarray(gradient))

    def loop() -> None:
        point = geoopt.ManifoldParameter(initial.clone(), manifold=manifold)
        optimiser = geoopt.optim.RiemannianAdam([point], lr=RATE)
        for _ in range(STEPS):
            point.grad = given
            optimiser.step()

    return loop


def main(seeds: int) -> None:
    rows, keys = [], jax.random.split(jax.random.key(0))

    def add(label: str, ours: float, name: str, peer: float) -> None:
        micro = [f"{1e6 * seconds / STEPS:.0f}" for seconds in (ours, peer)]
        rows.append([label, micro[0], name, micro[1], f"{peer / ours:.2f}"])

    for label, (manifold, shape, peers) in CASES.items():
        start = manifold.random_point(keys[0], shape, np.float32)
        gradient = jax.random.normal(keys[1], shape, np.float32)
        time.sleep(0.5)  # PyTorch's threads spin for a while after their last call.
        ours = fastest(optax_loop(rbo.riemannian(optax.adam(RATE), manifold), start, gradient))
        add(label, ours, "Geoopt", min(fastest(geoopt_loop(p(), start, gradient)) for p in peers))

    flat = [jax.random.normal(keys[0], shape, np.float32) for shape in [(128, 128), (128,)] * 10]
    loops = [
        optax_loop(tx, flat, flat) for tx in (rbo.riemannian(optax.adam(RATE)), optax.adam(RATE))
    ]
    ours, bare = np.min([[fastest(loop, 2) for loop in loops] for _ in range(10)], axis=0)
    add("20 Euclidean leaves", ours, "optax.adam", bare)
    report.print_table("A Riemannian Adam step", ["point", "µs", "peer", "µs", "ratio"], rows)
