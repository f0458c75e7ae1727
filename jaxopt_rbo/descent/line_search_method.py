"""The one loop of all line-search methods, for exact and inexact oracles alike."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.directions import (
    LBFGS,
    LONGEST,
    BarzilaiBorwein,
    Direction,
    HestenesStiefel,
    SteepestDescent,
    first_length,
)
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search import Bracket, LineSearch, Wolfe
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.trials import compare, give_up, take
from jaxopt_rbo.linalg.branching import cond, select
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_MAX_TRIALS = 60
_PATIENCE, _INEXACT_PATIENCE = 50, 20


class SearchMemory(NamedTuple):
    pairs: Pairs
    recent: Array
    """The last few values."""
    bracket: Bracket
    learned: PyTree
    """The direction's own."""


class LineSearchMethod(Resumable):
    """A solver made of a search direction and a line search.

    A search that fails starts again without what earlier steps have taught, and then gives up.
    """

    direction: Direction = LBFGS()
    line_search: LineSearch = Wolfe()

    @property
    def uses_model(self) -> bool:
        return self.direction.uses_model

    @property
    def any_order(self) -> bool:
        return type(self.direction) in (LBFGS, BarzilaiBorwein, HestenesStiefel, SteepestDescent)

    def empty_memory(self, size: int, dtype: jnp.dtype) -> SearchMemory:
        return SearchMemory(
            Pairs.empty(self.direction.memory_size(size), size, dtype),
            jnp.full(self.direction.window, -jnp.inf, dtype),
            Bracket.start(dtype),
            self.direction.init(size, dtype),
        )

    def step(self, oracle: Oracle, before: State) -> State:
        precision, (pairs, recent, bracket, learned) = oracle.precision, before.memory
        trying, size = before.task == Task.TRY, bracket.step_size
        step = before.x.rounded(jnp.where(before.task <= Task.JUMP, size * before.direction, 0))
        x, there, state = oracle.evaluate(before, step)

        trial = compare(state, step, x, there, precision)
        may_grow = size < self.direction.longest(state)
        if isinstance(face := before.x, Face):
            # Kinks may cut a longer step back to this one.
            longer = face.rounded(2 * size * before.direction)
            may_grow &= dot(before.gradient, longer) < 1.5 * trial.start_slope
        if len(recent) > 1:
            # A non-monotone search lengthens only a step that showed no curvature to learn from.
            may_grow &= trial.end_slope <= trial.start_slope
            trial = trial._replace(allowance=jnp.max(recent) - state.value)
        accepted, bracket = self.line_search.step(bracket, trial._replace(may_grow=may_grow))
        bracket = bracket._replace(trials=bracket.trials + 1)
        state, taken = take(state, x, there, accepted, precision)
        vanished = (trial.start_slope >= 0) & (bracket.low == 0)
        if isinstance(face, Face):
            # A step that its cuts have turned uphill leads down again once it is shorter.
            vanished &= dot(before.gradient, Chart.rounded(face, size * before.direction)) >= 0
        failed, moved = (
            trying & ~taken & ((bracket.trials >= _MAX_TRIALS) | vanished),
            trying & taken,
        )
        patience = _PATIENCE if oracle.is_exact else _INEXACT_PATIENCE
        state = give_up(state, failed & (pairs.pushed == 0), patience, there.fault, precision)

        # After a very long step, as after a failure, the old pairs and their scale are of no use.
        stale = failed | (moved & (size >= LONGEST))
        pairs = pairs._replace(scale=jnp.where(stale, 0, pairs.scale)).forget(stale)
        recent = jnp.where(taken, jnp.append(recent[1:], there.value), recent)
        change = before.x.continued(x, step, there.gradient) - before.gradient
        if isinstance(face, Face):
            change = face.project(change)
        step, change = (before.x.mirror(step, vector) for vector in (step, change))
        state = state._replace(memory=SearchMemory(pairs, recent, bracket, learned))
        if not oracle.is_exact:
            wanted = moved | (state.progress.curvature == 0)
            progress = state.progress.bend(
                step, state.x.project(change), state.x.extent(), wanted, precision
            )
            state = state._replace(progress=progress)
        state = self.direction.update(oracle, state, step, change, moved, taken)

        def restart() -> tuple[Array, Bracket]:
            return self._planned(state), Bracket.start(oracle.dtype)

        # Nothing reads the direction at a last point, but the verdict may.
        ends = taken & ~state.goes_on & (state.model is None and oracle.is_exact)
        direction, bracket = cond(
            (taken | failed) & ~ends, restart, lambda: (state.direction, bracket)
        )
        return state._replace(direction=direction, memory=state.memory._replace(bracket=bracket))

    def resume(self, state: State) -> State:
        assert state.model is not None
        memory, jumps = state.memory, state.task == Task.JUMP
        # A dense model knows all that the pairs do.
        is_newton = self.uses_model and state.model.is_dense
        pairs = memory.pairs.forget(jumps | is_newton)
        bracket = select(jumps | self.uses_model, Bracket.start(state.x.dtype), memory.bracket)
        state = state._replace(memory=memory._replace(pairs=pairs, bracket=bracket))
        if isinstance(state.x, Face) and is_newton:
            # The review's Newton step knows nothing of the kinks on its way.
            return state._replace(direction=jnp.where(jumps, state.direction, self._planned(state)))
        return state

    def _planned(self, state: State) -> Array:
        direction = self.direction.direction(state, state.memory.pairs, first_length(state.x))
        return state.x.admitted(direction)
