"""The default stopping rule, which has no units.

Gradients alone cannot tell a minimum from a stiff valley, a plateau or a saddle. So a run that
seems done is reviewed with Hessian products, and what they cannot settle is tried.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent import steering
from jaxopt_rbo.descent.assessment import (
    Assessment,
    assess,
    doubtful_rays,
    seems_done,
    trial_margin,
    underflows,
)
from jaxopt_rbo.descent.escape import find_lower
from jaxopt_rbo.descent.newton_model import NewtonModel, dense_model, diagonal_model
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.packing import Leaves

_STRIKES = 3


class Effort(NamedTuple):
    """What a review may spend."""

    dense_limit: int
    least_products: int
    evaluations_per_product: int
    """CG may take one product for so many of the run's evaluations, and `least_products` anyway."""
    trials: int
    """Along each ray."""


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
    """Whether Hessian products are differences of gradients."""


class Verdict(Termination):
    """The default: converged where the Newton step is short, and nothing is left to gain.

    A review that says "not yet" leaves its curvature in `state.model`, and takes the run off a
    saddle or a plateau.
    """

    reviews = True
    effort: ClassVar[Effort] = Effort(
        DENSE_LIMIT, least_products=50, evaluations_per_product=2, trials=24
    )

    def begin(self, oracle: Oracle, state: State) -> State:
        shapes, unknown = state.x.packing.shapes, jnp.full((), jnp.inf, oracle.dtype)
        model = Curvature.identity(shapes, oracle.dtype, self.effort.dense_limit, oracle.cost)
        record = _Record(
            start=state.x.point,
            start_magnitudes=state.x.magnitudes(),
            steps=state.steps,
            jumped_at=state.steps,
            due=jnp.int32(self.first_due(model, oracle)),
            value=unknown,
            least_gain=unknown,
            strikes=jnp.int32(0),
            by_differences=jnp.bool_(not oracle.is_exact),
        )
        return state._replace(record=jax.lax.stop_gradient(record), model=model)

    def check(self, oracle: Oracle, state: State) -> State:
        progress = state.progress
        first = oracle.precision.gradient * progress.first_norm
        target = jnp.where(progress.evaluations == 1, first, progress.target)
        return super().check(oracle, state._replace(progress=progress._replace(target=target)))

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, _Record]:
        done = seems_done(state, oracle.precision) | self.is_due(state)
        return done, state.record._replace(steps=state.steps)

    def is_due(self, state: State) -> Array | bool:
        """Whether to measure the curvature anyway. That waits for a line search to end."""
        moved = (state.steps > state.record.steps) & (state.steps < state.max_steps)
        return moved & (state.progress.evaluations >= state.record.due)

    def first_due(self, model: Curvature, oracle: Oracle) -> int:
        return steering.first_due(model, oracle.cost)

    def interval(self, model: Curvature, oracle: Oracle, evaluations: Array) -> Array | int:
        return steering.interval(model, oracle.cost, evaluations)

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        stuck = state.is_stuck & (state.status == state.obstacle)
        wanted = (state.status == Status.CONVERGED) | stuck
        return when(wanted, lambda state: self._review(solver, oracle, state, wanted), state)

    def _review(self, solver: Solver, oracle: Oracle, state: State, enabled: Array) -> State:
        """Measure the curvature, try what it leaves in doubt, and end the run or send it on."""
        # L-BFGS on an exact oracle takes a large model's units on trust, and needs no more of it.
        only_scales = solver.uses_model and oracle.is_exact
        ready = state.is_stuck | seems_done(state, oracle.precision) | (not only_scales)
        model, calls = self._measure(oracle, state, enabled & ready)
        found = self.assess(oracle, state, model, ready | model.inverse.is_dense)
        model = model._replace(step=self.restrain(oracle, state, model.step, is_newton=True))
        lower, jump, more = self._try_doubts(oracle, state, model, found, enabled)
        counts = jax.tree.map(lambda *each: sum(each), state.counts, calls, model.calls, more)

        # Other solvers keep to their own steps, unless those have led to a stationary point.
        gained = state.progress.first_value - state.value
        saddle = jnp.any(model.downhill != 0) & (found.gain <= oracle.precision.step * gained)
        jumps = lower & (found.plausible | saddle | solver.uses_model)
        state = self.send_on(solver, oracle, state._replace(counts=counts), model, found, jumps)
        state = state._replace(
            direction=jnp.where(jumps, jump, state.direction),
            task=jnp.where(jumps, Task.JUMP, state.task).astype(jnp.int32),
        )
        status = first_status((found.plausible & ~lower, Status.CONVERGED), otherwise=state.limit)
        return solver.resume(state)._replace(status=status)

    def _measure(self, oracle: Oracle, state: State, ready: Array) -> tuple[NewtonModel, PyTree]:
        """The model at the state's point. Unless the run is `ready`, a large one is only scaled."""
        gradient, value, effort = state.gradient, jnp.abs(state.value), self.effort
        magnitudes = state.x.magnitudes() + state.record.start_magnitudes
        magnitudes = jnp.where(magnitudes > 0, magnitudes, 1)
        hessian, calls = oracle.hessian(state, magnitudes, state.record.by_differences)
        # With no curvature, the unit of an unknown is such that a step changes it by its own size.
        change = jnp.where(gradient != 0, jnp.abs(gradient) * magnitudes, value)
        fallback = magnitudes * jax.lax.rsqrt(jnp.where(change > 0, change, 1))
        modest = magnitudes * jax.lax.rsqrt(value)
        assert state.model is not None
        if state.model.is_dense:
            # Half a last digit is lost. A few more are given up once they have led nowhere.
            halted = state.is_stuck | (state.value >= state.record.value)
            sizes = jnp.abs(state.x.extent())
            grain = jnp.where(halted, oracle.precision.last_digits * sizes, jnp.spacing(sizes) / 2)
            return dense_model(hessian, grain, gradient, fallback, modest, value), calls
        earned = state.progress.evaluations // effort.evaluations_per_product
        budget = jnp.where(ready, jnp.maximum(earned, effort.least_products), 0)
        fits = state.progress.evaluations >= self.first_due(state.model, oracle)
        scaled = state.model.equilibrated(hessian, fits)
        return diagonal_model(hessian, gradient, fallback, modest, scaled, budget), calls

    def _try_doubts(
        self, oracle: Oracle, state: State, model: NewtonModel, found: Assessment, enabled: Array
    ) -> tuple[Array, Array, PyTree]:
        """Whether a trial finds a lower point, the step to it, and the calls made."""
        trials = jnp.where(enabled & (found.plausible | found.halted), self.effort.trials, 0)
        rays = doubtful_rays(
            oracle, state, model, found, trials, lambda step: self.restrain(oracle, state, step)
        )
        margin = trial_margin(state, oracle.precision)
        lower, jump, calls = find_lower(oracle, state, rays, margin, model.firm_inverse)
        # A jump that the solver did not take was an error of the oracle's.
        return lower & (state.steps != state.record.jumped_at), jump, calls

    def assess(self, oracle: Oracle, state: State, model: NewtonModel, solved: Array) -> Assessment:
        return assess(oracle.precision, state, model, solved)

    def restrain(self, oracle: Oracle, state: State, step: Array, is_newton: bool = False) -> Array:
        """As much of a step as the oracle can be asked about."""
        return step

    def send_on(
        self,
        solver: Solver,
        oracle: Oracle,
        state: State,
        model: NewtonModel,
        found: Assessment,
        jumps: Array,
    ) -> State:
        """The state for a run that has not converged: what it has learned, or why it must end."""
        record, precision, steered = state.record, oracle.precision, solver.uses_model
        retries = ~jnp.isfinite(model.gain) & ~record.by_differences
        goes_on = jumps | retries | (steered & (found.strikes < _STRIKES))
        # A Newton step that is long and promises much is not stopped by rounding.
        promising = ~found.short & (model.firm_gain > precision.step * jnp.abs(state.value))
        obstacle = first_status(
            (underflows(state, precision) & ~jumps, Status.DIVERGED),
            (goes_on, Status.RUNNING),
            (steered & promising, Status.STALLED),
            (steered & ~state.is_stuck, state.stall(precision)),
            otherwise=state.obstacle,
        )
        evaluations = state.progress.evaluations
        wait = self.interval(model.inverse, oracle, evaluations) if steered else evaluations
        record = record._replace(
            due=jnp.where(retries, 0, evaluations + wait),
            jumped_at=jnp.where(jumps, state.steps, record.jumped_at),
            value=state.value,
            least_gain=jnp.where(jumps, jnp.inf, jnp.minimum(record.least_gain, found.gain)),
            strikes=jnp.where(jumps, 0, found.strikes),
            by_differences=record.by_differences | retries,
        )
        progress = select(goes_on, state.progress.forget_records(), state.progress)
        target = jnp.where(jumps, jnp.inf, jnp.minimum(progress.target, state.grad_norm / 3))
        # Units at a saddle say little about those beyond it, and a diagonal would keep them long.
        left_saddle = jumps & jnp.any(model.downhill != 0) & (not model.inverse.is_dense)
        steers = jnp.isfinite(model.inverse.factor).all() & ~left_saddle
        newton = state.x.shortened(state.x.project(model.step))
        return state._replace(
            direction=jnp.where(steered & (found.gain < jnp.inf), newton, state.direction),
            obstacle=obstacle,
            progress=progress._replace(target=target),
            record=record,
            model=select(steers, model.inverse, state.model),
        )


class Unreviewed(Verdict):
    """Stops where the run first seems done."""

    reviews = False

    def is_due(self, state: State) -> bool:
        return False
