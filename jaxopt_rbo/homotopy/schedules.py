"""How the smoothing width t falls, and the step in x that goes with it."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.homotopy.estimators import Estimate
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import Layout

USUAL_DECAY = 0.997


class Stage(NamedTuple):
    t: Array
    calm: Array
    """Steps at this t that met the test for leaving it."""
    value: Array
    """The last estimate of F."""
    rule: optax.OptState
    steps: Array


class Schedule(eqx.Module):
    @property
    def needs_trace(self) -> bool:
        return False

    @abc.abstractmethod
    def after(self, stage: Stage, found: Estimate, decay: Array) -> Stage:
        """The stage with its next t, before any floor. `decay` serves a schedule that has none."""


class SingleLoop(Schedule):
    """`t <- decay * t`; or, with a learning rate, `t - rate * G_t` where that is less."""

    decay: Array | None
    learning_rate: Array | None = None
    by_trace: bool = eqx.field(static=True, default=True)

    @property
    def needs_trace(self) -> bool:
        return self.learning_rate is not None

    def after(self, stage: Stage, found: Estimate, decay: Array) -> Stage:
        t = stage.t * (decay if self.decay is None else self.decay).astype(stage.t.dtype)
        if self.learning_rate is not None:
            slope = found.trace if self.by_trace else stage.t * found.trace
            t = jnp.fmin(t, stage.t - self.learning_rate.astype(t.dtype) * slope)
        return stage._replace(t=t)


class Stationary(Schedule):
    """Halve t whenever the gradient of F is below `tol`."""

    tol: Array

    def after(self, stage: Stage, found: Estimate, decay: Array) -> Stage:
        is_stationary = norm(found.gradient) < self.tol.astype(stage.t.dtype)
        return stage._replace(t=jnp.where(is_stationary, stage.t / 2, stage.t))


class Plateau(Schedule):
    """Halve t once `patience` steps have each changed the estimate of F by at most `tol`."""

    tol: Array | None
    patience: Array

    def after(self, stage: Stage, found: Estimate, decay: Array) -> Stage:
        change = jnp.abs(found.value - stage.value)
        level = True if self.tol is None else change <= self.tol.astype(change.dtype)
        calm = stage.calm + jnp.int32(level)
        t, over = stage.t, calm >= self.patience
        return stage._replace(t=jnp.where(over, t / 2, t), calm=jnp.where(over, 0, calm))


class Continuation(eqx.Module):
    """A rule for x and a schedule for t. Both read one estimate, taken at the old pair."""

    rule: optax.GradientTransformation | None
    """None for steps whose length is a share of t, which no scaling of f changes."""
    schedule: Schedule
    floor: Array | None

    def start(self, layout: Layout, x: Chart, t: Array) -> Stage:
        state = None if self.rule is None else self.rule.init(layout.tangent_tree(x.point))
        return Stage(t, jnp.int32(0), jnp.full_like(t, jnp.inf), state, jnp.int32(0))

    def step(
        self, stage: Stage, layout: Layout, x: Chart, found: Estimate, floor: Array, decay: Array
    ) -> tuple[Array, Stage]:
        """The step in x and the next stage, given the floor and the decay to use by default."""
        new, state = self.schedule.after(stage, found, decay), stage.rule
        if self.rule is None:
            # In all, the steps can go 15 times as far as the first samples lay.
            own = getattr(self.schedule, "decay", None)
            share = jnp.clip(15 * (1 - (decay if own is None else own)), 0.02, 0.3)
            length = share.astype(stage.t.dtype) * stage.t * x.dimension**0.5
            step = -length * divide(found.gradient, norm(found.gradient))
        else:
            step, state = step_in_chart(
                self.rule, state, layout, x, found.value, found.gradient, None, stage.steps
            )
        t = jnp.maximum(new.t, (floor if self.floor is None else self.floor).astype(new.t.dtype))
        return step, Stage(t, new.calm, found.value, state, stage.steps + 1)
