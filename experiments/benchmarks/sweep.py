"""`rbo.sweep` beside a Python loop over the jitted solve, and beside plain `vmap`; float32."""

import functools
import resource
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import landscapes, report, similarity_problem
from experiments.benchmarks.measure import fastest, in_new_process


def similarity(case: similarity_problem.Instance) -> rbo.Solution:
    return rbo.solve(similarity_problem.PROBLEM, case.w0, case.m0, (case.x, case.y), tol=1e-2)


def tiny_bilevel(case: Array) -> rbo.Solution:
    return rbo.solve(_TINY, jnp.ones(2), jnp.zeros(2), solver=rbo.adarhd(case), tol=1e-3)


def tiny_lbfgs(case: Array) -> rbo.Solution:
    return rbo.minimize(landscapes.rosenbrock, jnp.stack([case, -case]))


def tiny_descent(case: Array) -> Array:
    """A user's own loop."""

    def step(_: int, x: Array) -> Array:
        return x - case / 1000 * jax.grad(landscapes.rosenbrock)(x)

    return jax.lax.fori_loop(0, 200, step, jnp.zeros(2))


_TINY = rbo.Bilevel(
    lambda x, y: jnp.sum((y - 2) ** 2 + x**2), lambda x, y: jnp.sum(jnp.cosh(y - x))
)


def compare(run: Callable[..., Any], cases: Any) -> list[str]:
    lanes = len(jax.tree.leaves(cases)[0])
    singles = jax.device_put([jax.tree.map(lambda a, k=k: a[k], cases) for k in range(lanes)])
    alone, together = jax.jit(run), functools.partial(jax.jit(jax.vmap(run)), jax.device_put(cases))
    ways = (lambda: rbo.sweep(run, case=cases).results, lambda: list(map(alone, singles)), together)
    firsts = []
    for way in ways:
        jax.clear_caches()
        firsts.append(report.timed(way)[1])
    ours, loop, batched = (fastest(way, 4) for way in ways)
    ratios = loop / ours, batched / ours, min(firsts[1:]) / firsts[0]
    return [str(lanes), f"{1e3 * ours:.1f}", *(f"{ratio:.2f}" for ratio in ratios)]


def growth(lanes: int) -> list[str]:
    rbo.sweep(tiny_lbfgs, case=np.linspace(0.1, 2, 1000))
    seconds = report.timed(lambda: rbo.sweep(tiny_lbfgs, case=np.linspace(0.1, 2, lanes)).results)[
        1
    ]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [str(lanes), f"{seconds:.2f}", f"{peak:.0f}"]


def main(seeds: int) -> None:
    rows = [in_new_process(growth, lanes) for lanes in (10**3, 10**4, 10**5)]
    report.print_table("L-BFGS on two unknowns", ["lanes", "seconds", "peak MB"], rows)
    count = 64 if jax.default_backend() == "cpu" else 1024
    instances = [similarity_problem.make_instance(100, 50, 20, s, np.float32) for s in range(count)]
    numbers = np.linspace(0.1, 2, 4096, dtype=np.float32)
    jobs = {similarity: jax.tree.map(lambda *a: np.stack(a), *instances)}
    jobs |= dict.fromkeys((tiny_bilevel, tiny_lbfgs, tiny_descent), numbers)  # type: ignore[arg-type]
    header = ["problem", "lanes", "ms", "ratio to the loop", "to vmap", "first calls"]
    report.print_table(
        "Sweeps", header, [[run.__name__, *compare(run, c)] for run, c in jobs.items()]
    )
