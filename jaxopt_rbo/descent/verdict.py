"""The default stopping rule, which has no units.

Gradients alone cannot tell a minimum from a stiff valley, a plateau or a saddle. So a run that
seems done is reviewed with Hessian products, and what they cannot settle is tried.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.assessment import assess, doubtful_rays, restrained, slight_gain, underflows
from jaxopt_rbo.descent.escape import find_lower
from jaxopt_rbo.descent.newton_model import NewtonModel, dense_model, diagonal_model
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision, relative_size
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.loop.inputs import MAX_COUNT
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.packing import Leaves

_STRIKES = 3


class _Effort(NamedTuple):
    """What a review may spend."""

    dense_limit: int
    rounds: int
    """Of equilibration, beyond the dense limit."""
    least_products: int
    evaluations_per_product: int
    """CG may take one product for so many of the run's evaluations, and `least_products` anyway."""
    trials: int
    """Along each ray."""

    @classmethod
    def of(cls, oracle: Oracle) -> "_Effort":
        # Each product of an inexact oracle takes whole inner solves.
        return cls(DENSE_LIMIT, 12, 50, 2, 24) if oracle.is_exact else cls(32, 3, 8, 8, 6)


class _Record(NamedTuple):
    start: Leaves
    start_magnitudes: Array
    steps: Array
    """The moves made up to the last evaluation."""
    jumped_at: Array
    """The same at the last review that found a lower point."""
    due: Array
    """The count of evaluations at which to measure the curvature, done or not."""
    value: Array
    """That at the last review."""
    least_gain: Array
    strikes: Array
    """Reviews in a row between which neither the value nor the gain has fallen."""
    by_differences: Array
    """Whether automatic Hessian products have turned out not to be finite."""


class Verdict(Termination):
    """The default: converged where the Newton step is short, and nothing is left to gain.

    A review that says "not yet" leaves its curvature in `state.model`, and takes the run off a
    saddle or a plateau.
    """

    reviews = True

    def begin(self, oracle: Oracle, state: State) -> State:
        size, unknown = state.gradient.size, jnp.full((), jnp.inf, oracle.dtype)
        effort = _Effort.of(oracle)
        model = Curvature.identity(size, oracle.dtype, effort.dense_limit)
        due = 2 * _model_cost(size) if model.is_dense else 2 * effort.least_products
        record = _Record(
            start=state.x.point,
            start_magnitudes=state.x.magnitudes(),
            steps=state.steps,
            jumped_at=state.steps,
            # Differences of inexact gradients mean little until the gradient itself is small.
            due=jnp.int32(due if oracle.is_exact else MAX_COUNT),
            value=unknown,
            least_gain=unknown,
            strikes=jnp.int32(0),
            by_differences=jnp.bool_(False),
        )
        return state._replace(record=jax.lax.stop_gradient(record), model=model)

    def check(self, oracle: Oracle, state: State) -> State:
        progress = state.progress
        first = oracle.precision.gradient * progress.first_norm
        target = jnp.where(progress.evaluations == 1, first, progress.target)
        return super().check(oracle, state._replace(progress=progress._replace(target=target)))

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, _Record]:
        record, precision = state.record, oracle.precision
        # A review that is merely due waits for a move, so that it never cuts a line search short.
        moved = (state.steps > record.steps) & (state.steps < state.max_steps)
        due = moved & (state.progress.evaluations >= record.due)
        done = _seems_done(state, precision) | due | underflows(state, precision)
        return done, record._replace(steps=state.steps)

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        stuck = state.is_stuck & (state.status == state.obstacle)
        wanted = (state.status == Status.CONVERGED) | stuck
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
    still = (relative <= precision.eps**0.85) & (fallen | (state.record.value == jnp.inf))
    return (fallen & settled) | still


