"""A search from start to finish: its budget, its best point and its verdict."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.space import Bounds, Space
from jaxopt_rbo.blackbox.strategy import Strategy, View, ranked_last
from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.branching import select, switch
from jaxopt_rbo.linalg.draws import seed_at, seed_from
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.solution import History, Report, SearchCounts, Solution
from jaxopt_rbo.loop.statement import Statement, run_statement
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.manifolds.real_form import RealForm


class Request(NamedTuple):
    """A user's settings, checked."""

    x0: PyTree
    manifold: PyTree
    scales: Leaves | None
    bounds: Bounds | None
    log_scale: Leaves | None
    strategy: Strategy
    budget: Array
    target: Array | None
    key: Array
    form: RealForm
    """The way back from x0, and from every other point, to the user's."""


class Run(NamedTuple):
    report: Report
    centre: Chart
    best: Leaves
    best_centre: Leaves
    """The best point before bounds were applied."""
    offsets: Array
    """The batch that awaits its values."""
    memory: PyTree


class Rules(eqx.Module):
    """All of a search that never changes."""

    request: Request
    space: Space
    seed: Array

    @classmethod
    def of(cls, request: Request) -> Rules:
        space = Space.of(
            request.x0, request.manifold, request.scales, request.bounds, request.log_scale
        )
        return cls(request, space, seed_from(request.key))

    @property
    def population(self) -> int:
        return self.request.strategy.population(self.space.size)

    @property
    def start(self) -> Leaves:
        return self.space.outward(self.space.layout.pack(self.request.x0))

    def _view(self, centre: Chart, report: Report) -> View:
        left = (self.request.budget - report.counts.evaluations) // self.population
        return View(self.space, centre, ranked_last(report.value), left)

    def begin(self, value: Array, aux: PyTree) -> Run:
        """The run, given the start's value."""
        x0, centre = self.space.layout.pack(self.request.x0), self.space.layout.chart(self.start)
        valid = self.space.contains(x0)
        status = first_status((valid, Status.RUNNING), otherwise=Status.INVALID_START)
        report = Report.start(status, SearchCounts.zero().after(value[None]), aux, value.dtype)
        report = report._replace(
            steps=jnp.int32(0), value=value, grad_norm=jnp.full_like(value, jnp.inf)
        )
        memory = self.request.strategy.begin(self._view(centre, report))
        return self._next(Run(report, centre, x0, centre.point, value, memory))

    def points(self, run: Run) -> tuple[Leaves, Leaves]:
        """The pending batch, after and before bounds are applied."""
        unbounded = jax.vmap(self.space.moved, (None, 0))(run.centre, run.offsets)
        return self.space.inward(unbounded), unbounded

    def tell(self, run: Run, points: tuple[Leaves, Leaves], values: Array, aux: PyTree) -> Run:
        """The run after the values of its pending batch."""
        report, values = run.report, ranked_last(values)
        index, replaces = self.request.strategy.preferred(values, ranked_last(report.value))
        batch, kept = (*points, values, aux), (run.best, run.best_centre, report.value, report.aux)
        kept = select(replaces, jax.tree.map(lambda rows: rows[index], batch), kept)
        report = report._replace(steps=report.steps + 1, counts=report.counts.after(values))
        view = self._view(run.centre, report._replace(value=kept[2]))
        turn = self.request.strategy.tell(run.memory, view, run.offsets, values)
        if turn.result is not None:
            first = jax.tree.map(lambda rows: rows[0], (*points, turn.result[None], aux))
            kept = select(jnp.isnan(turn.result), kept, first)
        best, best_centre, value, aux = kept
        anchor = run.centre
        if turn.anchor is not None:
            choices = [lambda p=p: p for p in (anchor.point, self.start, best_centre)]
            anchor = self.space.layout.chart(switch(turn.anchor, choices))
        centre = self.space.layout.chart(self.space.moved(anchor, turn.move))
        report = report._replace(status=turn.status, value=value, aux=aux)
        return self._next(Run(report, centre, best, best_centre, run.offsets, turn.memory))

    def _next(self, run: Run) -> Run:
        """Give the verdict, and draw the next batch."""
        request, report, view = self.request, run.report, self._view(run.centre, run.report)
        own = request.strategy.status_when_spent(run.memory, view)
        spent = first_status(
            (view.best == jnp.inf, Status.NON_FINITE),
            otherwise=Status.BUDGET_SPENT if own is None or request.target is not None else own,
        )
        status = jnp.where(report.running & (view.left < 1), spent, report.status)
        if request.target is not None:
            status = first_status(
                (status == Status.INVALID_START, status),
                (view.best <= request.target, Status.CONVERGED),
                (status == Status.CONVERGED, Status.STALLED),
                otherwise=status,
            )
        offsets, memory = request.strategy.ask(run.memory, view, seed_at(self.seed, report.steps))
        return run._replace(report=report._replace(status=status), offsets=offsets, memory=memory)

    def solution(self, report: Report, x: Leaves, history: History | None = None) -> Solution:
        return Solution.of(report, self.space.layout.rebuild(x), history)


def run_search(
    statement: Statement, request: Request, history_steps: int | None, progress: bool
) -> Solution:
    strategy = dataclasses.replace(request.strategy, manifold=None)
    settings = request._replace(x0=None, manifold=None, strategy=strategy), history_steps, progress
    return run_statement(_search, statement, *settings)


def _search(
    statement: Statement, request: Request, history_steps: int | None, progress: bool
) -> Solution:
    objective = Objective(statement)
    request = request._replace(x0=statement.points[0], manifold=statement.manifolds[0])

    def run() -> Solution:
        rules = Rules.of(request)

        def step(run: Run) -> Run:
            points = rules.points(run)
            values, aux = jax.vmap(objective.at_step(run.report.steps))(points[0])
            if objective.batches is None:
                return rules.tell(run, points, values, aux)
            # A value on one batch is partly luck, so it sets no record, and the centre is returned.
            forgetful = run._replace(report=run.report._replace(value=values.max()))
            run = rules.tell(forgetful, points, values, aux)
            typical = jnp.nanmean(jnp.where(jnp.isfinite(values), values, jnp.nan))
            centre = rules.space.inward(run.centre.point)
            return run._replace(report=run.report._replace(value=typical), best=centre)

        start = rules.begin(*objective.at_step(jnp.int32(0))(objective.start))
        bar = (request.budget - 1) // rules.population if progress else None
        end, history = driver.run(step, start, history_steps, bar)
        return rules.solution(end.report, end.best, history)

    return without_derivatives(
        run,
        "A search cannot be differentiated. Differentiate rbo.minimize from its result instead.",
        request.strategy.together,
    )
