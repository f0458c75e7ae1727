"""The default of `rbo.search`: a polish, homotopy and evolution strategies, in turn.

Differences solve smooth problems soonest, an evolution strategy kinked, noisy or mildly rugged
ones, and homotopy a bowl under ripples. Nothing tells them apart beforehand, so each gets a phase
of the run. A phase ends early once it is settling on a worse point, or a known one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.blackbox.denoising import Denoised
from jaxopt_rbo.blackbox.gathering import Gathered
from jaxopt_rbo.blackbox.polish import Polish
from jaxopt_rbo.blackbox.strategy import BEST, CENTRE, START, Strategy, Turn, View
from jaxopt_rbo.homotopy.averaging import AveragedStage
from jaxopt_rbo.linalg.branching import select, switch, when
from jaxopt_rbo.linalg.draws import normal
from jaxopt_rbo.loop.status import Status, first_status, is_any
from jaxopt_rbo.natural.evolution import StructuredNES, usual_population

_POLISH, _EVOLVE, _LARGE, _SMOOTH = range(4)
"""LARGE is an evolution strategy with a large population. Its first batch tests for noise."""
_HOPELESS = 300
"""A phase is given up when it is this many of its own strides above the best value."""
_NARROW, _SAME_POINT = 0.02, 0.001
"""Shares of the scale: the width of a local search, and a distance that parts no two minima."""
_EQUAL, _BRIEF = 1 / 3, 1 / 20
"""Shares of the budget: that of each of the three methods, and that of a second try."""


class _Phase(NamedTuple):
    kind: Any
    anchor: Any
    perturbation: Any
    """How far to jump at random from the anchor. This and `width` are in units of the scale."""
    width: Any
    share: Any
    """The most that it may spend of the whole budget."""


_OPENING = [
    _Phase(_LARGE, START, 0, 1, 0),
    _Phase(_POLISH, START, 0, 1, _EQUAL),
    _Phase(_SMOOTH, START, 0, 1, _EQUAL),
    _Phase(_POLISH, CENTRE, 0, _NARROW, _BRIEF),
    _Phase(_LARGE, START, 0, 1, 1),
]
_CYCLE = [
    *[_Phase(_POLISH, BEST, 1.5, 1, _BRIEF)] * 6,
    _Phase(_LARGE, BEST, 1, 1, 1),
    _Phase(_SMOOTH, BEST, 0, 1, _EQUAL),
    _Phase(_POLISH, CENTRE, 0, _NARROW, _BRIEF),
]
# A polish that ends unfinished at the record may be deep in the right basin, or caught in a ripple.
# A brief wide search tells which. It goes on if it takes the record; else the polish is finished.
_CHALLENGE, _FINISH = _Phase(_LARGE, BEST, 0, 1, _BRIEF), _Phase(_EVOLVE, BEST, 0, _NARROW, 1)
# In raw units an evolution strategy can collapse for one stiff entry's sake. So its verdict waits
# for one round of the polish's probes, which suit each entry's own size.
_CONFIRMATION = _Phase(_POLISH, BEST, 0, 1, 0)
# A large population narrows slowly, so it leaves the end of the budget to a polish. That starts
# a little aside, since its verdict needs a gradient that it has seen fall.
_CLOSE = _Phase(_POLISH, BEST, _SAME_POINT, _NARROW, _BRIEF)
_PHASES = [*_OPENING, *_CYCLE, _CHALLENGE, _FINISH, _CONFIRMATION, _CLOSE]
_CHALLENGING, _FINISHING, _CONFIRMING, _CLOSING = range(len(_PHASES) - 4, len(_PHASES))


class _Standing(NamedTuple):
    """The best value that a phase has ended at, that phase's status, and where it was."""

    value: Array
    status: Array
    point: Array

    def is_beaten_by(self, value: Array, view: View) -> Array:
        return value + view.precision.step * jnp.abs(value) < self.value

    def is_revisited(self, least: Array, view: View) -> Array:
        """Whether the search is closing in on this minimum again, which would teach nothing."""
        gaps = jnp.abs(view.centre.flatten(view.centre.point) - self.point)
        is_near = jnp.all(gaps <= _SAME_POINT * view.space.scale * view.space.stretch)
        return is_near & (self.status == Status.CONVERGED) & ~self.is_beaten_by(least, view)

    def after(self, least: Array, outcome: Array, view: View) -> _Standing:
        """A verdict holds until a clearly lower value turns up at another point."""
        point, step = view.centre.flatten(view.centre.point), view.precision.step
        is_here = jnp.all(jnp.abs(point - self.point) <= step * view.units())
        is_as_good = is_here | (least <= self.value + step * jnp.abs(least))
        says_more = (outcome == Status.CONVERGED) | (self.status == Status.BUDGET_SPENT)
        replaces = (is_as_good & says_more) | (~is_here & self.is_beaten_by(least, view))
        status, point = select(replaces, (outcome, point), (self.status, self.point))
        return _Standing(jnp.minimum(self.value, least), status, point)


