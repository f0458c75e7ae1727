"""The default stopping rule, which has no units.

Gradients alone cannot tell a minimum from a stiff valley, a plateau or a saddle. So a run that
seems done is reviewed with Hessian products, and what they cannot settle is tried. Every test
compares a value with a value, or a step with the point, in the Hessian's own equilibration.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.escape import Ray, find_lower
from jaxopt_rbo.descent.newton_model import NewtonModel, dense_model, diagonal_model
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision, relative_size
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.packing import Leaves

_STRIKES = 3
_TRIALS = 12
_LEAST_PRODUCTS = 50


class _Record(NamedTuple):
    start: Leaves
    start_magnitudes: Array
    due: Array
    """The count of evaluations at which to measure the curvature, done or not."""
    value: Array
    """That at the last review."""
    least_gain: Array
    strikes: Array
    """Reviews in a row between which neither the value nor the gain has fallen."""
    by_differences: Array


class Verdict(Termination):
    """The default: converged where the Newton step is short, and nothing is left to gain.

    A review that says "not yet" leaves its curvature in `state.model`, and takes the run off a
    saddle or a plateau.
    """

    reviews = True

    def begin(self, oracle: Oracle, state: State) -> State:
        size, unknown = state.gradient.size, jnp.full((), jnp.inf, oracle.dtype)
        model = Curvature.identity(size, oracle.dtype)
        due = 2 * _model_cost(size) if model.is_dense else 2 * _LEAST_PRODUCTS
        start = state.x.point, state.x.magnitudes()
        # Differences of inexact gradients mean little until the gradient itself is small.
        due = jnp.int32(due if oracle.is_exact else 2**30)
        record = _Record(*start, due, unknown, unknown, jnp.int32(0), jnp.bool_(False))
        return state._replace(record=jax.lax.stop_gradient(record), model=model)

    def check(self, oracle: Oracle, state: State) -> State:
        progress = state.progress
        first = oracle.precision.gradient * progress.first_norm
        target = jnp.where(progress.evaluations == 1, first, progress.target)
        return super().check(oracle, state._replace(progress=progress._replace(target=target)))

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, _Record]:
        record, precision = state.record, oracle.precision
        due = (state.progress.evaluations >= record.due) & (state.steps < state.max_steps)
        return _seems_done(state, precision) | due | _underflows(state, precision), record

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        wanted = (state.status == Status.CONVERGED) | (
            state.is_stuck & (state.status == state.obstacle)
        )
        return when(wanted, lambda state: _review(solver, oracle, state, wanted), state)


class Unreviewed(Verdict):
    """Stops where the verdict would first look."""

    reviews = False

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, _Record]:
        return _seems_done(state, oracle.precision), state.record


def termination_for(tol: Array | None) -> Termination:
    return Verdict() if tol is None else GradientNorm(tol)


def _model_cost(size: int) -> int:
    """The gradients that take about as long as a dense model, whose products run in batches."""
    return max(8, size // 4)


def _seems_done(state: State, precision: Precision) -> Array:
    """A cheap guess, from the solver's own next step. It only decides when to review."""
    forecast, value = jnp.abs(dot(state.gradient, state.direction)), jnp.abs(state.value)
    relative = relative_size(state.direction, state.x.magnitudes(), state.gradient)
    fallen = state.grad_norm < state.progress.target
    settled = (relative <= precision.gradient) & (forecast <= precision.eps**0.75 * value / 10)
    settled |= forecast <= precision.eps * value / 100
    still = (relative <= precision.eps) & (fallen | (state.record.value == jnp.inf))
    return (fallen & settled) | still


def _underflows(state: State, precision: Precision) -> Array:
    """Whether the value is about to round to zero, which would pass for a minimum."""
    least = float(jnp.finfo(jnp.float64 if precision.eps < 1e-10 else jnp.float32).tiny)
    # In float64, `norm` squares the entries of the gradient.
    least = (least**0.5 if precision.eps < 1e-10 else least) / precision.eps
    faded = jnp.minimum(least, precision.eps**2 * jnp.abs(state.progress.first_value))
    return (state.value > 0) & (state.value < faded)


