"""The default of `rbo.search`: a polish, homotopy and evolution strategies, in turn.

Differences solve smooth problems soonest, an evolution strategy kinked or mildly rugged ones, and
homotopy a bowl under ripples. Nothing tells them apart beforehand, so each gets a phase of the run.
A phase ends early once it is settling on a point worse than the best.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.blackbox.gathering import Gathered
from jaxopt_rbo.blackbox.polish import Polish
from jaxopt_rbo.blackbox.strategy import BEST, CENTRE, START, Strategy, Turn, View
from jaxopt_rbo.homotopy.averaging import AveragedStage
from jaxopt_rbo.linalg.branching import switch, when
from jaxopt_rbo.linalg.draws import normal
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.natural.evolution import StructuredNES, usual_population

_POLISH, _EVOLVE, _LARGE, _SMOOTH = range(4)
"""LARGE is an evolution strategy with a large population, which narrows more slowly."""
_LARGE_BATCHES, _LARGE_EAGERNESS = 3, 1.5
_HOPELESS = 300
"""A phase is given up when it is this many of its own strides above the best value."""


class _Phase(NamedTuple):
    kind: Any
    anchor: Any
    perturbation: Any
    """How far to jump at random from the anchor. This and `width` are in units of the scale."""
    width: Any
    share: Any
    """The most that it may spend of the whole budget."""


_OPENING = [
    _Phase(_POLISH, START, 0.0, 1.0, 0.4),
    _Phase(_SMOOTH, START, 0.0, 1.0, 1.0),
    _Phase(_POLISH, CENTRE, 0.0, 0.01, 0.05),
    _Phase(_LARGE, CENTRE, 0.0, 0.4, 1.0),
]
_CYCLE = [
    *[_Phase(_POLISH, BEST, 1.5, 1.0, 0.05)] * 6,
    _Phase(_SMOOTH, BEST, 0.0, 1.0, 1.0),
    _Phase(_POLISH, CENTRE, 0.0, 0.01, 0.05),
    _Phase(_LARGE, CENTRE, 1.0, 1.0, 1.0),
]
_FINISH = _Phase(_EVOLVE, BEST, 0.0, 0.02, 1.0)
"""It follows a polish that was cut short while it held the record."""


class _Standing(NamedTuple):
    """The best value that a phase has ended at, and that phase's status."""

    value: Array
    status: Array
    slack: Array
    """A difference that is negligible even beside a least value of zero."""

    def after(self, least: Array, outcome: Array, view: View) -> _Standing:
        """A verdict holds until a clearly lower value turns up."""
        slack = view.precision.step * jnp.abs(least) + self.slack
        confirms = (outcome == Status.CONVERGED) & (least <= self.value + slack)
        status = jnp.where((least + slack < self.value) | confirms, outcome, self.status)
        return _Standing(jnp.minimum(self.value, least), status, self.slack)


class _Memory(NamedTuple):
    members: tuple[Any, ...]
    phase: Array
    kind: Array
    until: Array
    """The batches that will be left of the budget when this phase must end."""
    least: Array
    """The least value of this phase."""
    whole: Array
    standing: _Standing
    seed: Array


