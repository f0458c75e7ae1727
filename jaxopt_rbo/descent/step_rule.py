"""The one loop of all methods that take each step they plan: optax rules, and their like."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent.autodiff import evaluate, value_and_gradient
from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.descent.mean_gradient import MeanGradient
from jaxopt_rbo.descent.objective import Objective, Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.batches import Stacked
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_PATIENCE = 500
"""Fixed and adaptive steps need not lower the value, so a run gets long to set a new record."""
_EPOCHS_BETWEEN_CHECKS = 10


class Plan(NamedTuple):
    """An evaluation, and the step that a rule would take from there."""

    here: Evaluation
    step: Array
    memory: PyTree
    counts: PyTree
    fault: Array | int = Status.RUNNING
    """That of an inner solve, if it makes the evaluation unusable."""
    face: Chart | None = None
    """The chart to step in, if the gradient has shown which entries are free."""


class StepRule[AnyOracle: Oracle](Solver[AnyOracle]):
    """A solver that takes each step it plans, with no trial."""

    together = Together.ALSO_IF_TINY
    takes_batches = True

    @abc.abstractmethod
    def plan(self, oracle: AnyOracle, state: State, x: Chart) -> Plan:
        """Evaluate x, which the state's `direction` led to, and choose the next step."""

    def is_noisy(self, oracle: AnyOracle) -> bool:
        """Whether its evaluations wander, so that they cannot show a stall."""
        return self.takes_batches and oracle.batches is not None

    def arrive(self, state: State) -> Chart:
        return state.x.moved_to(state.x.move(state.direction))

    def step(self, oracle: AnyOracle, state: State) -> State:
        x, first, noisy = self.arrive(state), state.steps < 0, self.is_noisy(oracle)
        here, step, memory, counts, fault, face = self.plan(oracle, state, x)
        x = face or x
        # An unrolled derivative must not pass through the norm, which has none at zero.
        value, gradient = jax.lax.stop_gradient((here.value, here.gradient))
        grad_norm = norm(gradient)
        progress = state.progress.visit(value, grad_norm, oracle.precision)
        usable = jnp.isfinite(value) & jnp.isfinite(grad_norm) & x.is_sound()
        usable &= fault == Status.RUNNING
        kept = state._replace(counts=counts, task=jnp.int32(Task.TRY))
        moved = kept._replace(x=x, here=here, grad_norm=grad_norm, steps=state.steps + 1)
        moved = moved._replace(direction=step, progress=progress, memory=memory)
        # The model is large and never changes here, so it stays out of the branch.
        both = (option._replace(model=None) for option in (moved, kept))
        # A start that is not finite is reported as it is, unless inner solves have spoiled it.
        state = select(usable | (first & oracle.is_exact), *both)._replace(model=state.model)

        progress = state.progress
        stalled = (progress.idle >= _PATIENCE) & (not noisy)
        climbed = (state.value > progress.first_value) & (
            state.grad_norm > 1e3 * progress.first_norm
        )
        unexplained = (fault == Status.RUNNING) | (fault == Status.NON_FINITE)
        # With batches, the data is as likely to blame as the steps.
        blown = jnp.where(first | (noisy and oracle.is_exact), Status.NON_FINITE, Status.DIVERGED)
        obstacle = first_status(
            (~usable, jnp.where(unexplained, blown, fault)),
            ((stalled | (state.steps >= state.max_steps)) & climbed & (not noisy), Status.DIVERGED),
            (stalled, Status.STALLED),
            otherwise=Status.RUNNING,
        )
        return state._replace(obstacle=obstacle)


class OptaxRule(StepRule):
    """An optax rule that sees gradients in frame coordinates, and whose steps are retracted."""

    rule: optax.GradientTransformation

    @property
    def any_order(self) -> bool:
        return True

    def init(self, oracle: Smooth, x: Chart) -> optax.OptState:
        is_noisy = isinstance(x, Face) and self.is_noisy(oracle)
        mean = MeanGradient.start(x.extent()) if is_noisy else None
        return self.rule.init(oracle.layout.tangent_tree(x.point)), mean

    def plan(self, oracle: Smooth, state: State, x: Chart) -> Plan:
        fn, (memory, mean) = oracle.at_step(state.steps + 1), state.memory
        (value, aux), euclidean = value_and_gradient(fn, x.point)
        gradient = Chart.gradient(x, euclidean)
        if mean is None:
            x, gradient = x.facing(gradient)
        else:
            x, gradient, mean = mean.facing(x, gradient)
        step, memory = step_in_chart(self.rule, memory, oracle.layout, x, value, gradient, fn)
        counts = state.counts.plus(gradients=1)
        return Plan(Evaluation(value, aux, gradient), step, (memory, mean), counts, face=x)


class OnAllBatches(Termination):
    """For a step rule on batches. One certifies nothing, so `tol` is for their mean."""

    tol: Array | None

    reviews = True

    def is_done(self, oracle: Objective, state: State) -> tuple[Array, None]:
        period = _EPOCHS_BETWEEN_CHECKS * oracle.batch_count
        checks = self.tol is not None and oracle.whole is not None
        return checks & (state.steps % period == 0), None

    def review(self, solver: Solver, oracle: Objective, state: State) -> State:
        if not isinstance(oracle.batches, Stacked):
            return state

        def on_all(state: State) -> State:
            counts = state.counts.plus(gradients=oracle.batch_count)
            state = state.at(*evaluate(oracle.function, state.x))._replace(counts=counts)
            if self.tol is None:
                return state
            met = state.grad_norm <= jnp.asarray(self.tol, oracle.dtype)
            status = first_status(
                (met & (state.obstacle == Status.RUNNING), Status.CONVERGED),
                (state.status == Status.CONVERGED, state.limit),
                otherwise=state.status,
            )
            return state._replace(status=status)

        return when(~state.running, on_all, state)
