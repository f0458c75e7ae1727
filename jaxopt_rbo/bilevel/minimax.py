"""Min-max problems, with first derivatives only: at the inner maximum, y's response drops out."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.derivatives import with_implicit_derivatives
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.upper_verdict import upper_termination
from jaxopt_rbo.descent.autodiff import evaluate
from jaxopt_rbo.descent.implicit import run_frozen
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.descent.verdict import Unreviewed, Verdict
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Counts, Solution
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves

_LBFGS = LineSearchMethod()
_INNER_STEPS = 2000


class _Maximum(NamedTuple):
    """The inner solution. Its curvature changes little from one x to the next, so that is kept."""

    y: Leaves
    grad_norm: Array
    memory: PyTree
    model: Curvature | None
    status: Array
    checked: Array
    """Whether a solve from y0 has found nothing higher."""


class _MaxValue(Oracle):
    """The maximum over y, as a function of x.

    A warm start can stay on a plateau of y, and x then exploits the low value. So a run may only
    end where a solve from y0 agrees. The cache says that one has not, and all then start from y0.
    """

    is_exact = False

    def __init__(self, oracles: Oracles) -> None:
        self.oracles = oracles
        self.layout, self.dtype, self.precision = oracles.x_layout, oracles.dtype, oracles.precision

    def no_calls(self) -> Counts:
        return Counts.zero()

    def empty_cache(self) -> Array:
        return jnp.bool_(False)

    def blank(self, x: Chart) -> Evaluation:
        y, unknown = self.oracles.start[1], jnp.full((), jnp.nan, self.dtype)
        size, fine = sum(pack.size for pack in y), jnp.int32(Status.RUNNING)
        learned = _LBFGS.empty_memory(size, self.dtype), Curvature.identity([(size,)], self.dtype)
        inner = _Maximum(y, unknown, *learned, fine, jnp.bool_(True))
        return Evaluation(unknown, self.oracles.blank_aux(), jnp.zeros_like(x.extent()), inner)

    def evaluate(self, state: State, step: Array) -> tuple[Chart, Evaluation, State]:
        checks = state.task == Task.CERTIFY
        cold = state.cache | checks | (state.steps < 0)
        last = select(cold, self.blank(state.x).inner, state.here.inner)
        x, there, counts = self._maximise(state, step, last, Verdict())
        misled = checks & (there.value > state.value + self.precision.cancellation(state.value))
        there = select(checks & ~misled, state.here, there)
        there = there._replace(inner=there.inner._replace(checked=cold))
        counts = state.counts.plus(**counts._asdict())
        return x, there, state._replace(counts=counts, cache=state.cache | misled)

    def confirm(self, before: State, state: State) -> State:
        misled = state.cache & ~before.cache & (state.is_stuck | (state.obstacle == Status.RUNNING))
        unchecked = ~state.running & ~state.here.inner.checked & (before.task != Task.CERTIFY)
        return state.repeated(evaluate=misled, certify=unchecked)

    def sample(self, state: State, step: Array) -> tuple[Chart, Evaluation, Counts]:
        # These start from a reviewed maximum, and with its model.
        return self._maximise(state, step, state.here.inner, Unreviewed())

    def _maximise(
        self, state: State, step: Array, last: _Maximum, rule: Verdict
    ) -> tuple[Chart, Evaluation, Counts]:
        upper, lower = self.oracles.whole
        x = state.x.moved_to(state.x.move(step))
        negated = functools.partial(lower.finish, lower.data, lower.features(lower.data, x.point))
        inner = Smooth(negated, self.oracles.y_layout, self.dtype, self.precision)
        start = begin(_LBFGS, inner, last.y, rule, _INNER_STEPS, last.memory)
        end, _ = run(_LBFGS, inner, rule, start._replace(model=last.model))
        status = first_status(
            (
                (end.status == Status.CONVERGED) | (end.is_stuck & (not rule.reviews)),
                Status.RUNNING,
            ),
            (end.status == Status.NON_FINITE, end.status),
            otherwise=Status.LOWER_NOT_CONVERGED,
        )
        gradients, products = end.counts
        found = _Maximum(end.x.point, end.grad_norm, end.memory, end.model, status, last.checked)
        _, there = evaluate(
            lambda x: upper.finish(upper.data, upper.features(upper.data, x), found.y), x
        )
        return (
            x,
            there._replace(inner=found),
            Counts.zero().plus(
                upper_gradients=1, lower_gradients=gradients, hessian_products=products
            ),
        )


def minimax_program(
    statement: Statement, limits: Limits, has_aux: bool, history_steps: int | None
) -> Solution:
    (fn,) = statement.objectives

    def negated(x: PyTree, y: PyTree) -> tuple[Array, None]:
        return -fn(x, y)[0], None

    oracles = Oracles(dataclasses.replace(statement.interleaved(), objectives=(fn, negated)))
    oracles.require_gradient()

    def solve() -> Solution:
        (x, y), oracle, rule = oracles.start, _MaxValue(oracles), upper_termination(limits.tol)
        start = begin(_LBFGS, oracle, x, rule, limits.max_steps, valid=oracles.y_layout.contains(y))
        end, history = run(_LBFGS, oracle, rule, start, history_steps, limits.bar)
        solution = Solution.of(end.report, end.x.point, history)
        return solution.replace(y=end.here.inner.y, lower_grad_norm=end.here.inner.grad_norm)

    return with_implicit_derivatives(
        oracles, *run_frozen(solve, Together.NEVER), has_aux, lower_is_strict=False
    )
