"""The one loop that runs every solver."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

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

    def as_type(self, dtype: DTypeLike) -> "Limits":
        return self if self.tol is None else self._replace(tol=self.tol.astype(dtype))


class Reporting(Protocol):
    @property
    def report(self) -> Report: ...


State = TypeVar("State", bound=Reporting)


def run(
    tick: Callable[[State], State],
    state: State,
    history_steps: int | None = None,
    bar: Array | None = None,
) -> tuple[State, History | None]:
    """Tick until the state's status is no longer RUNNING.

    A tick need not be a step: it may be a rejected trial, or a certificate. With `history_steps`,
    the solver's cap on steps, a `scan` records the report after each step. With `bar`, a progress
    bar of that length shows the steps.
    """
    if bar is not None:
        tick = functools.partial(_announced, tick, bar)
    if history_steps is None:
        return jax.lax.while_loop(lambda s: s.report.running, tick, state), None

    def record(state: State, step: Array) -> tuple[State, History]:
        state = run_to_step(tick, state, step)
        return state, _row(state.report)

    # The extra round never reaches its step, so it runs until the solver gives its verdict.
    state, rows = jax.lax.scan(record, state, jnp.arange(history_steps + 2, dtype=jnp.int32))
    return state, jax.tree.map(lambda column: column[:-1], rows)


def unroll(
    tick: Callable[[State], State], state: State, steps: int, history: bool
) -> tuple[State, History | None]:
    """`run` for a solver whose every tick is a step, in a form that reverse mode can go through.

    Checkpoints at two levels hold about `2 sqrt(steps)` states, for two more forward passes.
    """
    length = math.isqrt(steps) + 1

    @jax.checkpoint
    def step(state: State, _: None) -> tuple[State, History | None]:
        state = jax.lax.cond(state.report.running, tick, lambda state: state, state)
        return state, _row(state.report) if history else None

    @jax.checkpoint
    def stretch(state: State, _: None) -> tuple[State, History | None]:
        return jax.lax.scan(step, state, length=length)

    state, rows = jax.lax.scan(stretch, state, length=steps // length + 1)
    return state, jax.tree.map(lambda column: jnp.concatenate(column)[: steps + 1], rows)


def _announced(tick: Callable[[State], State], bar: Array, state: State) -> State:
    new = tick(state)
    announce(state.report, new.report, bar)
    return new


def _row(report: Report) -> History:
    return History(report.value, report.grad_norm, report.counts, report.aux)


def run_to_step(tick: Callable[[State], State], state: State, step: Array | int) -> State:
    """Tick until the state has made this many steps, or has stopped."""
    return jax.lax.while_loop(lambda s: s.report.running & (s.report.steps < step), tick, state)
