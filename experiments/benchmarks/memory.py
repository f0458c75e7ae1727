"""Peak memory of a whole process that solves a problem with a large lower variable. Linux only."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import in_new_process

STATUS = Path("/proc/self/status")


def upper(log_weights: Array, signal: Array, _: Array, other: Array) -> Array:
    return jnp.mean((signal - other) ** 2) + 1e-2 * jnp.mean(log_weights**2)


def lower(log_weights: Array, signal: Array, noisy: Array, _: Array) -> Array:
    """Smooth one noisy copy of a signal. The upper level scores the result on another copy."""
    roughness = (signal - jnp.roll(signal, 1)) ** 2
    return jnp.mean((signal - noisy) ** 2 + jnp.exp(log_weights) * roughness)


def solve(lower_size: int, upper_size: int) -> list[object]:
    jax.config.update("jax_enable_x64", True)
    copies = np.sin(np.arange(lower_size) / 10) + np.random.default_rng(0).normal(
        size=(2, lower_size)
    )
    start = (rbo.Bilevel(upper, lower), np.zeros(upper_size), np.zeros(lower_size), tuple(copies))
    solution, seconds = report.timed(lambda: rbo.solve(*start, max_steps=20))
    # Unlike `getrusage`, this peak does not start from that of the parent process.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())[0]) * 1024
    outcome = (str(solution.status), int(solution.steps), f"{seconds:.1f}", f"{peak / 1e6:.0f}")
    return [lower_size, upper_size, *outcome]


def main(seeds: int) -> None:
    if not STATUS.exists():
        print("\nThe memory benchmark needs Linux.")
        return
    sizes = [(10**4, 1), (10**6, 1), (2 * 10**6, 1), (10**6, 10**6)]
    report.print_table(
        "Signal smoothing, default solver, float64, at most 20 steps; first call",
        ["lower size", "upper size", "status", "steps", "seconds", "peak MB"],
        [in_new_process(solve, *size) for size in sizes],
    )
