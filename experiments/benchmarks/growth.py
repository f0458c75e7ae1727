"""What importing costs, and how first and later calls grow with the leaves and with the size."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import fastest

_IMPORT = """
import time, jax, optax, equinox
start = time.perf_counter()
import jaxopt_rbo
print(time.perf_counter() - start)
"""


def import_seconds() -> float:
    """With bytecode on disk, as pip leaves it; the first of these runs writes it."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _IMPORT]
        return min(float(subprocess.check_output(command, env=settings)) for _ in range(5))


def leafwise(x: list[Array], y: list[Array]) -> Array:
    return sum(jnp.sum((a - b) ** 2) for a, b in zip(x, y, strict=True))  # type: ignore[return-value]


def _update(tx: optax.GradientTransformation) -> Callable[..., Any]:
    return jax.jit(lambda x: tx.update(x, tx.init(x), x))


_FOLLOWING = rbo.Bilevel(lambda x, y, to: leafwise(y, to), lambda x, y, to: leafwise(y, x))
BY_LEAVES: dict[str, Callable[..., Any]] = {
    "JAX alone: the objective's gradient": lambda x: jax.jit(jax.grad(leafwise))(x, x),
    "optax alone: an Adam update": _update(optax.adam(0.1)),
    "riemannian(adam), Stiefel": _update(rbo.riemannian(optax.adam(0.1), rbo.Stiefel())),
    "minimize": lambda x: rbo.minimize(leafwise, x, (x,), max_steps=1),
    "minimize, Stiefel and Euclidean in turn": lambda x: rbo.minimize(
        leafwise, x, (x,), manifold=[rbo.Stiefel(), None] * (len(x) // 2), max_steps=1
    ),
    "solve": lambda x: rbo.solve(_FOLLOWING, x, x, (x,), max_steps=1),
    "search": lambda x: rbo.search(leafwise, x, (x,), budget=1),
    "infer": lambda x: rbo.infer(lambda x, y: -leafwise(x, y), x, (x,), max_steps=1),
}


def first_call(run: Callable[..., Any], leaves: int) -> float:
    x = jax.device_put([np.eye(4, 2, dtype=np.float32)] * leaves)
    jax.clear_caches()
    return report.timed(lambda: run(x))[1]


def chain(x: Array, weights: Array) -> Array:
    return jnp.sum(weights * (x - 1) ** 2 + (x - jnp.roll(x, 1)) ** 4)


_SMOOTHING = rbo.Bilevel(
    lambda x, y, w: jnp.sum((y - w) ** 2), lambda x, y, w: chain(y, w) - jnp.vdot(x, y)
)
BY_SIZE: dict[str, Callable[..., rbo.Solution]] = {
    "minimize": lambda x, w: rbo.minimize(chain, x, (w,), max_steps=20, tol=0),
    "solve": lambda x, w: rbo.solve(_SMOOTHING, x, x, (w,), max_steps=5, tol=0),
    "search": lambda x, w: rbo.search(chain, x, (w,), budget=500, solver=rbo.structured_nes()),
    "infer": lambda x, w: rbo.infer(
        _density, x, (w,), structure=rbo.natural.Probed(8, 8), max_steps=20, tol=0
    ),
}


def _density(x: Array, weights: Array) -> Array:
    return -chain(x, weights)


def microseconds_a_call(run: Callable[..., rbo.Solution], size: int) -> float:
    """For each oracle call, so that a size which needs more of them is not blamed for that."""
    weights = np.random.default_rng(0).uniform(1, 10, size).astype(np.float32)
    call = functools.partial(run, jnp.zeros(size), jnp.asarray(weights))
    calls = sum(map(int, call().counts))
    return 1e6 * fastest(call, 2) / calls


def main(seeds: int) -> None:
    report.print_table(
        "Importing", ["after", "seconds"], [["JAX, optax and Equinox", f"{import_seconds():.2f}"]]
    )
    first_call(BY_LEAVES["minimize"], 2)
    rows = []
    for name, run in BY_LEAVES.items():
        few, many = first_call(run, 50), first_call(run, 500)
        rows.append([name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"])
    report.print_table(
        "Seconds for a first call", ["call", "50 leaves", "500 leaves", "growth"], rows
    )
    sizes, rows = (2_000, 20_000, 200_000), []
    for name, run in BY_SIZE.items():
        times = np.array([microseconds_a_call(run, size) for size in sizes])
        rows.append(
            [
                name,
                *(f"{t:,.0f}" for t in times),
                ", ".join(f"{g:.0f}" for g in times[1:] / times[:-1]),
            ]
        )
    report.print_table(
        "Microseconds for each oracle call",
        ["call", *(f"{size:,} unknowns" for size in sizes), "growth"],
        rows,
    )