class Portfolio(Strategy):
    together = Together.NEVER

    def population(self, size: int) -> int:
        return max(8, (usual_population(size) + 1) // 2 * 2)

    def _members(self, size: int) -> tuple[Strategy, ...]:
        count = self.population(size)
        large = StructuredNES(None, _LARGE_BATCHES * count, _LARGE_EAGERNESS)
        return (
            Polish(count),
            StructuredNES(None, count),
            Gathered(large, _LARGE_BATCHES),
            AveragedStage(count),
        )

    def _switch(self, kind: Array, view: View, fn: Callable[[int, Strategy], Any]) -> Any:
        branches = [functools.partial(fn, *pair) for pair in enumerate(self._members(view.size))]
        return switch(kind, branches)

    def begin(self, view: View) -> _Memory:
        members = tuple(member.begin(view) for member in self._members(view.size))
        unknown, first = jnp.full((), jnp.inf, view.dtype), _OPENING[0]
        slack = view.precision.eps * jnp.where(
            view.best < jnp.inf, jnp.abs(view.best).clip(max=1), 0
        )
        standing = _Standing(unknown, jnp.int32(Status.BUDGET_SPENT), slack)
        kind, until = jnp.int32(first.kind), view.left - _allowance(first.share, view.left)
        return _Memory(
            members,
            jnp.int32(0),
            kind,
            until,
            unknown,
            view.left,
            standing,
            jnp.zeros(2, jnp.uint32),
        )

    def ask(self, memory: _Memory, view: View, seed: Array) -> tuple[Array, _Memory]:
        def ask(k: int, member: Strategy) -> tuple[Array, tuple[Any, ...]]:
            offsets, own = member.ask(memory.members[k], view, seed)
            return offsets, _replaced(memory.members, k, own)

        offsets, members = self._switch(memory.kind, view, ask)
        return offsets, memory._replace(members=members, seed=seed)

    def tell(self, memory: _Memory, view: View, offsets: Array, values: Array) -> Turn:
        def tell(k: int, member: Strategy) -> Turn:
            turn = member.tell(memory.members[k], view, offsets, values)
            return turn._replace(memory=_replaced(memory.members, k, turn.memory))

        members, move, status, _ = self._switch(memory.kind, view, tell)
        least = jnp.minimum(memory.least, values.min())
        memory = memory._replace(members=members, least=least)
        stride = jnp.where(memory.kind == _POLISH, members[_POLISH].gain, jnp.ptp(values))
        beaten = (memory.kind != _SMOOTH) & (stride > 0) & (_HOPELESS * stride < least - view.best)
        ended = (status != Status.RUNNING) | beaten | (view.left <= memory.until)
        outcome = first_status((status == Status.RUNNING, Status.BUDGET_SPENT), otherwise=status)
        runaway = (status == Status.DIVERGED) & (values.min() <= view.best)
        status = first_status((runaway, Status.DIVERGED), otherwise=Status.RUNNING)
        turn = Turn(memory, move, status, jnp.int32(CENTRE))
        return when(ended, lambda turn: self._next_phase(turn, view, outcome), turn)

    def _next_phase(self, turn: Turn, view: View, outcome: Array) -> Turn:
        memory, phases = turn.memory, [*_OPENING, *_CYCLE]
        cut_short = (
            (memory.kind == _POLISH) & (view.left <= memory.until) & (memory.least <= view.best)
        )
        number = jnp.where(memory.phase + 1 < len(phases), memory.phase + 1, len(_OPENING))
        row = jnp.asarray(np.array([*phases, _FINISH]), view.dtype)[
            jnp.where(cut_short, len(phases), number)
        ]
        phase = _Phase(*row[:2].astype(jnp.int32), *row[2:])
        allowance = _allowance(phase.share, memory.whole)
        # A polish must be able to finish what homotopy has begun.
        needed = jnp.minimum(
            _allowance(_smoothing_share(view), memory.whole), _allowance(0.85, view.left)
        )
        allowance = jnp.where(phase.kind == _SMOOTH, needed, allowance)
        fresh = view.narrowed(phase.width, allowance)
        jump = (
            phase.perturbation * view.space.scale * normal(~memory.seed, (view.size,), view.dtype)
        )
        memory = memory._replace(
            members=tuple(member.begin(fresh) for member in self._members(view.size)),
            phase=jnp.where(cut_short, memory.phase, number),
            kind=phase.kind,
            until=view.left - allowance,
            least=jnp.full_like(memory.least, jnp.inf),
            standing=memory.standing.after(memory.least, outcome, view),
        )
        return Turn(
            memory,
            jnp.where(phase.anchor == CENTRE, turn.move, 0) + jump,
            turn.status,
            phase.anchor,
        )

    def status_when_spent(self, memory: _Memory, view: View) -> Array:
        return memory.standing.after(view.best, jnp.int32(Status.BUDGET_SPENT), view).status


def _smoothing_share(view: View) -> float:
    """More entries leave more to go wrong, and bounds keep the samples closer together."""
    return min(0.13 + 0.06 * np.log(view.size), 0.4) * (1 if view.space.boxes is None else 1.4)


def _allowance(share: Any, batches: Array) -> Array:
    return (jnp.asarray(share, jnp.float32) * batches.astype(jnp.float32)).astype(jnp.int32) + 1


def _replaced(members: tuple[Any, ...], k: int, new: Any) -> tuple[Any, ...]:
    return (*members[:k], new, *members[k + 1 :])
