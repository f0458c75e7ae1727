"""The default bilevel solver: L-BFGS on x over inexact Newton-CG inner solves."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.hessian_solver import UserPreconditioner, Work
from jaxopt_rbo.bilevel.newton import CAREFUL, CERTIFY, MAX_PASSES, QUICK, Demand, Estimate, Newton
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search import LineSearch
from jaxopt_rbo.descent.reach import confine, next_reach
from jaxopt_rbo.descent.stopping import Precision, Progress
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.linalg.preconditioner import Preconditioner
from jaxopt_rbo.loop.driver import Limits, run_to_step
from jaxopt_rbo.loop.solution import Report
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates
from jaxopt_rbo.manifolds.packing import Leaves

_SEARCH, _REFRESH, _CERTIFY = range(3)
"""What the next tick does: try a step, evaluate the present x carefully, or certify it."""

_QUICK_TRIALS, _MAX_TRIALS = 3, 25
_QUICK_STEPS = 50
_TRIAL_PASSES = 60
_PATIENCE = 20
_ALIGNMENT = 0.85
_MARGIN = 0.9


class Memory(NamedTuple):
    v: Array
    pairs: Pairs
    preconditioner: Preconditioner
    progress: Progress
    careful: Array
    reach: Array
    """The most that a search's first trial may change any coordinate."""


class _Run(NamedTuple):
    report: Report
    x: Chart
    estimate: Estimate
    memory: Memory
    task: Array
    direction: Array
    search: LineSearch
    tol: Array
    obstacle: Array
    """Why no further step is possible, or RUNNING."""


