"""Time to a true gradient norm on matrix similarity, beside each peer.

The peers are favoured in two ways. They are told the first step at which the closed form is within
the tolerance, so they pay for no stopping test. And the JAX peers get the best of a grid of inner
settings for each instance. Our runs stop by themselves and include their certificate.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import optax

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks import jax_peers
from experiments.benchmarks.jax_peers import Setup
from experiments.benchmarks.measure import fastest, in_new_process
from experiments.similarity_problem import PROBLEM, Instance, make_instance, true_grad_norm

# Each first call starts a process that imports this module.
lazy from experiments.benchmarks import torch_peer

D, R, LEARNING_RATE = 50, 20, 0.5
FINE, COARSE = 1e-4, 1e-2
TOLERANCES = list(itertools.product((1e-4, 3e-5, 1e-5, 3e-4, 1e-3), (1e-4, 1e-5, 1e-3)))


def ours(
    instance: Instance, tol: float, solver: optax.GradientTransformationExtraArgs | None = None
) -> Callable[[], rbo.Solution]:
    w, m, *data = jax.device_put(instance)
    return lambda: rbo.solve(PROBLEM, w, m, data, solver=solver, tol=tol)


def time_ours(
    instance: Instance, tol: float, solver: optax.GradientTransformationExtraArgs | None = None
) -> float:
    run = ours(instance, tol, solver)
    solution = run()
    if not solution.converged or true_grad_norm(solution.x, instance) > tol:
        raise RuntimeError(f"Our run missed {tol}: {solution.status}")
    return fastest(run)


def as_task(instance: Instance) -> jax_peers.Task:
    w, m, *data = jax.device_put(instance)
    return jax_peers.Task(jax_peers.SIMILARITY, w, 0 * m, tuple(data))


def time_torch(instance: Instance) -> float:
    steps = next(
        steps
        for steps, w in enumerate(torch_peer.adarhd(instance, LEARNING_RATE), 1)
        if true_grad_norm(w, instance) <= COARSE
    )
    time.sleep(0.5)  # NumPy's BLAS threads spin for a while after the closed form.
    return fastest(
        lambda: list(itertools.islice(torch_peer.adarhd(instance, LEARNING_RATE), steps)), 2
    )


def first_call(instance: Instance, setup: Setup | None = None, steps: int = 0) -> float:
    """Tracing, compiling and running, without imports. With no setup, ours."""
    jax.config.update("jax_enable_x64", True)
    run = (
        ours(instance, FINE)
        if setup is None
        else functools.partial(as_task(instance).run, setup, steps)
    )
    return report.timed(run)[1]


def measure(n: int, seed: int) -> dict[str, float]:
    instance, single = (make_instance(n, D, R, seed, dtype) for dtype in (np.float64, np.float32))
    with jax.enable_x64(True):
        times = {"fine": time_ours(instance, FINE), "first": in_new_process(first_call, instance)}
        for peer in jax_peers.PEERS:
            times[peer], setup, steps = as_task(instance).tune(
                peer, TOLERANCES, lambda at: true_grad_norm(at.x, instance) <= FINE, 5.0
            )
            times[f"first {peer}"] = in_new_process(first_call, instance, setup, steps)
    return times | {
        "coarse": time_ours(single, COARSE),
        "adarhd": time_ours(single, COARSE, rbo.adarhd(LEARNING_RATE)),
        "torch": time_torch(single),
    }


def main(seeds: int) -> None:
    comparisons = [
        *(("default, 1e-4, float64", "fine", peer, peer) for peer in jax_peers.PEERS),
        *(("its first call", "first", peer, f"first {peer}") for peer in jax_peers.PEERS),
        ("AdaRHD-CG, 1e-2, float32", "adarhd", "PyTorch AdaRHD-CG", "torch"),
        ("default, 1e-2, float32", "coarse", "PyTorch AdaRHD-CG", "torch"),
    ]
    for n in (100, 1000):
        runs = [measure(n, seed) for seed in range(seeds)]
        ms = {key: 1e3 * statistics.geometric_mean(run[key] for run in runs) for key in runs[0]}
        report.print_table(
            f"Matrix similarity, n = {n}, d = {D}, r = {R}; geometric mean of {seeds} seed(s)",
            ["ours", "ms", "peer", "ms", "ratio"],
            [
                [label, f"{ms[a]:.1f}", peer, f"{ms[b]:.1f}", f"{ms[b] / ms[a]:.1f}"]
                for label, a, peer, b in comparisons
            ],
        )
