"""Finding which entries of y rest on kinks, before Newton's method works on the others.

Far from the solution too many are free, and the Hessian on them is often singular, as that of a
lasso with more columns than rows is. L-BFGS does not mind that.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.columns import on_free_columns
from jaxopt_rbo.bilevel.hessian_solver import Work
from jaxopt_rbo.bilevel.oracles import Lower, Slice
from jaxopt_rbo.descent.autodiff import second_order
from jaxopt_rbo.descent.directions import LBFGS
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import cond, greatest_of_lanes
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_STEADY_STEPS, _STEPS_TO_ESCALATE, _MAX_STEPS, _PASSES = 5, 200, 500, 10
_FOLLOWED = 256
"""The most unknowns for which a dense model repays, since each kink costs a product with it."""


class _SteadyFace(Termination):
    """Stops once the last quarter of the steps have neither met a kink nor left one."""

    was_cut: Array

    def init(self, state: State) -> tuple[Array | None, Array]:
        return state.x.contact, jnp.int32(0)

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, tuple[Array, Array]]:
        x, (contact, since) = state.x, state.record
        assert isinstance(x, Face)
        since = jnp.where(jnp.any(x.contact != contact), state.steps, since)
        done = state.steps - since >= jnp.maximum(_STEADY_STEPS, state.steps // 4)
        done |= (state.steps == 0) & ~self.was_cut & ~x.is_leaving
        gain = jnp.abs(dot(state.gradient, state.direction))
        return done | (gain <= oracle.precision.eps * jnp.abs(state.value)), (x.contact, since)


class _Escalating(LBFGS):
    """The dense model makes each step dear, so it serves only once a diagonal has failed."""

    dense: Curvature = eqx.field(kw_only=True)
    is_needed: Array = eqx.field(kw_only=True)

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        def under(model: Curvature | None) -> Callable[[], Array]:
            return lambda: LBFGS.direction(self, state._replace(model=model), pairs, length)

        return cond(self.is_needed & self.dense.built, under(self.dense), under(state.model))


def find_face(
    problem: Slice, y: Chart, work: Work, was_cut: Array, enabled: Array
) -> tuple[Chart, Work, Array]:
    """A lower point whose free entries are likely to be those of the solution.

    The last result is how many of Newton's passes it counts as: some, if its steps ran out.
    """
    oracles, kept = problem.oracles, work.preconditioner
    assert kept.shift is not None
    assert kept.is_needed is not None
    layout = dataclasses.replace(oracles.y_layout, kinks=problem.kinks)
    objective = Smooth(problem.function(1), layout, oracles.dtype, oracles.precision)
    size, direction, model = len(kept.model.factor), LBFGS(), kept.model
    escalates = size <= _FOLLOWED
    if size > DENSE_LIMIT:
        direction = _Escalating(dense=model, is_needed=kept.is_needed) if escalates else direction
        model = Curvature(kept.shift.units, model.built)
    method, rule = LineSearchMethod(direction), _SteadyFace(was_cut)
    most = _STEPS_TO_ESCALATE if escalates else _MAX_STEPS
    start = begin(method, objective, problem.admitted(y).point, rule, most, valid=enabled)
    end, _ = run(method, objective, rule, start._replace(model=model))
    is_spent = escalates & (end.steps >= most)
    due = None if kept.due is None else kept.due | is_spent
    work = Work(kept._replace(due=due, is_needed=kept.is_needed | is_spent), work.counts)
    passes = jnp.where(is_spent, _PASSES, 0).astype(jnp.int32)
    return end.x, work.plus(lower_gradients=end.counts.gradients), passes


def on_face(lower: Lower) -> Operator:
    """The lower Hessian, as far as the free entries go."""
    y = lower.y
    if not isinstance(y, Face):
        return lower.hessian
    free = y.packing.from_vector(y.free)
    narrow = on_free_columns(lambda point: lower.function(point)[0], y.point, free)
    quick = narrow and second_order(lambda point: (narrow[0](point), None), y, faced=True)
    if narrow is None or quick is None:
        return lower.hessian
    fits = ~greatest_of_lanes(~narrow[1])
    return lambda m: cond(fits, quick[2], lower.hessian, m)
