"""Homotopy with gradients, sampled or of a closed form, as a method of `rbo.minimize`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.autodiff import Function, evaluate
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.state import Evaluation, State
from jaxopt_rbo.descent.step_rule import Plan, StepRule
from jaxopt_rbo.homotopy import estimators
from jaxopt_rbo.homotopy.schedules import USUAL_DECAY, Continuation, Stage
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.linalg.draws import seed_at, seed_from
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.loop.solution import MinimizeCounts, Report, SolverState
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.loop.tracing import call_objective
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves

_COLD = 0.01
"""Until t has fallen to this share of its start, a stationary point of f is no reason to stop."""


class _Smoothing(NamedTuple):
    stage: Stage
    kept: tuple[Leaves, Evaluation] | None = None


class Homotopy(StepRule, SelfEvaluating):
    """See `slgh`."""

    continuation: Continuation
    scale: Array
    smoothed: Callable[..., Any] | None
    key: Array
    samples: int = eqx.field(static=True)
    keep: str = eqx.field(static=True)

    @property
    def needs_gradient(self) -> bool:
        return self.smoothed is None

    def _first_stage(self, layout: Layout, x: Chart) -> Stage:
        return self.continuation.start(layout, x, self.scale.astype(x.dtype))

    def init(self, objective: Objective, x: Chart) -> _Smoothing:
        unknown = jnp.full((), jnp.inf, x.dtype)
        none = x.point, Evaluation(unknown, objective.blank_aux, unknown + x.extent())
        return _Smoothing(
            self._first_stage(objective.layout, x), None if self.keep == "last" else none
        )

    @property
    def _gradients(self) -> int:
        return 2 * self.samples if self.smoothed is None else 1

    def _step(
        self, objective: Objective, fn: Function, x: Chart, stage: Stage
    ) -> tuple[Array, Stage, estimators.Estimate]:
        if (smoothed := self.smoothed) is None:
            seed = seed_at(seed_from(self.key), stage.steps)
            found = estimators.from_gradients(fn, x, stage.t, seed, self.samples)
        else:
            batch = () if objective.batches is None else (objective.batches.at(stage.steps),)

            def form(x: Leaves, t: Array) -> Array:
                inputs = objective.layout.rebuild(x), varied(t), *batch
                return call_objective(smoothed, inputs, "smoothed")[0]

            found = estimators.from_closed_form(form, x, stage.t)
        defaults = jnp.zeros(()), jnp.asarray(USUAL_DECAY)
        return *self.continuation.step(stage, objective.layout, x, found, *defaults), found

    def plan(self, oracle: Objective, state: State, x: Chart) -> Plan:
        fn, memory = oracle.at_step(state.steps + 1), state.memory
        here, (step, stage, _) = evaluate(fn, x)[1], self._step(oracle, fn, x, memory.stage)
        if (kept := memory.kept) is not None:
            new, old = (
                e.value if self.keep == "value" else norm(e.gradient) for e in (here, kept[1])
            )
            kept = select(new <= old, (x.point, here), kept)
        return Plan(
            here, step, _Smoothing(stage, kept), state.counts.plus(gradients=1 + self._gradients)
        )

    def _is_hot(self, state: State) -> Array:
        t, floor = state.memory.stage.t, self.continuation.floor
        cold = _COLD * self.scale.astype(t.dtype)
        return t > jnp.maximum(cold, 0 if floor is None else floor.astype(t.dtype))

    def may_stop(self, state: State) -> Array:
        return ~self._is_hot(state) | (state.steps >= state.max_steps)

    def step(self, oracle: Objective, state: State) -> State:
        progress = select(self._is_hot(state), state.progress.forget_records(), state.progress)
        return super().step(oracle, state._replace(progress=progress))

    def finish(self, oracle: Objective, state: State) -> State:
        """Move to the best of the iterates, if one is kept."""
        if state.memory.kept is None:
            return state
        (point, there), converged = state.memory.kept, state.status == Status.CONVERGED
        # A certificate is worth more than a last digit of the value.
        as_good = there.value >= state.value - oracle.precision.step * jnp.abs(state.value)
        stays = (state.steps < 0) | (converged & (as_good | (self.keep == "gradient")))
        status = first_status((converged, Status.STALLED), otherwise=state.status)
        return select(
            stays, state, state.at(state.x.moved_to(point), there)._replace(status=status)
        )

    def first_state(self, x: PyTree) -> SolverState:
        layout = Layout.of(x, self.manifold, "params")
        chart = layout.chart(variables_of(x))
        return SolverState.start(
            MinimizeCounts.zero(), self._first_stage(layout, chart), chart.dtype
        )

    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        chart = objective.chart(x)
        step, stage, found = self._step(objective, objective, chart, state.memory)
        usable = jnp.isfinite(norm(step))
        status = first_status((usable, Status.RUNNING), otherwise=Status.NON_FINITE)
        counts = MinimizeCounts.zero().plus(gradients=self._gradients)
        report = Report(state.steps, status, found.value, norm(found.gradient), counts, None)
        skipped = state.memory._replace(steps=stage.steps)
        return *select(usable, (chart.move(step), stage), (x, skipped)), report
