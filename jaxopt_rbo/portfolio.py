"""The default of `rbo.search`: a polish, evolution strategies and homotopy, in turn.

Differences solve smooth problems soonest, evolution strategies ill-conditioned or kinked ones, and
homotopy a bowl under ripples. Nothing tells them apart beforehand, so each gets a turn, and a turn
ends early once it is settling on a point worse than the best.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.blackbox.gathering import Gathered
from jaxopt_rbo.blackbox.polish import Polish
from jaxopt_rbo.blackbox.strategy import BEST, CENTRE, START, Strategy, Turn, View
from jaxopt_rbo.homotopy.zeroth_order import AveragedStage
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.natural.evolution import StructuredNES, usual_population

_POLISH, _EVOLVE, _CROWD, _SMOOTH = range(4)
_CROWD_BATCHES = 5


class _Leg(NamedTuple):
    kind: Any
    anchor: Any
    kick: Any
    """How far to jump at random from the anchor, in units of the scale."""
    width: Any
    share: Any
    """The most that it may spend of the whole budget."""


_RESTART = _Leg(_POLISH, START, 1.0, 1.0, 0.03)
_OPENING = [
    _Leg(_POLISH, START, 0.0, 1.0, 0.4),
    _Leg(_EVOLVE, START, 0.0, 1.0, 1.0),
    _Leg(_SMOOTH, START, 0.0, 1.0, 0.3),
    _Leg(_POLISH, CENTRE, 0.0, 0.01, 0.05),
    _Leg(_EVOLVE, CENTRE, 0.0, 0.1, 1.0),
]
_CYCLE = [_Leg(_CROWD, BEST, 0.0, 1.0, 1.0), *[_RESTART] * 4, _Leg(_EVOLVE, CENTRE, 2.0, 0.5, 1.0)]


def _table() -> _Leg:
    return _Leg(*map(np.array, zip(*_OPENING, *_CYCLE, strict=True)))


class _Standing(NamedTuple):
    """The best value that a leg has ended at, and that leg's status."""

    value: Array
    status: Array


class _Memory(NamedTuple):
    members: tuple[Any, ...]
    leg: Array
    kind: Array
    until: Array
    """The batches left in the budget when this leg must end."""
    least: Array
    """The least value of this leg."""
    whole: Array
    first: Array
    """The size of the start's value."""
    standing: _Standing
    key: Array