def _review(solver: Solver, oracle: Oracle, state: State, enabled: Array) -> State:
    record, precision, progress = state.record, oracle.precision, state.progress
    eps, value, gradient = precision.eps, jnp.abs(state.value), state.gradient
    stuck, magnitudes = state.is_stuck, state.x.magnitudes()
    ready = enabled & (stuck | _seems_done(state, precision) | (not solver.uses_model))
    model = _measure(oracle, state, magnitudes + record.start_magnitudes, ready)
    counts = jax.tree.map(jnp.add, state.counts, model.calls)
    measured = jnp.isfinite(model.gain) & (ready | model.inverse.is_dense)

    # A minimum at zero has no size of its own, so the start lends it a little.
    size = norm((magnitudes + eps * record.start_magnitudes) / model.units)
    wider = size + precision.step * norm(record.start_magnitudes / model.units)
    short = norm(model.step / model.units) <= precision.step * wider
    negligible, slight = eps**0.75 * value, eps**0.55 * value
    little = model.gain <= negligible
    progressed = (state.value < record.value - 8 * eps * value) | (
        model.gain < record.least_gain / 2
    )
    strikes = jnp.where(progressed, 0, record.strikes + 1)
    # Where the minimum is infinitely far, steps stay long while their gain dies away.
    fading = (record.least_gain <= negligible) & (model.gain < record.least_gain / 2)
    clear = little & (short | fading)
    # A run that can get no further is right if what it leaves is slight, or is the rounding of x.
    rounding = (model.firm_gain <= (eps**0.8 * size) ** 2) & jnp.all(model.downhill == 0)
    halted = stuck | (strikes > 0) | (norm(model.step / model.units) <= 4 * eps * size)
    kinked = (record.by_differences | (not oracle.is_exact)) & (state.obstacle == Status.STALLED)
    plausible = measured & (clear | (halted & ~kinked & ((model.firm_gain <= slight) | rounding)))

    margin = slight / 4 + 4 * eps * dot(jnp.abs(gradient), magnitudes)
    rays = _rays(state, model, jnp.maximum(size, jnp.sqrt(value)), precision, clear)
    rays = [
        ray._replace(trials=jnp.where(enabled & (plausible | halted), ray.trials, 0))
        for ray in rays
    ]
    lower, jump, calls = find_lower(oracle, state, rays, margin, model.firm_inverse)
    counts = jax.tree.map(jnp.add, counts, calls)

    # Other solvers keep to their own steps, unless those have led to a stationary point.
    jumps = lower & (plausible | solver.uses_model | jnp.any(model.downhill != 0))
    retries = ~jnp.isfinite(model.gain) & ~record.by_differences & oracle.is_exact
    goes_on = jumps | retries | (solver.uses_model & (strikes < _STRIKES))
    obstacle = first_status(
        (_underflows(state, precision) & ~jumps, Status.DIVERGED),
        (goes_on, Status.RUNNING),
        (solver.uses_model & ~stuck, state.stall(precision)),
        otherwise=state.obstacle,
    )

    evaluations = progress.evaluations
    interval = (
        _model_cost(gradient.size) if solver.uses_model and model.inverse.is_dense else evaluations
    )
    record = record._replace(
        due=jnp.where(retries, 0, evaluations + interval) if oracle.is_exact else record.due,
        value=state.value,
        least_gain=jnp.where(
            jumps, jnp.inf, jnp.fmin(record.least_gain, jnp.where(measured, model.gain, jnp.inf))
        ),
        strikes=jnp.where(jumps | ~(ready | model.inverse.is_dense), 0, strikes),
        by_differences=record.by_differences | retries,
    )
    target = jnp.where(jumps, jnp.inf, jnp.minimum(progress.target, state.grad_norm / 3))
    progress = select(goes_on, progress.forget_records(), progress)._replace(target=target)
    finite = jnp.all(jnp.isfinite(model.inverse.factor))
    state = state._replace(
        counts=counts,
        obstacle=obstacle,
        record=record,
        progress=progress,
        model=select(finite, model.inverse, state.model),
        task=jnp.where(jumps, Task.JUMP, state.task).astype(jnp.int32),
    )
    direction = state.direction
    if solver.uses_model:
        direction = jnp.where(measured, state.x.project(model.step), direction)
    state = solver.resume(state._replace(direction=jnp.where(jumps, jump, direction)))
    converged = plausible & ~lower
    return state._replace(status=first_status((converged, Status.CONVERGED), otherwise=state.limit))


def _measure(oracle: Oracle, state: State, magnitudes: Array, ready: Array) -> NewtonModel:
    """The model at the state's point. A large one is only equilibrated, unless the run is `ready`."""
    magnitudes = jnp.where(magnitudes > 0, magnitudes, 1)
    hessian = oracle.hessian(state, magnitudes, state.record.by_differences)
    # With no curvature, the unit of an unknown is such that a step changes it by its own size.
    change = jnp.where(
        state.gradient != 0, jnp.abs(state.gradient) * magnitudes, jnp.abs(state.value)
    )
    fallback = magnitudes * jax.lax.rsqrt(jnp.where(change > 0, change, 1))
    assert state.model is not None
    if state.model.is_dense:
        return dense_model(hessian, state.gradient, fallback)
    spent = state.progress.evaluations // (2 if oracle.is_exact else 8)
    budget = jnp.where(
        ready, jnp.maximum(spent, _LEAST_PRODUCTS // (1 if oracle.is_exact else 4)), 0
    )
    return diagonal_model(hessian, state.gradient, fallback, state.model.factor, budget)


def _rays(
    state: State, model: NewtonModel, reach: Array, precision: Precision, clear: Array
) -> list[Ray]:
    """Where to look before believing the model. `reach` is a long step, in the model's units."""

    def far(direction: Array) -> Array:
        length = norm(direction / model.units)
        return divide(direction, jnp.where(reach > 0, length / reach, norm(direction)))

    x, near = state.x, precision.eps**0.25
    random = x.project(model.units * noise(model.step.size, model.step.dtype))
    way_back = x.coordinates(jax.tree.map(jnp.subtract, state.record.start, x.point))
    downhill, level = far(x.project(model.downhill)), far(x.project(model.level))
    longest = divide(reach, norm(model.step / model.units))
    return [
        Ray(model.step, jnp.where(clear, 0, _TRIALS), jnp.maximum(longest, 1)),
        Ray(downhill, _TRIALS),
        Ray(-downhill, _TRIALS),
        Ray(level, _TRIALS),
        Ray(-level, _TRIALS),
        # Unknowns that no longer matter may have overshot on to a plateau.
        Ray(jnp.where(model.flat, way_back, 0), _TRIALS),
        # No derivative shows a ridge, as on the cut locus; nor an inflection just ahead.
        Ray(near * far(random), 1),
        Ray(near * far(model.step), 1),
    ]
