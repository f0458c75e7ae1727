"""The one loop that runs every solver."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.loop.solution import Counts, History
from jaxopt_rbo.loop.status import Status


class Report(NamedTuple):
    """Where a run stands."""

    steps: Array
    """Moves made; -1 until the start has been evaluated."""
    status: Array
    value: Array
    grad_norm: Array
    counts: Counts
    aux: PyTree

    @classmethod
    def start(cls, status: Array, aux: PyTree, dtype: DTypeLike) -> "Report":
        unknown = jnp.full((), jnp.nan, dtype)
        return cls(jnp.int32(-1), status, unknown, unknown, Counts.zero(), aux)

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING


class Reporting(Protocol):
    @property
    def report(self) -> Report: ...


State = TypeVar("State", bound=Reporting)


def run(
    tick: Callable[[State], State], state: State, history_steps: int | None = None
) -> tuple[State, History | None]:
    """Tick until the state's status is no longer RUNNING.

    A tick need not be a step: it may be a rejected trial, or a certificate. With `history_steps`,
    the solver's cap on steps, a `scan` records the report after each step.
    """
    if history_steps is None:
        return jax.lax.while_loop(lambda s: s.report.running, tick, state), None

    def record(state: State, step: Array) -> tuple[State, History]:
        report = (state := run_to_step(tick, state, step)).report
        return state, History(report.value, report.grad_norm, report.counts, report.aux)

    # The extra round never reaches its step, so it runs until the solver gives its verdict.
    state, rows = jax.lax.scan(record, state, jnp.arange(history_steps + 2, dtype=jnp.int32))
    return state, jax.tree.map(lambda column: column[:-1], rows)


def run_to_step(tick: Callable[[State], State], state: State, step: Array | int) -> State:
    """Tick until the state has made this many steps, or has stopped."""
    return jax.lax.while_loop(lambda s: s.report.running & (s.report.steps < step), tick, state)


Carry = TypeVar("Carry")


def when(condition: Array, fn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`fn(carry)` if the condition holds, else `carry`.

    Under `vmap` a plain `cond` always runs both branches; this skips `fn` if no lane wants it.
    """

    def unchanged(carry: Carry) -> Carry:
        return carry

    def by_lane(carry: Carry) -> Carry:
        return jax.lax.cond(condition, fn, unchanged, carry)

    return jax.lax.cond(_in_any_lane(condition), by_lane, unchanged, carry)


@jax.custom_batching.custom_vmap
def _in_any_lane(condition: Array) -> Array:
    return condition


@_in_any_lane.def_vmap
def _in_any_lane_batched(_size: int, _batched: Any, condition: Array) -> tuple[Array, bool]:
    return _in_any_lane(jnp.any(condition)), False


def select(condition: Array, if_true: Carry, if_false: Carry) -> Carry:
    """Choose between two pytrees of the same structure."""
    # A `cond` compiles no kernels, where `where` would compile one for each leaf.
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)
