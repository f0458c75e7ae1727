"""The Levenberg-Marquardt method, with Nielsen's rule for its damping (1999)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent import steering
from jaxopt_rbo.descent.active_set import step_among_kinks
from jaxopt_rbo.descent.gauss_newton import Jacobian, Residuals
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.trials import compare, give_up, take
from jaxopt_rbo.descent.verdict import Verdict
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.costs import FREE
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_FIRST_DAMPING, _PATIENCE = 1e-3, 20
_FALL, _STRAIGHT_FALL = 3, 10
"""The most that one step divides the damping by; and the same where the residuals hardly bend."""
_NEGLIGIBLE_BENDING = 0.1
"""Beside the expected gain."""


class _Memory(NamedTuple):
    scales: Array
    """See `Jacobian`."""
    damping: Array
    """Beside a `J^T J` with a unit diagonal."""
    growth: Array
    """The factor of the damping if the next step is rejected; 0 if a review planned that."""
    expected: Array
    """The change of value that the model expects of it."""
    fall: Array
    """The most that it may divide the damping by."""


class LevenbergMarquardt(Solver[Residuals]):
    """The default of `rbo.least_squares`.

    Gauss-Newton steps converge slowly where residuals stay large. The Newton steps of the verdict's
    reviews make up for that.
    """

    together = Together.IN_GROUPS

    @property
    def any_order(self) -> bool:
        return True

    @property
    def uses_model(self) -> bool:
        return True

    @property
    def is_preconditioned(self) -> bool:
        return False

    def init(self, oracle: Residuals, x: Chart) -> _Memory:
        scalars = (jnp.asarray(a, x.dtype) for a in (_FIRST_DAMPING, 2, 0, _FALL))
        return _Memory(jnp.zeros_like(x.extent()), *scalars)

    def step(self, oracle: Residuals, before: State) -> State:
        precision, (scales, damping, growth, expected, fall) = oracle.precision, before.memory
        step = before.x.rounded(jnp.where(before.task <= Task.JUMP, before.direction, 0))
        x, there, state = oracle.evaluate(before, step)
        trial = compare(state, step, x, there, precision)
        is_own = (before.task == Task.TRY) & (growth > 0)
        agreement = trial.rise / jnp.where(is_own, expected, trial.start_slope / 2)
        state, taken = take(state, x, there, (trial.rise < 0) & (agreement > 1e-4), precision)

        factor = jnp.maximum(1 - (2 * agreement - 1) ** 3, 1 / fall)
        damping *= jnp.where(is_own, jnp.where(taken, factor, growth), 1)
        damping = jnp.clip(damping, precision.eps**2, precision.eps**-2)
        growth = jnp.where(is_own & ~taken, 2 * growth, 2)

        def plan(state: State) -> State:
            jacobian = oracle.linearized(state, scales, damping)
            direction, expected, bends = _planned(jacobian, state, damping)
            fall = jnp.where(bends, _FALL, _STRAIGHT_FALL).astype(damping.dtype)
            # A review may take more products, the more that the run has needed.
            spent = 0 if jacobian.is_dense else jacobian.products
            return state._replace(
                counts=state.counts.plus(hessian_products=jacobian.products),
                progress=state.progress._replace(evaluations=state.progress.evaluations + spent),
                direction=direction,
                memory=_Memory(jacobian.scales, damping, growth, expected, fall),
            )

        state = when(state.goes_on, plan, state._replace(direction=0 * step))
        vanished = ~(dot(before.gradient, Chart.rounded(before.x, before.direction)) < 0)
        cornered = is_own & ~taken & (vanished | (damping >= precision.eps**-2))
        return give_up(state, cornered, _PATIENCE, there.fault, precision)

    def resume(self, state: State) -> State:
        memory = state.memory
        damping = jnp.minimum(memory.damping, 1)
        return state._replace(memory=memory._replace(damping=damping, growth=0 * memory.growth))


class LateVerdict(Verdict):
    """For steps that each take a Jacobian, and so are few and dear beside a gradient."""

    def first_due(self, model: Curvature, oracle: Oracle) -> int:
        return steering.first_due(model, FREE if model.is_dense else oracle.cost)

    def interval(self, model: Curvature, oracle: Oracle, evaluations: Array) -> Array | int:
        return steering.interval(model, FREE, evaluations)


def _planned(jacobian: Jacobian, state: State, damping: Array) -> tuple[Array, Array, Array]:
    """The next step, the change of value that linear residuals expect, and whether they bend.

    A second solve takes back what the residuals' bending adds over the step, so that it can follow
    a curved valley. That is the geodesic acceleration of Transtrum and Sethna (2012).
    """
    x, gradient, units = state.x, state.gradient, jacobian.units
    if isinstance(x, Face):
        rates = units**2 / (1 + damping)
        step = step_among_kinks(x, gradient, jacobian.newton, rates, jacobian.is_dense)
    else:
        step = jacobian.newton(gradient)
    step = x.shortened(x.admitted(step))
    landed = x.rounded(step)
    linear = jacobian.times(landed)
    expected = dot(gradient, landed) + dot(linear, linear) / 2

    bending = jacobian.residuals_at(x.move(landed)) - jacobian.residuals - linear
    bends = ~(dot(bending, bending) <= _NEGLIGIBLE_BENDING * jnp.abs(expected))
    correction = x.project(jacobian.newton(x.project(jacobian.transposed(bending)), bends))
    if isinstance(x, Face):
        correction = jnp.where(x.landing(step)[1], 0, correction)
    # A long correction shows that the step has gone beyond any quadratic.
    helps = bends & (norm(correction / units) < norm(step / units) / 2)
    helps &= dot(gradient, step + correction) < 0
    return jnp.where(helps, step + correction, step), expected, bends
