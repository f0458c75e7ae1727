"""The one loop that runs every solver."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.branching import cond, scan, while_loop
from jaxopt_rbo.loop.progress import announce
from jaxopt_rbo.loop.solution import History, Report


class Limits(NamedTuple):
    tol: Array | None
    max_steps: Array
    progress: bool = False

    @property
    def bar(self) -> Array | None:
        """The length of the progress bar, if there is one."""
        return self.max_steps if self.progress else None

    def as_type(self, dtype: DTypeLike) -> Limits:
        return self if self.tol is None else self._replace(tol=self.tol.astype(dtype))


class Reporting(Protocol):
    @property
    def report(self) -> Report: ...


def run[State: Reporting](
    step: Callable[[State], State],
    state: State,
    history_steps: int | None = None,
    bar: Array | None = None,
    review: Callable[[State], State] | None = None,
    moves: int | None = None,
) -> tuple[State, History | None]:
    """Repeat `step` until the state's status is no longer RUNNING.

    Args:
        step: one evaluation. It need not be a move: it may be a rejected trial, or a certificate.
        state: the start.
        history_steps: the cap on moves, if a `scan` is to record the report after each.
        bar: the length of a progress bar, if there is to be one.
        review: a second look at a run that has stopped, which may set it running again. It has a
            loop of its own, so that the lanes of a `vmap` take theirs together.
        moves: leave the run, still RUNNING, once it has made this many.
    """
    if bar is not None:
        step = functools.partial(_announced, step, bar)

    def advance(state: State, moves: Array | int | None) -> State:
        def unfinished(state: State) -> Array:
            return state.report.running & (moves is None or state.report.steps < moves)

        def stretch(state: State) -> State:
            return while_loop(unfinished, step, state)

        if review is None:
            return stretch(state)
        return while_loop(unfinished, lambda state: review(stretch(state)), state)

    def record(state: State, moves: Array) -> tuple[State, History]:
        state = advance(state, moves)
        return state, _row(state.report)

    if history_steps is None:
        state, history = advance(state, moves), None
    else:
        # The extra round never reaches its move, so it runs until there is a final status.
        state, rows = scan(record, state, jnp.arange(history_steps + 2, dtype=jnp.int32))
        history = jax.tree.map(lambda column: column[:-1], rows)
    if bar is not None:
        announce(None, state.report, bar)
    return state, history


def unroll[State: Reporting](
    step: Callable[[State], State], state: State, steps: int, history: bool
) -> tuple[State, History | None]:
    """`run` for a solver that moves at every step, in a form that reverse mode can go through.

    Checkpoints at two levels hold about `2 sqrt(steps)` states, for two more forward passes.
    """
    length = math.isqrt(steps) + 1

    @jax.checkpoint
    def record(state: State, _: None) -> tuple[State, History | None]:
        state = cond(state.report.running, step, lambda state: state, state)
        return state, _row(state.report) if history else None

    @jax.checkpoint
    def stretch(state: State, _: None) -> tuple[State, History | None]:
        return scan(record, state, length=length)

    state, rows = scan(stretch, state, length=steps // length + 1)
    return state, jax.tree.map(lambda column: jnp.concatenate(column)[: steps + 1], rows)


def _announced[State: Reporting](step: Callable[[State], State], bar: Array, state: State) -> State:
    new = step(state)
    announce(state.report, new.report, bar)
    return new


def _row(report: Report) -> History:
    return History(report.value, report.grad_norm, report.counts, report.aux)
