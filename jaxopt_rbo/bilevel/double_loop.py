"""The double loop of the published methods: descend on y, estimate v, step on x."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.bilevel.hessian_solver import Work
from jaxopt_rbo.bilevel.inner_rules import (
    ConjugateGradient,
    Context,
    Descended,
    Descent,
    GradientDescent,
)
from jaxopt_rbo.bilevel.newton import CERTIFY, Demand, Estimate, Newton
from jaxopt_rbo.bilevel.oracles import Lower, Oracles, Slice
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.descent.stopping import Progress
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.linalg.preconditioner import Preconditioner
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Counts, Report
from jaxopt_rbo.loop.status import Status, first_status, linear_status
from jaxopt_rbo.manifolds.chart import Chart, Leaves

_PATIENCE = 500
"""Fixed and adaptive steps need not lower the value, so a run gets long to set a new record."""


class Memory(NamedTuple):
    v: Array
    outer: optax.OptState
    previous_norm: Array
    slack: Array
    """The default inner tolerance, relative to `previous_norm`."""

    def after(self, v: Array, outer: optax.OptState, grad_norm: Array) -> "Memory":
        # Inner errors can sustain an oscillation whose size keeps their own tolerance up.
        rose = (grad_norm >= self.previous_norm) & (self.previous_norm > 0)
        slack = jnp.clip(jnp.where(rose, 0.8 * self.slack, 1.02 * self.slack), 1e-3, 1)
        return Memory(v, outer, grad_norm, slack)


class _Run(NamedTuple):
    report: Report
    x: Chart
    estimate: Estimate
    """The method's own, until the run ends and the certificate's replaces it."""
    memory: Memory
    pending: Array
    """The step that the outer rule has chosen from here."""
    lower_finished: Array
    progress: Progress
    next_check: Array
    """A failed certificate is tried again only once the gradient norm is below this."""


class DoubleLoop(BilevelSolver):
    """A lower solver, an estimator of v and an outer rule; see `adarhd` and `rhgd`."""

    lower: Descent
    estimator: ConjugateGradient | GradientDescent
    outer: optax.GradientTransformationExtraArgs
    exponential: bool = eqx.field(static=True)

    default_max_steps = 10_000

    def empty_memory(self, x: Array, y: Array) -> Memory:
        return Memory(y, self.outer.init(x), jnp.zeros((), x.dtype), jnp.ones((), x.dtype))

    def start(self, oracles: Oracles, x: Leaves, y: Leaves, memory: Memory, report: Report) -> _Run:
        estimate = Estimate.blank(oracles, x, y, memory.v)
        pending, progress = jnp.zeros_like(estimate.gradient), Progress.start(oracles.dtype)
        anytime = jnp.full((), jnp.inf, oracles.dtype)
        chart, no = oracles.x_chart(x), jnp.bool_(False)
        return _Run(report, chart, estimate, memory, pending, no, progress, anytime)

    def step(
        self, oracles: Oracles, run: _Run, steps: Array
    ) -> tuple[Leaves, Leaves, Memory, Report]:
        new, usable = self._visit(oracles, run, run.x, steps)
        report = new.report._replace(
            status=jnp.where(run.report.running, new.estimate.status, run.report.status)
        )
        moved = (run.x.move(new.pending, self.exponential), new.estimate.y.point, new.memory)
        stayed = (run.x.point, run.estimate.y.point, run.memory)
        return *select(usable & run.report.running, moved, stayed), report

    def tick(self, oracles: Oracles, limits: Limits, run: _Run) -> _Run:
        """Take the pending step and estimate the hypergradient there; certify it if it may do."""
        precision, first = oracles.precision, run.report.steps < 0
        x = run.x.moved_to(run.x.move(run.pending, self.exponential))
        new, usable = self._visit(oracles, run, x, run.report.steps + 1)
        change = new.estimate.gradient - x.project(run.estimate.gradient)
        size, relative = precision.size(x.extent()), precision.relative(run.pending, x.extent())
        progress = run.progress.bend(run.pending, relative, change, ~first, precision)
        progress = progress.visit(new.report.value, new.report.grad_norm, precision)
        blown = first_status(
            (new.estimate.status == Status.LOWER_DIVERGED, Status.LOWER_DIVERGED),
            (first, Status.NON_FINITE),
            otherwise=Status.DIVERGED,
        )
        kept = run.report._replace(steps=jnp.maximum(run.report.steps, 0), counts=new.report.counts)
        run = select(usable, new._replace(progress=progress), run._replace(report=kept))

        report, progress = run.report, run.progress
        stalled, spent = progress.idle >= _PATIENCE, report.steps >= limits.max_steps
        climbed = progress.climbed(report.value, report.grad_norm)
        obstacle = first_status(
            (~usable, blown),
            (progress.ran_away(report.value, size, precision), Status.DIVERGED),
            ((stalled | spent) & climbed, Status.DIVERGED),
            (stalled, Status.STALLED),
            (spent, Status.MAX_STEPS),
            otherwise=Status.RUNNING,
        )
        tol = limits.tol
        if tol is None:
            gradient = run.estimate.gradient
            progress, tol = progress.default_tol(
                report.value,
                gradient,
                gradient / progress.softest,
                x.extent(),
                ~first,
                stalled,
                precision,
            )
            run = run._replace(progress=progress)
        claims = (report.grad_norm <= tol) & (report.grad_norm < run.next_check)
        checking = report.running & (claims | (obstacle != Status.RUNNING))
        rounding = progress.rounding(size, run.pending.size, precision)

        def certify(run: _Run) -> _Run:
            return self._certify(
                oracles, run, tol, limits.tol is None, rounding, obstacle, checking
            )

        return when(checking, certify, run)

    def _visit(self, oracles: Oracles, run: _Run, x: Chart, step: Array) -> tuple[_Run, Array]:
        """The run after the inner solves at x, and whether all that they gave is finite."""
        problem, memory = Slice(oracles, x), run.memory
        context = Context(step, memory.slack * memory.previous_norm, run.report.running)

        def conclude(y: Chart, lower: Lower, end: Descended) -> tuple[Estimate, Counts, Array]:
            upper = problem.upper(y)
            u, previous_y = upper.gradient, run.estimate.y
            linear = self.estimator.solve(lower.hessian, u, memory.v, y, previous_y, context)
            # A lower solve that is not finite spoils the value, so that the step is not used.
            value = jnp.where(jnp.isfinite(lower.value + end.grad_norm), upper.value, jnp.nan)
            estimate = run.estimate._replace(
                y=y,
                v=linear.v,
                value=value,
                corrected=value,
                gradient=problem.hypergradient(upper, lower, linear.v),
                aux=upper.aux,
                lower_norm=end.grad_norm,
                linear_norm=linear.residual_norm,
                status=first_status(
                    (end.rose, Status.LOWER_DIVERGED), otherwise=linear_status(linear.flag)
                ),
            )
            counts = run.report.counts.plus(
                upper_gradients=1,
                lower_gradients=end.evaluations,
                hessian_products=linear.products,
                cross_products=1,
            )
            return estimate, counts, end.finished

        def move(y: Chart, m: Array) -> Chart:
            return y.moved_to(y.move(m, self.exponential))

        blank = (run.estimate, run.report.counts, run.lower_finished)
        estimate, counts, lower_finished = self.lower.run(
            run.estimate.y, problem.lower, move, conclude, blank, memory.v, context
        )
        grad_norm = norm(estimate.gradient)
        pending, outer = self.outer.update(estimate.gradient, memory.outer, outer_step=step)
        usable = jnp.isfinite(estimate.value) & jnp.isfinite(grad_norm)
        explained = usable | (estimate.status == Status.LOWER_DIVERGED)
        status = first_status((explained, estimate.status), otherwise=Status.NON_FINITE)
        run = run._replace(
            report=Report(step, run.report.status, estimate.value, grad_norm, counts, estimate.aux),
            x=x,
            estimate=estimate._replace(status=status),
            memory=memory.after(estimate.v, outer, grad_norm),
            pending=pending,
            lower_finished=lower_finished,
        )
        return run, usable

    def _certify(
        self,
        oracles: Oracles,
        run: _Run,
        tol: Array,
        tol_is_default: bool,
        rounding: Array,
        obstacle: Array,
        enabled: Array,
    ) -> _Run:
        """Solve the inner problems properly at this x. A run that goes on is left as it was."""
        own = run.estimate
        work = Work(Preconditioner.identity(own.v.size, oracles.dtype), run.report.counts)
        ended = obstacle != Status.RUNNING
        newton = Newton(Slice(oracles, run.x), Demand(CERTIFY, tol=tol, final=ended))
        true, work = newton.run(own, work, enabled)
        true_norm = norm(true.gradient)

        # An estimate far from the truth points to the inner solve that was left unfinished.
        noise = 10 * (true.error + rounding)
        misled = norm(own.gradient - true.gradient) > jnp.maximum(true_norm / 2, noise)
        stalled = obstacle == Status.STALLED
        broke = ended & ~stalled & (obstacle != Status.MAX_STEPS)
        status = first_status(
            (broke, obstacle),
            (true.certifies(tol, rounding, tol_is_default), Status.CONVERGED),
            (~true.ok, true.status),
            (ended & misled & ~own.ok, own.status),
            (ended & misled & (stalled | ~run.lower_finished), Status.LOWER_NOT_CONVERGED),
            (stalled & (true_norm <= 10 * noise), Status.PRECISION_LIMIT),
            otherwise=obstacle,
        )
        return run._replace(
            report=run.report._replace(status=status, counts=work.counts),
            estimate=select((status != Status.RUNNING) & true.ok, true, own),
            next_check=run.report.grad_norm * jnp.minimum(0.95, divide(tol, true_norm)),
        )
