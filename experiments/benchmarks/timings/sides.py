"""A way to solve a problem, whether ours or a peer's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

import jaxopt_rbo as rbo
from experiments.benchmarks.timings.problems import Instance, Problem


class Stepper(NamedTuple):
    init: Callable[[Instance], Any]
    step: Callable[[Any, tuple[Any, ...]], Any]
    point: Callable[[Any], Any]


class Side(NamedTuple):
    name: str
    run: Callable[[Instance, Any, Any], tuple[Any, Any]]
    """From the steps and a tolerance to the point, and to whether it has converged."""
    stepper: Stepper | None = None
    has_derivative: bool = True
    judges: bool = False
    """Whether it stops by itself if the steps and the tolerance are None."""


def ours(problem: Problem) -> Side:
    """The default solver."""

    def run(instance: Instance, steps: Any, tol: Any) -> tuple[Any, Any]:
        solution = problem.solve(instance, steps, tol)
        return solution.x, solution.converged

    return Side("ours", run, None if problem.call == "minimax" else _stepper(problem), judges=True)


def _stepper(problem: Problem) -> Stepper:
    is_pair = problem.call == "solve"
    tx = rbo.implicit_lbfgs() if is_pair else rbo.lbfgs()
    tx = tx if problem.manifold is None else rbo.riemannian(tx, problem.manifold)

    def init(instance: Instance) -> Any:
        params = (instance.start, instance.lower_start) if is_pair else instance.start
        return params, tx.init(params)

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        params, state = carry
        fn = problem.fn
        updates, state = tx.update(None, state, params, value_fn=fn, problem=fn, args=data)
        return optax.apply_updates(params, updates), state

    return Stepper(init, step, lambda carry: carry[0][0] if is_pair else carry[0])
