"""The calls that run a whole job."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.hessian_solver import Work
from jaxopt_rbo.bilevel.newton import CERTIFY, MAX_PASSES, Demand, Estimate, Newton
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.presets import implicit_lbfgs
from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.bilevel.solver import BilevelSolver, Limits
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.linalg.preconditioner import Preconditioner
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.inputs import as_args, as_count, as_setting
from jaxopt_rbo.loop.solution import Counts, Solution
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.layout import Layout, as_point, variables_of


def solve(
    problem: Bilevel,
    x0: PyTree,
    y0: PyTree,
    args: PyTree = (),
    *,
    solver: optax.GradientTransformationExtraArgs | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    has_aux: bool = False,
    history: bool = False,
) -> Solution:
    """Solve a bilevel problem.

    A run that fails returns its last good point, with `converged=False` and a status that says why.
    It works under `jit` and `vmap`.

    Args:
        problem: the two objectives and their manifolds.
        x0: the upper start, any pytree.
        y0: the lower start. It need not solve the lower problem.
        args: passed on to both objectives. Data belongs here, so that new data needs no compiling.
        solver: `rbo.adarhd(...)`, `rbo.rhgd(...)`, or by default `rbo.implicit_lbfgs()`.
        tol: the bound on the hypergradient's norm, not its square. The default suits the dtype and
            does not depend on the scale of either objective.
        max_steps: the cap on outer steps: 2,000 for the default solver, 10,000 for the others.
        key: for solvers that draw random numbers; these three draw none.
        has_aux: whether `upper` returns a pair `(value, aux)`.
        history: whether to record every step in `sol.history`.

    Raises:
        ValueError: if a concrete start is not on its manifold. Under `jit` that is a status.
    """
    _check_problem(problem)
    method = _method_of(implicit_lbfgs() if solver is None else solver)
    x0, y0 = as_point(x0, "x0"), as_point(y0, "y0")
    max_steps = method.default_max_steps if max_steps is None else max_steps
    limits = Limits(
        None if tol is None else as_setting(tol, "tol", zero_allowed=True),
        as_count(max_steps, "max_steps"),
    )
    if history and isinstance(max_steps, jax.core.Tracer):
        raise TypeError("With history=True, max_steps sets a shape, so it cannot be traced.")
    rows = int(max_steps) if history else None
    solution = _solve(problem, x0, y0, as_args(args), method, limits, has_aux, rows)
    _raise_if_invalid(solution.status_code, problem, x0, y0, "x0")
    return solution


def hypergradient(
    problem: Bilevel,
    x: PyTree,
    y0: PyTree,
    args: PyTree = (),
    *,
    max_steps: int | None = None,
    has_aux: bool = False,
) -> PyTree:
    """The Riemannian gradient at x of `F(x) = upper(x, y*(x))`, as exact as the dtype allows.

    It is a tangent vector in the structure of x, not a Euclidean gradient.

    Args:
        problem: the two objectives and their manifolds.
        x: where to take the gradient.
        y0: where the lower solve starts.
        args: passed on to both objectives.
        max_steps: the cap on the lower solve's Newton steps; by default 300.
        has_aux: whether `upper` returns a pair `(value, aux)`. The aux is dropped.

    Raises:
        RuntimeError: if the lower solve does not converge, or its Hessian is singular or
            indefinite. Under `jit` or `vmap` the result is NaN instead.
        ValueError: if a concrete point is not on its manifold.
    """
    _check_problem(problem)
    x, y0 = as_point(x, "x"), as_point(y0, "y0")
    cap = as_count(MAX_PASSES if max_steps is None else max_steps, "max_steps", least=1)
    gradient, status = _hypergradient(problem, x, y0, as_args(args), cap, has_aux)
    _raise_if_invalid(status, problem, x, y0, "x")
    if not isinstance(status, jax.core.Tracer) and (fault := Status(int(status))) != Status.RUNNING:
        raise RuntimeError(f"There is no hypergradient to trust ({fault}). {fault.message}")
    return gradient


@eqx.filter_jit
def _solve(
    problem: Bilevel,
    x0: PyTree,
    y0: PyTree,
    args: tuple[Any, ...],
    method: BilevelSolver,
    limits: Limits,
    has_aux: bool,
    history_steps: int | None,
) -> Solution:
    oracles = Oracles(problem, x0, y0, args, has_aux)
    if limits.tol is not None:
        limits = limits._replace(tol=limits.tol.astype(oracles.dtype))
    run = method.begin(oracles, variables_of(x0), variables_of(y0), method.init((x0, y0)).memory)
    run, history = driver.run(functools.partial(method.tick, oracles, limits), run, history_steps)
    end = run.estimate
    # The correction sharpens a checked value, but can ruin one whose inner solves failed.
    value = jnp.where(end.ok & end.probed, end.corrected, end.value)
    return Solution(
        x=oracles.x_layout.rebuild(run.x.point),
        y=oracles.y_layout.rebuild(end.y.point),
        value=value,
        grad_norm=norm(end.gradient),
        lower_grad_norm=end.lower_norm,
        linear_residual=end.linear_norm,
        steps=jnp.maximum(run.report.steps, 0),
        status_code=run.report.status,
        counts=run.report.counts,
        aux=end.aux,
        history=history,
    )


@eqx.filter_jit
def _hypergradient(
    problem: Bilevel, x: PyTree, y0: PyTree, args: tuple[Any, ...], cap: Array, has_aux: bool
) -> tuple[PyTree, Array]:
    oracles = Oracles(problem, x, y0, args, has_aux)
    x, y = variables_of(x), variables_of(y0)
    valid = oracles.x_layout.contains(x) & oracles.y_layout.contains(y)
    chart, v = oracles.x_chart(x), jnp.zeros(sum(leaf.size for leaf in y), oracles.dtype)
    demand = Demand(CERTIFY, relative=oracles.precision.eps**0.6, max_passes=cap)
    work = Work(Preconditioner.identity(v.size, v.dtype), Counts.zero())
    newton = Newton(Slice(oracles, chart), demand)
    estimate, _ = newton.run(Estimate.blank(oracles, x, y, v), work, valid)
    gradient = jnp.where(valid & estimate.ok, estimate.gradient, jnp.nan)
    status = first_status((valid, estimate.status), otherwise=Status.INVALID_START)
    return oracles.x_layout.tangent_tree(chart.tangent(gradient)), status


def _check_problem(problem: Any) -> None:
    if not isinstance(problem, Bilevel):
        raise TypeError(f"problem must be an rbo.Bilevel(upper, lower), got {problem!r}.")


def _method_of(solver: Any) -> BilevelSolver:
    method = getattr(getattr(solver, "update", None), "__self__", None)
    if not isinstance(method, BilevelSolver):
        raise TypeError(
            "solver must be the result of calling a bilevel solver, such as rbo.adarhd(). "
            "To run an optax chain, call its update in a loop of your own."
        )
    return method


def _raise_if_invalid(status: Array, problem: Bilevel, x: PyTree, y: PyTree, x_name: str) -> None:
    """The compiled program does the check, so a valid start costs no eager operations."""
    if not isinstance(status, jax.core.Tracer) and int(status) == Status.INVALID_START:
        Layout.of(x, problem.x_manifold, x_name).require(variables_of(x))
        Layout.of(y, problem.y_manifold, "y0").require(variables_of(y))
