"""A bilevel problem as a function of x alone."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.problem import Bilevel, check_problem
from jaxopt_rbo.descent.headings import QuasiNewton
from jaxopt_rbo.descent.minimize import run_method
from jaxopt_rbo.descent.searching import Searching
from jaxopt_rbo.descent.stopping import Precision
from jaxopt_rbo.linalg.dense import noise
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.inputs import as_count
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.loop.tracing import call_objective
from jaxopt_rbo.manifolds.layout import Layout, as_point, variables_of


class _Reduced(eqx.Module):
    problem: Bilevel
    y0: PyTree
    max_steps: Array

    def __call__(self, x: PyTree, *args: Any) -> Array:
        x, problem, method = as_point(x, "x"), self.problem, Searching(QuasiNewton(None))
        setting = problem.y_manifold, None, method, Limits(None, self.max_steps)
        lower = run_method(_lower, self.y0, (problem, x, args), *setting, False, None, None)
        value, _ = call_objective(problem.upper, (x, lower.x, *args), "upper")
        solved = lower.converged | (lower.status_code == Status.PRECISION_LIMIT)
        return value * jnp.where(solved, 1, jnp.nan).astype(value.dtype)


def _lower(y: PyTree, problem: Bilevel, x: PyTree, args: tuple[Any, ...]) -> Array:
    return problem.lower(x, y, *args)


def outer_objective(problem: Bilevel, y0: PyTree, *, max_steps: int = 1000) -> Any:
    """`F(x, *args) = upper(x, y*(x), *args)`, for `rbo.search` or for `rbo.slgh`.

    Homotopy on F can leave a stationary point where the bilevel solvers stay. Each call solves the
    lower problem by L-BFGS from near y0. F is NaN where that fails, and it is differentiable.

    Args:
        problem: the two objectives. Give its `x_manifold` to the call that minimises F.
        y0: where each lower solve starts.
        max_steps: the cap on the steps of each.
    """
    check_problem(problem)
    y0 = as_point(y0, "y0")
    layout = Layout.of(y0, problem.y_manifold, "y0")
    layout.require(y0)
    # A symmetric start can be a saddle for every x, and L-BFGS would stay there.
    chart = layout.chart(variables_of(y0))
    extent = chart.extent()
    units = jnp.where(jnp.any(extent != 0), Precision.of(chart.dtype).units(extent), 1)
    nudge = chart.project(0.01 * units * noise(units.size, chart.dtype))
    start = layout.rebuild(chart.move(nudge))
    return _Reduced(problem, start, as_count(max_steps, "max_steps", least=1))
