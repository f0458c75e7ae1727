"""`structured_newton` beside `optax.lbfgs`, and the cost of its step as the size grows; float64.

Both sides are told the first step that closes the gap. Where the peer never does, the gap is the
least that it reaches.
"""

import functools
import resource
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import landscapes, report
from experiments.benchmarks.measure import fastest, in_new_process
from experiments.natural_optimisation import Problem, least_value, problems

PEER_STEPS = 5000


@functools.partial(jax.jit, static_argnums=0)
def peer(fn: Callable[..., Array], x: Array, args: tuple[Any, ...], target: float) -> Array:
    """The value at which `optax.lbfgs` stops."""
    tx, bound = optax.lbfgs(), lambda w: fn(w, *args)

    def step(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        x, state = carry
        value, grad = optax.value_and_grad_from_state(bound)(x, state=state)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=bound)
        return x + updates, state

    def goes_on(carry: tuple[Array, Any]) -> Array:
        return (carry[1][0].count < PEER_STEPS) & (optax.tree.get(carry[1], "value") > target)

    return bound(jax.lax.while_loop(goes_on, step, (x, tx.init(x)))[0])


def compare(problem: Problem) -> list[str]:
    fn, (start, args), least = problem.fn, jax.device_put(problem[1:3]), least_value(problem)
    jax.clear_caches()
    reached, their_first = report.timed(lambda: peer(fn, start, args, least + 1e-8))
    target = max(float(reached), least + 1e-8)
    ours = functools.partial(rbo.minimize, fn, start, args, solver=rbo.structured_newton())
    _, first = report.timed(ours)
    history = ours(max_steps=PEER_STEPS, history=True).history
    assert history is not None
    steps = int(np.flatnonzero(history.value <= target)[0])
    seconds = fastest(functools.partial(ours, max_steps=steps))
    theirs = fastest(lambda: peer(fn, start, args, target), 3)
    ratios = (f"{ratio:.2f}" for ratio in (theirs / seconds, their_first / first))
    return [f"{target - least:.0e}", str(steps), f"{1e3 * seconds:.1f}", *ratios]


def step_cost(size: int) -> tuple[float, float]:
    """Seconds for a step that fits the factor, and the process's peak in MB."""
    jax.config.update("jax_enable_x64", True)
    solver, start = rbo.structured_newton(rbo.natural.Heisenberg(2, 2)), jnp.linspace(1, 20, size)
    run = functools.partial(rbo.minimize, landscapes.rosenbrock, start, solver=solver, max_steps=8)
    run()
    return fastest(run, 2) / 8, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(seeds: int) -> None:
    costs = [(size, *in_new_process(step_cost, size)) for size in (10**3, 10**4, 10**5, 10**6)]
    rows = [[size, f"{1e3 * seconds:.2f}", f"{peak:.0f}"] for size, seconds, peak in costs]
    report.print_table("A step with Heisenberg(2, 2)", ["unknowns", "ms", "peak MB"], rows)
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name in ("Rosenbrock", "Dixon-Price"):
        solver, cases = (
            rbo.structured_newton(),
            [problems(100 + seed)[name] for seed in range(2 * seeds)],
        )
        runs = [
            rbo.minimize(*case[:3], solver=solver, max_steps=1000, history=True) for case in cases
        ]
        steps = [np.append(sol.history.value < 1e-10, True).argmax() for sol in runs if sol.history]
        rows.append([name, ", ".join(map(str, sorted(steps)))])
    report.print_table("Steps to 1e-10, p = 200", ["function", "steps"], rows)
    small, large = problems(100), problems(100, 2000)
    chosen = {
        f"{name}, {len(p[name].start)}": p[name]
        for p in (small, large)
        for name in ("logistic", "stiff", "rotated", "Rosenbrock")
    }
    header = ["problem, unknowns", "gap", "steps", "ms", "ratio", "ratio of first calls"]
    report.print_table(
        "Time to the same gap as optax.lbfgs",
        header,
        [[name, *compare(p)] for name, p in chosen.items()],
    )
