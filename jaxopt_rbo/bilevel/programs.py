"""The compiled programs behind `rbo.solve` and `rbo.hypergradient`."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.derivatives import Resting, with_implicit_derivatives
from jaxopt_rbo.bilevel.hessian_solver import Preconditioner, Work
from jaxopt_rbo.bilevel.newton import CERTIFY, Accuracy, Estimate, Newton
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.descent.implicit import run_frozen, without_derivatives
from jaxopt_rbo.descent.solver import run, takes_any_order
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.batches import Sampled
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Counts, History, Solution
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.loop.status import Status, first_status, is_any

UNCLAIMED = (Status.MAX_STEPS, Status.SETTLED, Status.LOWER_LAGGING)
"""The ends of a run that has met no fault, and has not converged."""


def solve_program(
    statement: Statement,
    key: Array | None,
    fresh: Sampled | None,
    method: BilevelSolver,
    limits: Limits,
    has_aux: bool,
    history_steps: int | None,
) -> Solution:
    oracles = Oracles(statement.interleaved(takes_any_order(method)), key, fresh)
    oracles.require_gradient()

    def solve() -> tuple[Solution, Resting]:
        job = method.job(oracles, limits.tol)
        end, history = run(*job, job.begin(limits.max_steps), history_steps, limits.bar)
        at_kink = end.cache.bundle and end.cache.bundle.at_kink
        return solution_of(method, end, history), Resting(
            end.x.pressed, end.here.inner.y.pressed, at_kink
        )

    (solution, resting), sources = run_frozen(solve, method.together)
    return with_implicit_derivatives(oracles, solution, sources, has_aux, resting=resting)


def solution_of(method: BilevelSolver, end: State, history: History | None) -> Solution:
    estimate, spent = end.here.inner, is_any(end.status, *UNCLAIMED)
    checked = estimate.probed | (spent & jnp.isfinite(estimate.error))
    solution = Solution.of(end.report, end.x.point, history).replace(
        y=estimate.y.point,
        # The correction sharpens a checked value, but can ruin one whose inner solves failed.
        value=jnp.where(estimate.ok & checked, estimate.corrected, estimate.value),
        grad_norm=norm(estimate.gradient),
        lower_grad_norm=estimate.lower_norm,
        linear_residual=estimate.linear_norm,
        aux=estimate.aux,
        model_state=method.model_state(end),
    )
    if (bundle := end.cache.bundle) is None:
        return solution
    return solution.replace(grad_norm=jnp.where(bundle.at_kink, bundle.least, solution.grad_norm))


def hypergradient_program(statement: Statement, cap: Array) -> tuple[PyTree, Array]:
    """The gradient and a status, which is RUNNING if all went well."""
    oracles = Oracles(statement.interleaved())
    x, y = oracles.start

    def solve() -> tuple[PyTree, Array]:
        valid = oracles.x_layout.contains(x) & oracles.y_layout.contains(y)
        chart, v = (
            oracles.unbounded_chart(x),
            jnp.zeros(sum(leaf.size for leaf in y), oracles.dtype),
        )
        wanted = Accuracy(CERTIFY, relative=oracles.precision.eps**0.6, max_passes=cap)
        work = Work(Preconditioner.of(oracles), Counts.zero())
        newton = Newton(Slice(oracles, chart), wanted)
        estimate, _ = newton.run(Estimate.blank(oracles, x, y, v), work, valid)
        gradient = jnp.where(valid & estimate.ok, estimate.gradient, jnp.nan)
        status = first_status((valid, estimate.status), otherwise=Status.INVALID_START)
        return oracles.x_layout.tangent_tree(chart.tangent(gradient)), status

    return without_derivatives(
        solve,
        "rbo.hypergradient cannot be differentiated. For derivatives of F, write its lower level "
        "with rbo.minimize, whose solution has them to any order.",
        Together.NEVER,
    )