class QuasiNewton(BilevelSolver):
    """See `implicit_lbfgs`."""

    memory_size: int | None = eqx.field(static=True)
    preconditioner: UserPreconditioner | None

    default_max_steps = 2000
    together = Together.NEVER

    def empty_memory(self, x: PyTree, y: PyTree) -> Memory:
        x, y = zero_coordinates(x, y), zero_coordinates(y, x)
        # A hypergradient costs far more than a pair does, so keep many while they are small.
        memory_size = self.memory_size or max(5, min(100 if x.size <= 512 else 30, 2**21 // x.size))
        return Memory(
            y,
            Pairs.empty(memory_size, x.size, x.dtype),
            Preconditioner.identity(y.size, y.dtype),
            Progress.start(x.dtype),
            jnp.bool_(False),
            jnp.ones((), x.dtype),
        )

    def start(self, oracles: Oracles, x: Leaves, y: Leaves, memory: Memory, report: Report) -> _Run:
        if not oracles.whole:
            raise TypeError("A line search cannot use sampled batches. Try rbo.adaptive_soba().")
        estimate = Estimate.blank(oracles, x, y, memory.v)
        zero, direction = jnp.zeros_like(report.value), jnp.zeros_like(estimate.gradient)
        task, search, free = jnp.int32(_REFRESH), LineSearch.start(zero), jnp.int32(Status.RUNNING)
        return _Run(
            report, oracles.x_chart(x), estimate, memory, task, direction, search, zero, free
        )

    def step(
        self, oracles: Oracles, run: _Run, steps: Array
    ) -> tuple[Leaves, Leaves, Memory, Report]:
        tick = functools.partial(self.tick, oracles, Limits(None, jnp.int32(2)))
        end = run_to_step(tick, run, 1)
        return end.x.point, end.estimate.y.point, end.memory._replace(v=end.estimate.v), end.report

    def tick(self, oracles: Oracles, limits: Limits, run: _Run) -> _Run:
        """Evaluate one x, and decide what to evaluate next."""
        searching = run.task == _SEARCH
        step = jnp.where(searching, run.search.step_size * run.direction, 0)
        x = run.x.moved_to(run.x.move(step))
        trial, work = self._evaluate(Slice(oracles, x), run, step, limits)
        run = run._replace(
            report=run.report._replace(counts=work.counts),
            memory=run.memory._replace(preconditioner=work.preconditioner),
        )
        new, taken, failed = _absorb(run, x, trial, oracles.precision)
        return _plan(run, new, trial, taken, failed, limits, oracles.precision)

    def _evaluate(
        self, problem: Slice, run: _Run, step: Array, limits: Limits
    ) -> tuple[Estimate, Work]:
        searching, base = run.task == _SEARCH, run.estimate
        forecast = -dot(base.gradient, step)
        gear = jnp.where(run.memory.careful, CAREFUL, QUICK)
        demand = Demand(
            gear=jnp.where(run.task == _CERTIFY, CERTIFY, gear),
            tol=run.tol,
            value=jnp.where(searching, 0.1 * forecast, jnp.inf),
            relative=jnp.where(run.memory.careful, 0.1, 0.3),
            plausible=jnp.where(searching, base.corrected - 2 * forecast, jnp.inf),
            final=(run.obstacle != Status.RUNNING) | (run.report.steps >= limits.max_steps),
            max_passes=jnp.where(searching, _TRIAL_PASSES, MAX_PASSES),
        )
        start = base._replace(gradient=jnp.where(searching, jnp.nan, base.gradient))
        work = Work(run.memory.preconditioner, run.report.counts)
        return Newton(problem, demand, self.preconditioner).run(start, work, run.report.running)


def _absorb(
    run: _Run, x: Chart, trial: Estimate, precision: Precision
) -> tuple[_Run, Array, Array]:
    """Learn from a trial. Also returns whether the run took it, and whether a search failed."""
    memory, base = run.memory, run.estimate
    searching, first = run.task == _SEARCH, run.report.steps < 0
    step_size = run.search.step_size

    def carry(m: Array) -> Array:
        return x.project(run.x.mirror(step_size * run.direction, m))

    direction = carry(run.direction)
    slope, length = dot(base.gradient, run.direction), step_size * norm(run.direction)
    relative = step_size * precision.relative(run.direction, run.x.extent())

    accepted, search = run.search.judge(
        (base.corrected, slope),
        (jnp.where(trial.ok, trial.corrected, jnp.nan), dot(trial.gradient, direction)),
        noise=precision.search_noise(base.value, relative),
        longest=0.9 * memory.reach / jnp.max(jnp.abs(run.direction)),
    )
    moved = searching & accepted
    taken = moved | (~searching & (trial.ok | first))
    # The quick gear is not to blame for a first step of the wrong scale, or one that is too short.
    suspect = ~memory.careful & (memory.pairs.scale > 0) & (search.low == 0)
    spent = search.trials >= jnp.where(suspect, _QUICK_TRIALS, _MAX_TRIALS)
    failed = searching & ~accepted & (spent | ((relative <= precision.eps) & (search.low == 0)))

    step, change = step_size * direction, trial.gradient - carry(base.gradient)
    # A step that turns the tangent space far leaves every pair, its own too, in the wrong one.
    turned = moved & (norm(step) < _ALIGNMENT * length)
    reach = next_reach(memory.reach, step, trial.gradient, -step_size * slope)
    x, estimate = select(taken, (x, trial), (run.x, base))
    grad_norm = norm(estimate.gradient)
    progress = memory.progress.tried(step, relative, change, moved, searching & trial.ok, precision)
    advanced = moved | first
    # A record set in the quick gear may be false, and no true value would ever beat it.
    progress = when(run.task == _REFRESH, Progress.forget_records, progress)
    progress = when(advanced, lambda p: p.visit(estimate.corrected, grad_norm, precision), progress)
    memory = memory._replace(
        pairs=memory.pairs.push(step, change, moved).forget(turned),
        progress=progress,
        reach=jnp.where(moved, reach, memory.reach),
    )
    report = run.report._replace(
        steps=run.report.steps + advanced.astype(jnp.int32),
        value=estimate.corrected,
        grad_norm=grad_norm,
        aux=estimate.aux,
    )
    run = run._replace(report=report, x=x, estimate=estimate, memory=memory, search=search)
    return run, taken, failed


def _plan(
    old: _Run,
    run: _Run,
    trial: Estimate,
    taken: Array,
    failed: Array,
    limits: Limits,
    precision: Precision,
) -> _Run:
    """Choose the next task, or give the verdict.

    A search that fails starts again in the careful gear, then without pairs, and then gives up.
    """
    memory, report, estimate, progress = run.memory, run.report, run.estimate, run.memory.progress
    size, certifying = precision.size(run.x.extent()), old.task == _CERTIFY
    cornered = memory.careful & (
        (failed & (memory.pairs.pushed == 0)) | (progress.idle >= _PATIENCE)
    )
    obstacle = first_status(
        (run.obstacle != Status.RUNNING, run.obstacle),
        (progress.ran_away(report.value, size, precision), Status.DIVERGED),
        (cornered & ~trial.ok, trial.status),
        (cornered & progress.is_steep(report.value, report.grad_norm, precision), Status.STALLED),
        (cornered, Status.PRECISION_LIMIT),
        otherwise=Status.RUNNING,
    )
    stuck, spent = obstacle != Status.RUNNING, report.steps >= limits.max_steps

    pairs = memory.pairs.forget(failed & memory.careful)
    direction = run.x.project(pairs.direction(estimate.gradient, jnp.maximum(size, 1)))
    tol = limits.tol
    if tol is None:
        moved = taken & (old.task == _SEARCH)
        progress, tol = progress.default_tol(
            report.value, estimate.gradient, direction, run.x.extent(), moved, stuck, precision
        )
    rounding = progress.rounding(size, direction.size, precision)
    status = first_status(
        ((old.task != _SEARCH) & ~trial.ok, trial.status),
        (certifying & estimate.certifies(tol, rounding, limits.tol is None), Status.CONVERGED),
        (certifying & stuck, obstacle),
        (certifying & spent, Status.MAX_STEPS),
        otherwise=Status.RUNNING,
    )

    claims = (report.grad_norm <= _MARGIN * tol) & (taken | (tol > old.tol)) & ~certifying
    labouring = failed | (progress.idle >= _QUICK_TRIALS) | (report.steps == _QUICK_STEPS)
    downshift = ~memory.careful & labouring
    task = jnp.where(claims | stuck | spent, _CERTIFY, jnp.where(downshift, _REFRESH, _SEARCH))
    direction = confine(
        direction, estimate.gradient, old.estimate.gradient, memory.reach, precision
    )
    direction, search = select(
        taken | failed,
        (run.x.project(direction), LineSearch.start(jnp.ones_like(size))),
        (run.direction, run.search),
    )
    return run._replace(
        report=report._replace(status=status),
        memory=memory._replace(
            pairs=pairs, progress=progress, careful=memory.careful | downshift | certifying
        ),
        task=task.astype(jnp.int32),
        direction=direction,
        search=search,
        tol=tol,
        obstacle=obstacle,
    )
