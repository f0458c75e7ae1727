"""Finding which entries of y rest on kinks, before Newton's method works on the others.

Far from the solution too many are free, and the Hessian on them is often singular, as that of a
lasso with more columns than rows is. L-BFGS does not mind that.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.columns import on_free_columns
from jaxopt_rbo.bilevel.hessian_solver import Work
from jaxopt_rbo.bilevel.oracles import Lower, Slice
from jaxopt_rbo.descent.autodiff import second_order
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import cond, greatest_of_lanes
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_STEADY_STEPS, _MAX_STEPS = 5, 500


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


def find_face(
    problem: Slice, y: Chart, work: Work, was_cut: Array, enabled: Array
) -> tuple[Chart, Work]:
    """A lower point whose free entries are likely to be those of the solution."""
    oracles, shift = problem.oracles, work.preconditioner.shift
    assert shift is not None
    layout = dataclasses.replace(oracles.y_layout, kinks=problem.kinks)
    objective = Smooth(problem.function(1), layout, oracles.dtype, oracles.precision)
    method, rule = LineSearchMethod(), _SteadyFace(was_cut)
    start = begin(method, objective, y.point, rule, _MAX_STEPS, valid=enabled)
    model = Curvature(shift.units, work.preconditioner.model.built)
    end, _ = run(method, objective, rule, start._replace(model=model))
    return end.x, work.plus(lower_gradients=end.counts.gradients)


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