class _Memory(NamedTuple):
    members: tuple[Any, ...]
    phase: Array
    """Its index in `_PHASES`."""
    place: Array
    """The last such index in the opening or the cycle."""
    kind: Array
    until: Array
    """The batches that will be left of the budget when this phase must end."""
    least: Array
    """The least value of this phase."""
    whole: Array
    """The batches of the whole budget."""
    first_value: Array
    standing: _Standing
    seed: Array


class Portfolio(Strategy):
    together = Together.NEVER

    def population(self, size: int) -> int:
        return max(8, (usual_population(size) + 1) // 2 * 2)

    def _members(self, size: int) -> tuple[Strategy, ...]:
        count = self.population(size)
        # Three points for each unknown leave a few hundred generations of the default budget.
        batches = min(max(3 * size // count, 3), 6)
        large = StructuredNES(None, batches * count, eagerness=1.5)
        return (
            Polish(count),
            StructuredNES(None, count),
            Denoised(Gathered(large, batches)),
            AveragedStage(count),
        )

    def _switch(self, kind: Array, view: View, fn: Callable[[int, Strategy], Any]) -> Any:
        branches = [functools.partial(fn, *pair) for pair in enumerate(self._members(view.size))]
        return switch(kind, branches)

    def begin(self, view: View) -> _Memory:
        unknown, first = jnp.full((), jnp.inf, view.dtype), _PHASES[0]
        return _Memory(
            members=tuple(member.begin(view) for member in self._members(view.size)),
            phase=jnp.int32(0),
            place=jnp.int32(0),
            kind=jnp.int32(first.kind),
            until=view.left - _allowance(first.share, view.left),
            least=unknown,
            whole=view.left,
            first_value=view.best,
            standing=_Standing(
                unknown, jnp.int32(Status.BUDGET_SPENT), jnp.full(view.size, unknown)
            ),
            seed=jnp.zeros(2, jnp.uint32),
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
            result = jnp.full_like(view.best, jnp.nan) if turn.result is None else turn.result
            return turn._replace(memory=_replaced(memory.members, k, turn.memory), result=result)

        members, move, status, _, result = self._switch(memory.kind, view, tell)
        least = jnp.minimum(memory.least, values.min())
        memory = memory._replace(members=members, least=least)
        stride = jnp.where(memory.kind == _POLISH, members[_POLISH].gain, jnp.ptp(values))
        beaten = (memory.kind != _SMOOTH) & (stride > 0) & (_HOPELESS * stride < least - view.best)
        is_open = (memory.kind != _SMOOTH) & (memory.phase < _CHALLENGING)
        beaten |= is_open & memory.standing.is_revisited(least, view)
        has_won = (memory.phase == _CHALLENGING) & memory.standing.is_beaten_by(least, view)
        ended = (status != Status.RUNNING) | beaten | ((view.left <= memory.until) & ~has_won)
        ended |= _must_close(memory, view)
        # No other member can stand noise.
        ended &= ~(members[_LARGE].noise > 0)
        outcome = first_status((status == Status.RUNNING, Status.BUDGET_SPENT), otherwise=status)
        runaway = (status == Status.DIVERGED) & (values.min() <= view.best)
        status = first_status((runaway, Status.DIVERGED), otherwise=Status.RUNNING)
        turn = Turn(memory, move, status, jnp.int32(CENTRE), result)
        return when(ended, lambda turn: self._next_phase(turn, view, outcome), turn)

    def _next_phase(self, turn: Turn, view: View, outcome: Array) -> Turn:
        memory, standing = turn.memory, turn.memory.standing
        claims = (memory.kind != _POLISH) & (outcome == Status.CONVERGED)
        is_lower = memory.least + view.precision.noise(memory.least) < standing.value
        outcome = first_status(
            (claims, Status.BUDGET_SPENT),
            (memory.phase != _CONFIRMING, outcome),
            (is_lower, Status.STALLED),
            otherwise=Status.CONVERGED,
        )
        is_unfinished = is_any(outcome, Status.BUDGET_SPENT, Status.STALLED)
        cut_short = (memory.kind == _POLISH) & is_unfinished & (memory.least <= view.best)
        has_lost = (memory.phase == _CHALLENGING) & ~standing.is_beaten_by(memory.least, view)
        number = jnp.select(
            [
                claims,
                _must_close(memory, view),
                cut_short,
                has_lost,
                memory.place + 1 < _CHALLENGING,
            ],
            [*map(jnp.int32, (_CONFIRMING, _CLOSING, _CHALLENGING, _FINISHING)), memory.place + 1],
            jnp.int32(len(_OPENING)),
        )
        row = jnp.asarray(np.array(_PHASES), view.dtype)[number]
        phase = _Phase(*row[:2].astype(jnp.int32), *row[2:])
        allowance = _allowance(phase.share, memory.whole)
        # A polish must be able to finish what homotopy has begun.
        spared = jnp.minimum(allowance, _allowance(0.85, view.left))
        allowance = jnp.where(phase.kind == _SMOOTH, spared, allowance)
        allowance = jnp.where(claims, -(-2 * view.size // self.population(view.size)), allowance)
        fresh = view.narrowed(phase.width, allowance)._replace(best=memory.first_value)
        jump = (
            phase.perturbation * view.space.scale * normal(~memory.seed, (view.size,), view.dtype)
        )
        memory = memory._replace(
            members=tuple(member.begin(fresh) for member in self._members(view.size)),
            phase=number,
            place=jnp.where(number < _CHALLENGING, number, memory.place),
            kind=phase.kind,
            until=view.left - allowance,
            least=jnp.full_like(memory.least, jnp.inf),
            standing=standing.after(memory.least, outcome, view),
        )
        move = jnp.where(phase.anchor == CENTRE, turn.move, 0) + jump
        return Turn(memory, move, turn.status, phase.anchor, turn.result)

    def status_when_spent(self, memory: _Memory, view: View) -> Array:
        spent = jnp.int32(Status.BUDGET_SPENT)
        status = memory.standing.after(view.best, spent, view).status
        return jnp.where(memory.members[_LARGE].noise > 0, spent, status)


def _must_close(memory: _Memory, view: View) -> Array:
    is_time = view.left == _allowance(_CLOSE.share, memory.whole)
    return is_time & (memory.kind == _LARGE) & (memory.least <= view.best)


def _allowance(share: Any, batches: Array) -> Array:
    return (jnp.asarray(share, jnp.float32) * batches.astype(jnp.float32)).astype(jnp.int32) + 1


def _replaced(members: tuple[Any, ...], k: int, new: Any) -> tuple[Any, ...]:
    return (*members[:k], new, *members[k + 1 :])
