"""A bilevel problem as a function of x alone."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.problem import Bilevel, check_problem
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.minimize import run_minimize
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.inputs import as_args, as_count
from jaxopt_rbo.loop.statement import Goal
from jaxopt_rbo.loop.tracing import call_objective
from jaxopt_rbo.manifolds.layout import as_point


class _Reduced(eqx.Module):
    problem: Bilevel
    y0: PyTree
    max_steps: Array

    def __call__(self, x: PyTree, *args: Any) -> Array:
        x, problem = as_point(x, "x"), self.problem
        goal, args, limits = Goal(_lower, "lower"), as_args(args), Limits(None, self.max_steps)
        start = problem.starts(x, self.y0, "x", "y0")[1].given(x, *args).clipped()
        lower = run_minimize(goal, start, (problem, x, args), LineSearchMethod(), limits)
        value, _ = call_objective(problem.upper, (x, lower.x, *args), "upper")
        return value * jnp.where(lower.converged, 1, jnp.nan).astype(value.dtype)


def _lower(y: PyTree, problem: Bilevel, x: PyTree, args: tuple[Any, ...]) -> Array:
    return problem.lower(x, y, *args)


def outer_objective(problem: Bilevel, y0: PyTree, *, max_steps: int = 1000) -> Any:
    """`F(x, *args) = upper(x, y*(x), *args)`, for `rbo.search` or for `rbo.slgh`.

    Homotopy on F can leave a stationary point where the bilevel solvers stay. Each call solves the
    lower problem by L-BFGS from y0. F is NaN where that fails, and it is differentiable.

    Args:
        problem: the two objectives. Give its `x_manifold` and `x_bounds` to the call on F.
        y0: where each lower solve starts.
        max_steps: the cap on the steps of each.
    """
    check_problem(problem)
    y0 = as_point(y0, "y0")
    problem.starts(None, y0, "x", "y0")[1].require()
    return _Reduced(problem, y0, as_count(max_steps, "max_steps", least=1))