def _review(solver: Solver, oracle: Oracle, state: State, enabled: Array) -> State:
    """Measure the curvature, try what it leaves in doubt, and end the run or send it on."""
    record, precision = state.record, oracle.precision
    ready = enabled & (state.is_stuck | _seems_done(state, precision) | (not solver.uses_model))
    model, preparation = _measure(oracle, state, ready)
    found = assess(oracle, state, model, ready | model.inverse.is_dense)

    model = model._replace(step=restrained(oracle, state, model.step, -state.gradient * model.step))
    trials = jnp.where(enabled & (found.plausible | found.halted), _Effort.of(oracle).trials, 0)
    rays = doubtful_rays(oracle, state, model, found, trials)
    rounding = 4 * precision.eps * dot(jnp.abs(state.gradient), state.x.magnitudes())
    # A diagonal from a few inexact products is too rough to steer by, or to chase small gains with.
    rough = not (oracle.is_exact or model.inverse.is_dense)
    margin = rounding + (
        precision.step * jnp.abs(state.value) if rough else slight_gain(state, precision) / 4
    )
    lower, jump, calls = find_lower(oracle, state, rays, margin, model.firm_inverse)

    # A jump that the solver did not take was an error of inner solves.
    lower &= state.steps != record.jumped_at
    # Other solvers keep to their own steps, unless those have led to a stationary point.
    gained = state.progress.first_value - state.value
    saddle = jnp.any(model.downhill != 0) & (found.gain <= precision.step * gained)
    jumps = lower & (found.plausible | saddle | solver.uses_model)
    retries = ~jnp.isfinite(model.gain) & ~record.by_differences & oracle.is_exact
    goes_on = jumps | retries | (solver.uses_model & (found.strikes < _STRIKES))
    obstacle = first_status(
        (underflows(state, precision) & ~jumps, Status.DIVERGED),
        (goes_on, Status.RUNNING),
        # The Newton step is long and promises much, so it is not rounding that stops it.
        (
            solver.uses_model
            & ~found.short
            & (model.firm_gain > precision.step * jnp.abs(state.value)),
            Status.STALLED,
        ),
        (solver.uses_model & ~state.is_stuck, state.stall(precision)),
        otherwise=state.obstacle,
    )

    evaluations, learns = state.progress.evaluations, solver.uses_model and model.inverse.is_dense
    due = evaluations + (_model_cost(model.step.size) if learns else evaluations)
    record = record._replace(
        due=jnp.where(retries, 0, due) if oracle.is_exact else record.due,
        jumped_at=jnp.where(jumps, state.steps, record.jumped_at),
        value=state.value,
        least_gain=jnp.where(jumps, jnp.inf, jnp.minimum(record.least_gain, found.gain)),
        strikes=jnp.where(jumps, 0, found.strikes),
        by_differences=record.by_differences | retries,
    )
    progress = select(goes_on, state.progress.forget_records(), state.progress)
    target = jnp.where(jumps, jnp.inf, jnp.minimum(progress.target, state.grad_norm / 3))
    steers = jnp.isfinite(model.inverse.factor).all()
    if not oracle.is_exact:
        # A run that leaves its stationary start takes its scale from the next point.
        first_norm = jnp.where(jumps & (state.steps == 0), jnp.inf, progress.first_norm)
        target = jnp.where(jumps, precision.gradient * first_norm, target)
        progress = progress._replace(first_norm=first_norm)
        steers &= ~jumps & jnp.all(model.downhill == 0) & jnp.all(model.level == 0) & (not rough)
    follows = solver.uses_model & (found.gain < jnp.inf) & (not rough)
    direction = jnp.where(follows, state.x.shortened(state.x.project(model.step)), state.direction)
    state = state._replace(
        counts=jax.tree.map(
            lambda *calls: sum(calls), state.counts, preparation, model.calls, calls
        ),
        direction=jnp.where(jumps, jump, direction),
        task=jnp.where(jumps, Task.JUMP, state.task).astype(jnp.int32),
        obstacle=obstacle,
        progress=progress._replace(target=target),
        record=record,
        model=select(
            steers,
            model.inverse,
            state.model
            if oracle.is_exact
            else Curvature.identity(model.step.size, oracle.dtype, _Effort.of(oracle).dense_limit),
        ),
    )
    converged = found.plausible & ~lower
    status = first_status((converged, Status.CONVERGED), otherwise=state.limit)
    return solver.resume(state)._replace(status=status)


def _measure(oracle: Oracle, state: State, ready: Array) -> tuple[NewtonModel, PyTree]:
    """The model at the state's point. Unless the run is `ready`, a large one is only scaled."""
    magnitudes = state.x.magnitudes() + state.record.start_magnitudes
    magnitudes = jnp.where(magnitudes > 0, magnitudes, 1)
    hessian, calls = oracle.hessian(state, magnitudes, state.record.by_differences)
    # With no curvature, the unit of an unknown is such that a step changes it by its own size.
    change = jnp.where(
        state.gradient != 0, jnp.abs(state.gradient) * magnitudes, jnp.abs(state.value)
    )
    fallback = magnitudes * jax.lax.rsqrt(jnp.where(change > 0, change, 1))
    assert state.model is not None
    if state.model.is_dense:
        return dense_model(
            hessian, state.gradient, fallback, magnitudes, jnp.abs(state.value)
        ), calls
    effort = _Effort.of(oracle)
    earned = state.progress.evaluations // effort.evaluations_per_product
    budget = jnp.where(ready, jnp.maximum(earned, effort.least_products), 0)
    return diagonal_model(
        hessian, state.gradient, fallback, state.model.factor, budget, effort.rounds
    ), calls
