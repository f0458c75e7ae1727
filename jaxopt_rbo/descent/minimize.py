"""Running a single-level method to the end, and making its result differentiable."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent.flat_rule import module_of
from jaxopt_rbo.descent.gauss_newton import Residuals
from jaxopt_rbo.descent.implicit import (
    Found,
    independent,
    minimiser,
    minimum,
    on_bounds,
    run_frozen,
)
from jaxopt_rbo.descent.levenberg_marquardt import LateVerdict, LevenbergMarquardt
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.rules import DistanceOverGradients
from jaxopt_rbo.descent.settling import Settling
from jaxopt_rbo.descent.solver import Solver, begin, run, takes_any_order, unroll
from jaxopt_rbo.descent.steering import Steered, repays
from jaxopt_rbo.descent.step_rule import OnAllBatches, OptaxRule
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.descent.verdict import Verdict
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.statement import Goal, Start, Statement, run_program
from jaxopt_rbo.loop.tracing import no_gradient


def run_minimize(
    goal: Goal,
    start: Start,
    args: tuple[Any, ...],
    solver: Solver,
    limits: Limits,
    termination: Termination | None = None,
    history_steps: int | None = None,
    unrolled_steps: int | None = None,
) -> Solution:
    settings = solver, termination, limits, goal.has_aux, history_steps, unrolled_steps
    solution = run_program(_minimize, [goal], [start], args, *settings)
    return solution.replace(x=start.restored(solution.x))


def _minimize(
    statement: Statement,
    solver: Solver,
    termination: Termination | None,
    limits: Limits,
    has_aux: bool,
    history_steps: int | None,
    unrolled_steps: int | None,
) -> Solution:
    kind = Residuals if isinstance(solver, LevenbergMarquardt) else Objective
    objective = kind(statement.interleaved(termination is None and takes_any_order(solver)))
    if solver.needs_gradient and not objective.has_gradient:
        raise no_gradient("residuals" if kind is Residuals else "fn", "x")
    if termination is not None:
        rule = termination
    elif solver.takes_batches and statement.batches is not None:
        rule = OnAllBatches(limits.tol)
        if _is_dog(solver) and unrolled_steps is None:
            rule = Settling(rule, may_stop=limits.tol is None or objective.whole is None)
    elif limits.tol is None:
        rule = LateVerdict() if kind is Residuals else Verdict()
    else:
        steers = solver.is_preconditioned and repays(
            objective, sum(a.size for a in objective.start)
        )
        rule = Steered(limits.tol) if steers else GradientNorm(limits.tol)

    def solve() -> tuple[Solution, jax.Array | None]:
        start = begin(solver, objective, objective.start, rule, limits.max_steps)
        job = solver, objective, rule, start
        if unrolled_steps is None:
            end, history = run(*job, history_steps, limits.bar)
        else:
            end, history = unroll(*job, unrolled_steps, history_steps is not None)
        return Solution.of(end.report, end.x.point, history), end.x.pressed

    if unrolled_steps is None:
        solution = _with_implicit_derivatives(objective, solve, has_aux, solver.together)
    else:
        solution, _ = solve()
    return solution.replace(x=objective.layout.rebuild(solution.x))


def _is_dog(solver: Solver) -> bool:
    """A rule of the user's may have a schedule, which its run must see to the end."""
    rule = solver.rule if isinstance(solver, OptaxRule) else None
    return isinstance(module_of(rule), DistanceOverGradients)


def _with_implicit_derivatives(
    objective: Objective, solve: Callable[[], PyTree], has_aux: bool, together: Together
) -> Solution:
    (solution, contact), sources = run_frozen(solve, together)
    x, value, aux, trusted = solution.x, solution.value, solution.aux, solution.converged
    solution = independent(solution, sources, jnp.bool_(False))
    if (whole := objective.whole) is None:
        return solution
    finish = whole.finish  # The rules outlive this trace, so they must not hold its data.

    def fn(data: PyTree, x: PyTree) -> jax.Array:
        return finish(data[0], [], on_bounds(x, *data[1:]))[0]

    found = Found.at(x, objective.layout, trusted, objective.cost, contact)
    data = whole.data, objective.layout.kinks, contact
    x = on_bounds(minimiser(data, found, fn=fn), *data[1:])
    value = minimum(data, x, value, trusted, fn=fn)
    # A point that is not yet a minimiser depends on all that the run read, in ways unknown.
    x, value = independent((x, value), sources, trusted)
    return solution.replace(x=x, value=value, aux=objective(x)[1] if has_aux else aux)
