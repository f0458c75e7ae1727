"""What methods without a line search share: one step a tick, and a certificate when it may do."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.estimator import Visit
from jaxopt_rbo.bilevel.hessian_solver import Work
from jaxopt_rbo.bilevel.newton import CAREFUL, CERTIFY, Demand, Estimate, Newton
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.descent.stopping import Progress
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.linalg.preconditioner import Preconditioner
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Report
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates
from jaxopt_rbo.manifolds.packing import Leaves

_PATIENCE = 500
"""Fixed and adaptive steps need not lower the value, so a run gets long to set a new record."""


_FIRST_NOISY_CHECK = 64


class _Run(NamedTuple):
    report: Report
    x: Chart
    estimate: Estimate
    """The method's own, until the run ends and the certificate's replaces it."""
    memory: PyTree
    pending: Array
    """The step that the outer rule has chosen from here."""
    lower_finished: Array
    progress: Progress
    next_check: Array
    """A failed certificate is tried again only once the gradient norm is below this."""


class OuterLoop(BilevelSolver):
    """A method that estimates the hypergradient at each x, and steps without looking back."""

    exponential: bool = eqx.field(static=True, default=False, kw_only=True)

    default_max_steps = 10_000

    @property
    def shares_lower_problem(self) -> bool:
        """Whether batches sample one lower problem, rather than each posing its own."""
        return True

    @property
    def is_stochastic(self) -> bool:
        """Whether its estimates wander even without batches, so that they cannot show a stall."""
        return False

    def _is_noisy(self, oracles: Oracles) -> bool:
        return self.is_stochastic or oracles.sampled is not None

    @abc.abstractmethod
    def visit(
        self, oracles: Oracles, x: Chart, y: Chart, memory: PyTree, step: Array, enabled: Array
    ) -> tuple[Visit, Array]:
        """The inner work at x, with the method's new memory; and the step to take from x."""

    def start(self, oracles: Oracles, x: Leaves, y: Leaves, memory: PyTree, report: Report) -> _Run:
        estimate = Estimate.blank(oracles, x, y, zero_coordinates(y, x))
        pending, progress = jnp.zeros_like(estimate.gradient), Progress.start(oracles.dtype)
        anytime = jnp.full((), jnp.inf, oracles.dtype)
        chart, no = oracles.x_chart(x), jnp.bool_(False)
        return _Run(report, chart, estimate, memory, pending, no, progress, anytime)

    def step(
        self, oracles: Oracles, run: _Run, steps: Array
    ) -> tuple[Leaves, Leaves, PyTree, Report]:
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
        level = new.estimate.status
        blown = first_status(
            (level != Status.NON_FINITE, level),
            (first, Status.NON_FINITE),
            otherwise=Status.DIVERGED,
        )
        kept = run.report._replace(steps=jnp.maximum(run.report.steps, 0), counts=new.report.counts)
        if self._is_noisy(oracles):
            fault = first_status((usable, Status.RUNNING), otherwise=blown)
            run = select(usable, new, run._replace(report=kept))
            return self._judge_noisy(oracles, limits, run, fault)

        change = new.estimate.gradient - x.project(run.x.mirror(run.pending, run.estimate.gradient))
        size, relative = precision.size(x.extent()), precision.relative(run.pending, x.extent())
        progress = run.progress.bend(run.pending, relative, change, ~first, precision)
        progress = progress.visit(new.report.value, new.report.grad_norm, precision)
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
        found, pending = self.visit(
            oracles, x, run.estimate.y, run.memory, step, run.report.running
        )
        h, counts = found.estimate, run.report.counts.plus(**found.counts._asdict())
        run = run._replace(
            report=Report(step, run.report.status, h.value, norm(h.gradient), counts, h.aux),
            x=x,
            estimate=h,
            memory=found.memory,
            pending=pending,
            lower_finished=found.lower_finished,
        )
        return run, found.usable

    def _judge_noisy(self, oracles: Oracles, limits: Limits, run: _Run, fault: Array) -> _Run:
        """One batch certifies nothing, so only means over all batches are held against `tol`."""
        steps, spent = run.report.steps, run.report.steps >= limits.max_steps
        obstacle = first_status(
            (fault != Status.RUNNING, fault), (spent, Status.MAX_STEPS), otherwise=fault
        )
        if not (oracles.whole and self.shares_lower_problem):
            return run._replace(report=run.report._replace(status=obstacle))
        # Certificates are dear, so they come when the steps have doubled.
        due = (limits.tol is not None) & (steps >= _FIRST_NOISY_CHECK) & (steps & (steps - 1) == 0)
        checking = run.report.running & (due | (obstacle != Status.RUNNING))
        zero = jnp.zeros_like(run.next_check)
        tol = zero if limits.tol is None else limits.tol
        return when(
            checking,
            lambda run: self._certify(
                oracles, run, tol, limits.tol is None, zero, obstacle, checking
            ),
            run,
        )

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
        # A noisy run with no tol can claim nothing, and a certificate can cost more than its steps.
        gear = CAREFUL if self._is_noisy(oracles) and tol_is_default else CERTIFY
        stalled = obstacle == Status.STALLED
        # A stall is put down to rounding only if the gradient cannot be had to many digits.
        demand = Demand(gear, jnp.where(stalled, 1e-3, 0.1).astype(tol.dtype), tol, final=ended)
        newton = Newton(Slice(oracles, run.x), demand)
        true, work = newton.run(own, work, enabled)
        true_norm = norm(true.gradient)

        # An estimate far from the truth points to the inner solve that was left unfinished.
        noise = 10 * (true.error + rounding)
        misled = norm(own.gradient - true.gradient) > jnp.maximum(true_norm / 2, noise)
        misled &= not self._is_noisy(oracles)
        gaps = (
            norm(a - b) > 10 * oracles.precision.step * norm(b)
            for a, b in zip(own.y.point, true.y.point, strict=True)
        )
        lagged = jnp.stack(list(gaps)).any()
        broke = ended & ~stalled & (obstacle != Status.MAX_STEPS)
        status = first_status(
            (broke, obstacle),
            (true.certifies(tol, rounding, tol_is_default), Status.CONVERGED),
            (~true.ok, true.status),
            (ended & misled & ~own.ok, own.status),
            (ended & misled & lagged & (stalled | ~run.lower_finished), Status.LOWER_NOT_CONVERGED),
            (stalled & (true_norm <= 10 * noise), Status.PRECISION_LIMIT),
            otherwise=obstacle,
        )
        return run._replace(
            report=run.report._replace(status=status, counts=work.counts),
            estimate=select((status != Status.RUNNING) & true.ok, true, own),
            next_check=run.report.grad_norm * jnp.minimum(0.95, divide(tol, true_norm)),
        )
