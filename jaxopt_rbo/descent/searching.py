"""Line-search methods: a heading, and the Wolfe search along it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.headings import Heading
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search import LineSearch
from jaxopt_rbo.descent.method import MonitoredMethod, Run
from jaxopt_rbo.descent.objective import Objective, evaluate
from jaxopt_rbo.descent.stopping import Precision
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.manifolds.chart import Chart

_MAX_TRIALS = 60
_LONGEST = 4.0**8


class _Memory(NamedTuple):
    pairs: Pairs
    recent: Array
    """The last few values."""
    search: LineSearch
    metric: PyTree


class Searching(MonitoredMethod):
    """See `lbfgs`, `conjugate_gradient`, `barzilai_borwein` and `gradient_descent`."""

    heading: Heading

    patience = 50

    def empty_memory(self, size: int, dtype: jnp.dtype) -> _Memory:
        return _Memory(
            Pairs.empty(self.heading.memory_size(size), size, dtype),
            jnp.full(self.heading.window, -jnp.inf, dtype),
            LineSearch.start(jnp.ones((), dtype)),
            self.heading.empty_metric(size, dtype),
        )

    def trial(self, run: Run) -> Chart:
        """The point that the next tick evaluates."""
        return run.x.moved_to(run.x.move(run.memory.search.step_size * run.direction))

    def tick(self, objective: Objective, limits: Limits, run: Run) -> Run:
        """Evaluate one trial. A search that fails starts again without pairs, and then gives up."""
        precision, base = objective.precision, run.report
        pairs, recent, search, metric = run.memory
        first, step_size = base.steps < 0, search.step_size
        step, x = step_size * run.direction, self.trial(run)
        trial = evaluate(objective, x)
        grad_norm, seen = norm(trial.gradient), run.x.mirror(step, trial.gradient)
        relative = step_size * precision.relative(run.direction, run.x.extent())

        finite = jnp.isfinite(trial.value) & jnp.isfinite(grad_norm)
        # A non-monotone search never lengthens a step, unless it showed no curvature to learn from.
        slope, end_slope = dot(run.gradient, run.direction), dot(seen, run.direction)
        monotone = (len(recent) == 1) | (run.progress.calm > 0)
        lengthens = monotone | (end_slope <= slope)
        accepted, search = search.judge(
            (base.value, slope),
            (jnp.where(finite, trial.value, jnp.nan), end_slope),
            noise=precision.search_noise(base.value, relative),
            longest=jnp.where(lengthens, _LONGEST, 0).astype(step.dtype),
            flatness=self.heading.flatness,
            allowance=jnp.where(monotone, 0, jnp.max(recent) - base.value),
        )
        moved = ~first & accepted
        taken = moved | first
        vanished = (relative <= precision.eps) & (search.low == 0)
        failed = ~taken & ((search.trials >= _MAX_TRIALS) | vanished)

        change, progress = seen - run.gradient, run.progress
        if limits.tol is None:
            progress = progress.tried(step, relative, change, moved, ~first & finite, precision)
        pair = (run.x.mirror(step, vector) for vector in (step, change))
        cornered = failed & (pairs.pushed == 0)
        # After a very long step, the old pairs' scale is of no use either.
        outgrown = moved & (step_size >= _LONGEST)
        pairs = pairs._replace(scale=jnp.where(outgrown, 0, pairs.scale))
        pairs = pairs.forget(failed | outgrown).push(*pair, moved)

        report = base._replace(counts=base.counts.plus(gradients=1))
        there = report._replace(
            steps=base.steps + 1, value=trial.value, grad_norm=grad_norm, aux=trial.aux
        )
        visited = progress.visit(trial.value, grad_norm, precision)
        report, x, gradient, progress, recent = select(
            taken,
            (there, x, trial.gradient, visited, jnp.append(recent[1:], trial.value)),
            (report, run.x, run.gradient, progress, recent),
        )

        memory = _Memory(pairs, recent, search, metric)
        run = Run(report, x, gradient, run.direction, progress, run.first_size, memory)
        run = self._turn(objective, limits, run, taken & finite, taken | failed)
        run = self.conclude(run, run.direction, moved, cornered, limits, precision)
        if limits.tol is not None:
            return run
        calm, suspect = run.progress.calm, precision.suspects(report.value, gradient, x.extent())
        due = moved & run.report.running & jnp.where(suspect, calm % 3 == 1, calm % 3 > 0)
        plateau = ~suspect & (calm == 1)
        return run._replace(
            direction=when(
                due, lambda _: _challenge(run, change, plateau, precision), run.direction
            )
        )

    def _turn(
        self, objective: Objective, limits: Limits, run: Run, arrived: Array, searched: Array
    ) -> Run:
        """Learn from a point that the run has `arrived` at, and start a search if one has ended."""
        precision, report, x, gradient = objective.precision, run.report, run.x, run.gradient
        pairs, recent, search, metric = run.memory
        tol = 0 if limits.tol is None else limits.tol
        goes_on = arrived & (report.grad_norm > tol) & (report.steps < limits.max_steps)
        known = metric, pairs, report.counts
        metric, pairs, counts = self.heading.survey(objective, x, gradient, goes_on, known)
        length = jnp.maximum(precision.size(x.extent()), 1)

        def restart() -> tuple[Array, LineSearch]:
            direction = self.heading.direction(pairs, gradient, length, metric)
            if limits.tol is None and not self.heading.is_quasi_newton:
                # Gradient steps cannot tell how long a valley is, so L-BFGS takes the last ones.
                fallen = run.progress.best_norm <= precision.gradient * run.progress.first_norm
                direction = when(fallen, lambda _: pairs.direction(gradient, length), direction)
            return x.project(direction), LineSearch.start(jnp.ones_like(length))

        if limits.tol is not None:
            searched &= goes_on | ~arrived  # Nothing reads the last point's direction.
        direction, search = jax.lax.cond(searched, restart, lambda: (run.direction, search))
        return run._replace(
            report=report._replace(counts=counts),
            direction=direction,
            memory=_Memory(pairs, recent, search, metric),
        )


def _challenge(run: Run, change: Array, plateau: Array, precision: Precision) -> Array:
    """A direction to test a point that seems close to the minimum.

    Steps that have met only stiff variables are short whatever is left to do in the others. So look
    farther than the tolerance allows the minimum to be, where no recent step has gone; or, to find
    a `plateau`, along the entries whose slope the last step left unchanged.
    """
    gradient = run.gradient
    stubborn = -gradient * divide(jnp.abs(gradient), jnp.abs(gradient) + jnp.abs(change)) ** 8
    unexplored = run.memory.pairs.unexplored(gradient)
    direction = run.x.project(jnp.where(plateau, stubborn, unexplored))
    direction = divide(
        3 * precision.step * direction, precision.relative(direction, run.x.extent())
    )
    return jnp.where(dot(direction, gradient) < 0, direction, run.direction)
