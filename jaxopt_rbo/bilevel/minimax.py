"""Min-max problems, with first derivatives only: at the inner maximum, y's response drops out."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.derivatives import with_implicit_derivatives
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.descent.headings import QuasiNewton
from jaxopt_rbo.descent.implicit import run_frozen
from jaxopt_rbo.descent.method import Run
from jaxopt_rbo.descent.objective import Traced
from jaxopt_rbo.descent.searching import Searching
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.dense import noise
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Counts, Report, Solution
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.loop.tracing import call_objective, check_signature
from jaxopt_rbo.manifolds.packing import Leaves

_METHOD = Searching(QuasiNewton(None))
_INNER_STEPS = 2000


class _Nested(NamedTuple):
    report: Report
    outer: Run
    y: Leaves
    lower_norm: Array
    memory: PyTree
    """The inner search's. The curvature in y changes little from one x to the next."""


@eqx.filter_jit
def run_minimax(
    fn: Callable[..., Any],
    x0: PyTree,
    y0: PyTree,
    args: tuple[Any, ...],
    manifolds: tuple[PyTree, PyTree],
    limits: Limits,
    has_aux: bool,
    history_steps: int | None,
) -> Solution:
    check_signature(fn, "fn", ("x", "y"), len(args))

    def negated(*inputs: Any) -> Array:
        return -call_objective(fn, inputs, "fn", has_aux)[0]

    oracles = Oracles(Bilevel(fn, negated, *manifolds), x0, y0, args, has_aux, upper_name="fn")
    oracles.require_gradient()

    def run() -> Solution:
        x, y = oracles.start
        outer = _METHOD.begin(_outer_objective(oracles, y, jnp.bool_(True)), x)
        status = jnp.where(oracles.y_layout.contains(y), outer.report.status, Status.INVALID_START)
        report = outer.report._replace(status=status.astype(jnp.int32), counts=Counts.zero())
        tick = functools.partial(_tick, oracles, limits.as_type(oracles.dtype))
        memory = _METHOD.empty_memory(sum(pack.size for pack in y), oracles.dtype)
        start = _Nested(report, outer, y, report.value, memory)
        end, history = driver.run(tick, start, history_steps, limits.bar)
        solution = Solution.of(end.report, end.outer.x.point, history)
        return solution.replace(y=end.y, lower_grad_norm=end.lower_norm)

    return with_implicit_derivatives(
        oracles, *run_frozen(run, Together.NEVER), has_aux, lower_is_strict=False
    )


def _outer_objective(oracles: Oracles, y: Leaves, solved: Array) -> Traced:
    upper = oracles.whole[0]

    def function(x: Leaves) -> tuple[Array, PyTree]:
        value, aux = upper.finish(upper.data, upper.features(upper.data, x), y)
        return jnp.where(solved, value, jnp.nan), aux

    return Traced(function, oracles.x_layout, oracles.dtype, oracles.precision, upper.zeros()[1])


def _tick(oracles: Oracles, limits: Limits, run: _Nested) -> _Nested:
    """Maximise over y at the search's next trial, and let the search judge that trial."""
    lower = oracles.whole[1]
    features = lower.features(lower.data, _METHOD.trial(run.outer).point)
    function = functools.partial(lower.finish, lower.data, features)
    objective = Traced(function, oracles.y_layout, oracles.dtype, oracles.precision)
    cap = jnp.where(run.report.running, _INNER_STEPS, 0)
    tick = functools.partial(_METHOD.tick, objective, Limits(None, cap))
    # A nudge, so that y does not rest on a minimum or a saddle, where the gradient vanishes too.
    last = objective.chart(run.y)
    units = oracles.precision.units(last.extent())
    start = last.move(last.project(1e-3 * units * noise(units.size, units.dtype)))
    inner, _ = driver.run(tick, _METHOD.begin(objective, start, run.memory))
    fault = inner.report.status
    solved = (fault == Status.CONVERGED) | (fault == Status.PRECISION_LIMIT)

    outer = _METHOD.tick(_outer_objective(oracles, inner.x.point, solved), limits, run.outer)
    blamed = ~solved & ~outer.report.running & (fault != Status.NON_FINITE)
    status = first_status((blamed, Status.LOWER_NOT_CONVERGED), otherwise=outer.report.status)
    counts = run.report.counts.plus(
        upper_gradients=1, lower_gradients=inner.report.counts.gradients
    )
    taken = solved & (outer.report.steps > run.report.steps)
    new, old = (
        (inner.x.point, inner.report.grad_norm, inner.memory),
        (run.y, run.lower_norm, run.memory),
    )
    found = select(taken, new, old)
    return _Nested(outer.report._replace(status=status, counts=counts), outer, *found)
