"""Where a run stands."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.solution import Report
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart


class Task(enum.IntEnum):
    """What a solver's next evaluation is for."""

    TRY = 0
    """A step of its own."""
    JUMP = 1
    """The whole of `direction`, along which a review has seen a lower value."""
    EVALUATE = 2
    """The present point: the start, or one whose evaluation was too loose."""
    CERTIFY = 3
    """The present point, with every inner solve checked."""
    FINISH = 4
    """The last point of a run whose steps are spent, for a better value than a trial's."""


class Evaluation(NamedTuple):
    """What an oracle says of one point. The gradient is in that point's frame coordinates."""

    value: Array
    aux: PyTree
    gradient: Array
    inner: PyTree = None
    """The inner solutions behind an inexact evaluation, with their `status`."""

    @property
    def fault(self) -> Array:
        """The status of an inner solve that failed, or RUNNING."""
        return jnp.int32(Status.RUNNING) if self.inner is None else self.inner.status

    def with_value(self, value: Array) -> Evaluation:
        inner = self.inner and self.inner._replace(value=value, corrected=value)
        return self._replace(value=value, inner=inner)


class Progress(NamedTuple):
    """What a run has seen so far. Saved optax states hold these fields, in this order."""

    first_value: Array
    first_norm: Array
    best_value: Array
    best_norm: Array
    idle: Array
    """Steps since the value or the gradient norm last set a record."""
    evaluations: Array
    curvature: Array
    """For an inexact oracle, the gradient's change per unit of length over recent steps."""
    target: Array
    """The gradient norm below which the run may be done."""

    @classmethod
    def start(cls, dtype: DTypeLike) -> Progress:
        unknown = jnp.full((), jnp.inf, dtype)
        none, zero = jnp.int32(0), jnp.zeros((), dtype)
        return cls(unknown, unknown, unknown, unknown, none, none, zero, unknown)

    def visit(self, value: Array, grad_norm: Array, precision: Precision) -> Progress:
        """Note a new point."""
        # A stationary start of value 0 gives no scale, so the next point stands in.
        is_first = (self.first_norm == jnp.inf) | (jnp.abs(self.first_value) + self.first_norm == 0)
        lower = value + precision.noise(value) < self.best_value
        flatter = grad_norm < 0.99 * self.best_norm
        return self._replace(
            first_value=jnp.where(is_first, value, self.first_value),
            first_norm=jnp.where(is_first, grad_norm, self.first_norm),
            best_value=jnp.where(lower, value, self.best_value),
            best_norm=jnp.where(flatter, grad_norm, self.best_norm),
            idle=jnp.where(lower | flatter, 0, self.idle + 1),
        )

    def bend(
        self, step: Array, change: Array, extent: Array, wanted: Array, precision: Precision
    ) -> Progress:
        """Note the change of the gradient over a step."""
        secant = norm(change) / norm(step)
        # Over a very short step the change may be all rounding, which looks like high curvature.
        telling = (norm(step) >= precision.step / 10 * norm(extent)) | (self.curvature == 0)
        keep = wanted & telling & (secant < jnp.inf)
        return self._replace(curvature=jnp.where(keep, secant, self.curvature))

    def forget_records(self) -> Progress:
        unknown = jnp.full_like(self.best_value, jnp.inf)
        return self._replace(best_value=unknown, best_norm=unknown, idle=jnp.zeros_like(self.idle))


class State(NamedTuple):
    """A run between two evaluations.

    Attributes:
        x: the point, with its frames. `x.point` is a list of arrays.
        here: the value, the aux and the gradient there.
        grad_norm: the gradient's norm.
        steps: the moves made; -1 until the start has been evaluated.
        status: RUNNING until the termination says otherwise.
        counts: the oracle calls made.
        direction: the step that the solver plans from here, in frame coordinates.
        task: what the next evaluation is for.
        obstacle: why the solver cannot go on, or RUNNING.
        progress: the first and the best values and gradient norms.
        memory: the solver's own.
        tol: the bound on the gradient norm; 0 if there is none.
        max_steps: the cap on moves.
        first_size: the norm of the start, or 1 if that is more.
        cache: the oracle's own.
        record: the termination's own.
        model: the curvature that the termination has measured, if it measures any.
    """

    x: Chart
    here: Evaluation
    grad_norm: Array
    steps: Array
    status: Array
    counts: PyTree
    direction: Array
    task: Array
    obstacle: Array
    progress: Progress
    memory: PyTree
    tol: Array
    max_steps: Array
    first_size: Array
    cache: PyTree = None
    record: PyTree = None
    model: Curvature | None = None

    @property
    def value(self) -> Array:
        return self.here.value

    @property
    def gradient(self) -> Array:
        return self.here.gradient

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING

    @property
    def report(self) -> Report:
        return Report(
            self.steps, self.status, self.value, self.grad_norm, self.counts, self.here.aux
        )

    @property
    def goes_on(self) -> Array:
        """Whether a step from here may be wanted, so that it is worth planning."""
        return (self.grad_norm > self.tol) & (self.steps < self.max_steps)

    @property
    def limit(self) -> Array:
        """The status of a run that has not converged."""
        spent = (self.steps >= self.max_steps) & (self.obstacle == Status.RUNNING)
        return first_status((spent, Status.MAX_STEPS), otherwise=self.obstacle)

    @property
    def is_stuck(self) -> Array:
        return (self.obstacle == Status.STALLED) | (self.obstacle == Status.PRECISION_LIMIT)

    def stall(self, precision: Precision) -> Array:
        """Why no step helps: a kink if the value has fallen and the gradient has not."""
        first_value, first_norm = self.progress[:2]
        fell = first_value - self.value > precision.step * jnp.abs(first_value)
        steep = fell & (self.grad_norm > precision.step**0.5 * first_norm)
        return first_status((steep, Status.STALLED), otherwise=Status.PRECISION_LIMIT)

    def at(self, x: Chart, here: Evaluation) -> State:
        """The state at another point, or with a better evaluation; no move is counted."""
        return self._replace(x=x, here=here, grad_norm=norm(here.gradient))

    def repeated(self, evaluate: Array, certify: Array) -> State:
        """The state of a run that must do either at its point. A new value voids the obstacle."""
        task = jnp.where(evaluate, Task.EVALUATE, jnp.where(certify, Task.CERTIFY, self.task))
        return self._replace(
            status=first_status((evaluate | certify, Status.RUNNING), otherwise=self.status),
            obstacle=first_status((evaluate, Status.RUNNING), otherwise=self.obstacle),
            task=task.astype(jnp.int32),
        )

    def moved_to(self, x: Chart, here: Evaluation, precision: Precision) -> State:
        """The state after a move."""
        state = self.at(x, here)
        progress = self.progress.visit(here.value, state.grad_norm, precision)
        return state._replace(steps=self.steps + 1, progress=progress)
