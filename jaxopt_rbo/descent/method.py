"""What every single-level method shares: its state and its verdict."""

import abc
import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent.interface import SelfEvaluating
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.stopping import Precision, Progress
from jaxopt_rbo.loop.driver import Limits, Report, run_to_step
from jaxopt_rbo.loop.solution import MinimizeCounts, SolverState
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import variables_of
from jaxopt_rbo.manifolds.packing import Leaves


class Run(NamedTuple):
    """A method's state inside the driver."""

    report: Report
    x: Chart
    gradient: Array
    direction: Array
    """What the next tick steps along."""
    progress: Progress
    first_size: Array
    memory: PyTree
    """What the method carries from one step to the next."""


class Method(eqx.Module):
    """A way to minimise, one evaluation a tick."""

    together: ClassVar[Together] = Together.ALSO_IF_TINY

    @property
    def needs_gradient(self) -> bool:
        return True

    @abc.abstractmethod
    def first_memory(self, objective: Objective, x: Chart) -> PyTree:
        """The memory before any step."""

    @abc.abstractmethod
    def tick(self, objective: Objective, limits: Limits, run: Run) -> Run:
        """Advance a run, and give it a final status once it has one."""

    def begin(self, objective: Objective, x: Leaves, memory: PyTree = None) -> Run:
        valid, chart = objective.layout.contains(x), objective.chart(x)
        status = first_status((valid, Status.RUNNING), otherwise=Status.INVALID_START)
        zero, size = jnp.zeros_like(chart.extent()), objective.precision.size(chart.extent())
        return Run(
            Report.start(status, MinimizeCounts.zero(), objective.blank_aux(), objective.dtype),
            chart,
            zero,
            zero,
            Progress.start(objective.dtype),
            jnp.maximum(size, 1),
            self.first_memory(objective, chart) if memory is None else memory,
        )


def judge(
    run: Run, remaining: Array, moved: Array, obstacle: Array, limits: Limits, precision: Precision
) -> Run:
    """The run with its verdict.

    Args:
        run: the state after a tick.
        remaining: the method's estimate of the way to the minimum.
        moved: whether the tick made a step.
        obstacle: why the method cannot go on, or RUNNING.
        limits: the tolerance and the cap.
        precision: that of the objective.
    """
    report, progress, extent = run.report, run.progress, run.x.extent()
    value, grad_norm, stuck = report.value, report.grad_norm, obstacle == Status.STALLED
    tol, growth = limits.tol, precision.size(extent) / run.first_size
    ran_away = progress.ran_away(value, growth, precision)
    if tol is None:
        progress, tol = progress.default_tol(
            value, run.gradient, remaining, extent, moved, stuck, precision
        )
        ran_away |= progress.slides_off(grad_norm, precision) & (growth > 1)
    status = first_status(
        (~(jnp.isfinite(value) & jnp.isfinite(grad_norm)), Status.NON_FINITE),
        (ran_away, Status.DIVERGED),
        (grad_norm <= tol, Status.CONVERGED),
        (obstacle != Status.RUNNING, obstacle),
        (report.steps >= limits.max_steps, Status.MAX_STEPS),
        otherwise=Status.RUNNING,
    )
    return run._replace(report=report._replace(status=status), progress=progress)


class MonitoredMethod(Method, SelfEvaluating):
    """A method that evaluates trial points of its own, and so can tell when it is stuck."""

    together = Together.ON_SHARED_DATA

    patience: ClassVar[int]
    """The steps that may pass with no record of the value or the gradient norm."""

    @abc.abstractmethod
    def empty_memory(self, size: int, dtype: jnp.dtype) -> PyTree:
        """The memory before any step, for this many coordinates."""

    def first_memory(self, objective: Objective, x: Chart) -> PyTree:
        return self.empty_memory(sum(leaf.size for leaf in x.point), objective.dtype)

    def conclude(
        self,
        run: Run,
        remaining: Array,
        moved: Array,
        cornered: Array,
        limits: Limits,
        precision: Precision,
    ) -> Run:
        """`judge`, for a run that is `cornered` if no trial would do."""
        idle = run.progress.idle >= jnp.maximum(self.patience, run.report.steps // 4)
        obstacle = first_status((cornered | idle, Status.STALLED), otherwise=Status.RUNNING)
        run = judge(run, remaining, moved, obstacle, limits, precision)
        report = run.report
        steep = run.progress.is_steep(report.value, report.grad_norm, precision)
        rounded = (report.status == Status.STALLED) & ~steep
        status = first_status((rounded, Status.PRECISION_LIMIT), otherwise=report.status)
        return run._replace(report=report._replace(status=status))

    def init(self, params: PyTree) -> SolverState:
        x = variables_of(self.checked(params))
        dtype = jnp.result_type(*x)
        memory = self.empty_memory(sum(leaf.size for leaf in x), dtype), Progress.start(dtype)
        return SolverState.start(MinimizeCounts.zero(), memory, dtype)

    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        memory, progress = state.memory
        # The arguments may have changed since the last update, so its records say nothing.
        run = self.begin(objective, x, memory)
        run = run._replace(progress=progress.forget_records()._replace(calm=jnp.int32(0)))
        tick = functools.partial(
            self.tick, objective, Limits(jnp.zeros((), objective.dtype), jnp.int32(1))
        )
        end = run_to_step(tick, run, 1)
        status = end.report.status
        status = first_status((status == Status.MAX_STEPS, Status.RUNNING), otherwise=status)
        return end.x.point, (end.memory, end.progress), end.report._replace(status=status)
