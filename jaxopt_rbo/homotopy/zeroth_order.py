"""Homotopy from values alone, as a strategy of `rbo.search`."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.blackbox.strategy import ENDLESS, Strategy, Turn, View
from jaxopt_rbo.homotopy.estimators import Differences
from jaxopt_rbo.homotopy.schedules import USUAL_DECAY, Continuation, Stage
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.loop.status import Status, first_status

_TIES = 20


class _ValueMemory(NamedTuple):
    stage: Stage
    decay: Array
    ties: Array
    """Batches in a row, at the floor of t, that showed no difference."""


class ZerothOrder(Strategy):
    """See `zo_slgh`."""

    continuation: Continuation
    differences: Differences
    keeps_last: bool = eqx.field(static=True)

    def population(self, size: int) -> int:
        return self.differences.count

    def preferred(self, values: Array, best: Array) -> tuple[Array, Array]:
        if self.keeps_last:
            return jnp.int32(0), values[0] < jnp.inf
        return super().preferred(values, best)

    def _floor(self, view: View) -> Array:
        """Below this, rounding would swamp the differences of a problem of unit size."""
        if (given := self.continuation.floor) is not None:
            return given.astype(view.dtype)
        power = 1 / 4 if self.differences.with_trace else 1 / 3
        return view.precision.eps**power * jnp.minimum(view.space.scale, 1)

    def begin(self, view: View) -> _ValueMemory:
        t = view.space.scale
        fall = jnp.clip(self._floor(view) / t, view.precision.eps, 1)
        fitted = fall ** (1 / jnp.maximum(view.left, 1).astype(t.dtype))
        decay = jnp.where(view.left < ENDLESS, fitted, USUAL_DECAY)
        return _ValueMemory(
            self.continuation.start(view.space.layout, view.centre, t), decay, jnp.int32(0)
        )

    def ask(self, memory: _ValueMemory, view: View, seed: Array) -> tuple[Array, _ValueMemory]:
        return memory.stage.t * self.differences.directions(seed, view.centre), memory

    def tell(self, memory: _ValueMemory, view: View, offsets: Array, values: Array) -> Turn:
        (stage, decay, ties), floor = memory, self._floor(view)
        found = self.differences.estimate(
            divide(offsets, stage.t), values, stage.t, view.centre.dimension
        )
        step, new = self.continuation.step(
            stage, view.space.layout, view.centre, found, floor, decay
        )
        ties = jnp.where((values == values[0]).all() & (new.t == stage.t), ties + 1, 0)
        runaway = ~(norm(step) < view.space.scale / view.precision.eps**2)
        hidden = view.reach(offsets) <= view.precision.eps ** (1 / 3)
        status = first_status(
            (runaway, Status.DIVERGED),
            (ties < _TIES, Status.RUNNING),
            (values[0] == jnp.inf, Status.NON_FINITE),
            (hidden, Status.PRECISION_LIMIT),
            otherwise=Status.STALLED,
        )
        return Turn(_ValueMemory(new, decay, ties), jnp.where(runaway, 0, step), status)
