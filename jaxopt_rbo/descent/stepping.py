"""Running any optax optimiser to the end, on the whole objective or on minibatches."""

import abc

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.descent.method import Method, Run, judge
from jaxopt_rbo.descent.objective import Evaluation, Function, Objective, evaluate
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.batches import Stacked
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart

_PATIENCE = 500
"""Fixed and adaptive steps need not lower the value, so a run gets long to set a new record."""
_EPOCHS_BETWEEN_CHECKS = 10


class StepMethod(Method):
    """A method that takes each step it plans, with no trial."""

    @abc.abstractmethod
    def plan(
        self, objective: Objective, fn: Function, x: Chart, here: Evaluation, memory: PyTree
    ) -> tuple[Array, PyTree, int]:
        """The next step on this step's `fn`, the memory, and the further gradients taken."""

    def tick(self, objective: Objective, limits: Limits, run: Run) -> Run:
        """Take the pending step, evaluate there, and plan the next."""
        base, first = run.report, run.report.steps < 0
        x, steps = run.x.moved_to(run.x.move(run.direction)), base.steps + 1
        fn = objective.at_step(steps)
        here = evaluate(fn, x)
        direction, state, more = self.plan(objective, fn, x, here, run.memory)

        kept = run._replace(report=base._replace(counts=base.counts.plus(gradients=1 + more)))
        new = _with(kept, here)._replace(x=x, direction=direction, memory=state)
        new = new._replace(report=new.report._replace(steps=steps))
        usable = jnp.isfinite(here.value) & jnp.isfinite(new.report.grad_norm)
        new = select(usable | first, new, kept)
        if objective.batches is None:
            return _judge_whole(objective, limits, run, new, usable)
        return _judge_batch(objective, limits, new, usable)


class Stepping(StepMethod):
    """An optax rule that sees gradients in chart coordinates, and whose steps are retracted."""

    rule: optax.GradientTransformation

    def first_memory(self, objective: Objective, x: Chart) -> optax.OptState:
        return self.rule.init(objective.layout.tangent_tree(x.point))

    def plan(
        self, objective: Objective, fn: Function, x: Chart, here: Evaluation, memory: PyTree
    ) -> tuple[Array, PyTree, int]:
        return *step_in_chart(
            self.rule, memory, objective.layout, x, here.value, here.gradient, fn
        ), 0


def _with(run: Run, here: Evaluation) -> Run:
    grad_norm = norm(jax.lax.stop_gradient(here.gradient))
    report = run.report._replace(value=here.value, grad_norm=grad_norm, aux=here.aux)
    return run._replace(report=report, gradient=here.gradient)


def _judge_whole(objective: Objective, limits: Limits, old: Run, new: Run, usable: Array) -> Run:
    # An unrolled derivative must not pass through the tests, whose unused branches hold NaN.
    old, run = jax.lax.stop_gradient((old, new))
    precision, report, progress = objective.precision, run.report, run.progress
    moved = usable & (old.report.steps >= 0)
    if limits.tol is None:
        relative = precision.relative(old.direction, run.x.extent())
        change = old.x.mirror(old.direction, run.gradient) - run.x.project(old.gradient)
        progress = progress.bend(old.direction, relative, change, moved, precision)
    progress = progress.visit(report.value, report.grad_norm, precision)
    stalled, spent = progress.idle >= _PATIENCE, report.steps >= limits.max_steps
    obstacle = first_status(
        (
            ~usable | ((stalled | spent) & progress.climbed(report.value, report.grad_norm)),
            Status.DIVERGED,
        ),
        (stalled, Status.STALLED),
        otherwise=Status.RUNNING,
    )
    remaining = run.gradient / progress.softest
    run = judge(run._replace(progress=progress), remaining, moved, obstacle, limits, precision)
    return new._replace(report=new.report._replace(status=run.report.status), progress=run.progress)


def _judge_batch(objective: Objective, limits: Limits, run: Run, usable: Array) -> Run:
    """One batch certifies nothing, so only the mean over all batches is held against `tol`."""
    steps, batches = run.report.steps, objective.batches
    ended, converged = ~usable | (steps >= limits.max_steps), jnp.bool_(False)
    if isinstance(batches, Stacked):
        period = _EPOCHS_BETWEEN_CHECKS * batches.count
        checking = ended | ((limits.tol is not None) & (steps % period == 0))

        def check(run: Run) -> Run:
            counts = run.report.counts.plus(gradients=batches.count)
            run = _with(run, evaluate(objective, run.x))
            return run._replace(report=run.report._replace(counts=counts))

        run = when(checking, check, run)
        if limits.tol is not None:
            converged = checking & (run.report.grad_norm <= limits.tol)
    status = first_status(
        (~usable, Status.NON_FINITE),
        (converged, Status.CONVERGED),
        (ended, Status.MAX_STEPS),
        otherwise=Status.RUNNING,
    )
    return run._replace(report=run.report._replace(status=status))