class Portfolio(Strategy):
    def population(self, size: int) -> int:
        return max(8, (usual_population(size) + 1) // 2 * 2)

    def _members(self, size: int) -> tuple[Strategy, ...]:
        count = self.population(size)
        crowd = Gathered(StructuredNES(None, _CROWD_BATCHES * count), _CROWD_BATCHES)
        return Polish(count), StructuredNES(None, count), crowd, AveragedStage(count)

    def begin(self, view: View) -> _Memory:
        members = tuple(member.begin(view) for member in self._members(view.size))
        unknown, first = jnp.full((), jnp.inf, view.dtype), _OPENING[0]
        until = view.left - _allowance(first.share, view.left, view)
        standing = _Standing(unknown, jnp.int32(Status.BUDGET_SPENT))
        kind, key = jnp.int32(first.kind), jnp.zeros((), jnp.uint32)
        return _Memory(
            members,
            jnp.int32(0),
            kind,
            until,
            unknown,
            view.left,
            jnp.where(view.best < jnp.inf, jnp.abs(view.best), 0),
            standing,
            key,
        )

    def ask(self, memory: _Memory, view: View, key: Array) -> tuple[Array, _Memory]:
        def ask(k: int, member: Strategy) -> tuple[Array, tuple[Any, ...]]:
            offsets, own = member.ask(memory.members[k], view, key)
            return offsets, _replaced(memory.members, k, own)

        offsets, members = self._switch(memory.kind, view, ask)
        return offsets, memory._replace(members=members, key=jax.random.key_data(key)[0])

    def tell(self, memory: _Memory, view: View, offsets: Array, values: Array) -> Turn:
        def tell(k: int, member: Strategy) -> Turn:
            turn = member.tell(memory.members[k], view, offsets, values)
            return turn._replace(memory=_replaced(memory.members, k, turn.memory))

        members, move, status, _ = self._switch(memory.kind, view, tell)
        least = jnp.minimum(memory.least, values.min())
        memory = memory._replace(members=members, least=least)
        stride = jnp.where(memory.kind == _POLISH, members[_POLISH].gain, jnp.ptp(values))
        beaten = (memory.kind != _SMOOTH) & (T["beat"] * stride < least - view.best) & (stride > 0)
        ended = (status != Status.RUNNING) | beaten | (view.left <= memory.until)
        outcome = first_status((status == Status.RUNNING, Status.BUDGET_SPENT), otherwise=status)
        runaway = (status == Status.DIVERGED) & (values.min() <= view.best)
        status = first_status((runaway, Status.DIVERGED), otherwise=Status.RUNNING)
        turn = Turn(memory, move, status, jnp.int32(CENTRE))
        return when(ended, lambda turn: self._next_leg(turn, view, outcome), turn)

    def _next_leg(self, turn: Turn, view: View, outcome: Array) -> Turn:
        memory, table = turn.memory, _table()
        number = jnp.where(memory.leg + 1 < len(table.kind), memory.leg + 1, len(_OPENING))
        leg = _Leg(*(jnp.asarray(column)[number] for column in table))
        allowance = _allowance(leg.share, memory.whole, view)
        # Homotopy is of no use unless something is left to finish its work.
        allowance = jnp.where(
            leg.kind == _SMOOTH, jnp.minimum(allowance, view.left * 3 // 4 + 1), allowance
        )
        fresh = view.narrowed(leg.width.astype(view.dtype), allowance)
        members = tuple(member.begin(fresh) for member in self._members(view.size))
        draws = jax.random.normal(jax.random.key(memory.key), (view.size,), view.dtype)
        move = (
            jnp.where(leg.anchor == CENTRE, turn.move, 0)
            + leg.kick.astype(view.dtype) * view.space.scale * draws
        )
        standing, unknown = _judged(memory, outcome, view), jnp.full_like(memory.least, jnp.inf)
        kind, until = leg.kind.astype(jnp.int32), view.left - allowance
        memory = _Memory(
            members, number, kind, until, unknown, memory.whole, memory.first, standing, memory.key
        )
        return Turn(memory, move, turn.status, leg.anchor.astype(jnp.int32))

    def status_when_spent(self, memory: _Memory, view: View) -> Array:
        return _judged(memory, jnp.int32(Status.BUDGET_SPENT), view).status

    def _switch(self, kind: Array, view: View, fn: Any) -> Any:
        branches = [functools.partial(fn, *pair) for pair in enumerate(self._members(view.size))]
        return jax.lax.switch(kind, branches)


T = dict(beat=100.0)


def _judged(memory: _Memory, outcome: Array, view: View) -> _Standing:
    """The standing after this leg. A verdict holds until a clearly lower value turns up."""
    old, precision = memory.standing, view.precision
    slack = precision.step * jnp.abs(memory.least) + precision.eps * memory.first
    is_record = memory.least + slack < old.value
    confirms = (outcome == Status.CONVERGED) & (memory.least <= old.value + slack)
    status = jnp.where(is_record | confirms, outcome, old.status)
    return _Standing(jnp.minimum(old.value, memory.least), status)


def _allowance(share: Any, whole: Array, view: View) -> Array:
    return (
        jnp.ceil(jnp.asarray(share, jnp.float32) * whole.astype(jnp.float32)).astype(jnp.int32) + 1
    )


def _replaced(members: tuple[Any, ...], k: int, new: Any) -> tuple[Any, ...]:
    return (*members[:k], new, *members[k + 1 :])
