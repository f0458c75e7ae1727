"""An evolution strategy that first asks whether values repeat, and outlasts their noise if not.

Under noise its step size would shrink until ranks were random, and the best value seen would be
mostly luck. So steps stay wide enough to stand out, and the result is the average of the centres.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.blackbox.gathering import Gathered, Gathering
from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View, spread_of
from jaxopt_rbo.linalg.branching import cond
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.status import Status, first_status

_GENERATIONS_PER_REPEAT = 4
_CONTRAST = 3
"""How many times the noise a generation's values must differ from the centre's."""


class Denoising(NamedTuple):
    inner: Gathering
    batches: Array
    rounding: Array
    """A difference that rounding explains, even beside a value of zero."""
    level: Array
    """The mean value at the centre, when that was last repeated."""
    noise: Array
    """The standard deviation of such repeats; 0 if they agreed."""
    lag: Array
    """The offset of the average from the centre."""
    averaged: Array


class Denoised(Strategy):
    inner: Gathered

    def population(self, size: int) -> int:
        return self.inner.population(size)

    def begin(self, view: View) -> Denoising:
        zero, lag = jnp.zeros((), view.dtype), jnp.zeros(view.size, view.dtype)
        rounding = 4 * view.precision.eps * jnp.where(view.best < jnp.inf, jnp.abs(view.best), 0)
        return Denoising(self.inner.begin(view), jnp.int32(0), rounding, zero, zero, lag, zero)

    def _repeats(self, memory: Denoising, is_last: Array) -> Array:
        is_due = memory.batches % (_GENERATIONS_PER_REPEAT * self.inner.batches + 1) == 0
        return (memory.batches == 0) | ((memory.noise > 0) & (is_due | is_last))

    def ask(self, memory: Denoising, view: View, seed: Array) -> tuple[Array, Denoising]:
        offsets, inner = self.inner.ask(memory.inner, view, seed)
        repeated = jnp.where(view.left == 1, memory.lag, 0)[None]
        offsets = jnp.where(self._repeats(memory, view.left == 1), repeated, offsets)
        return offsets, memory._replace(inner=inner)

    def tell(self, memory: Denoising, view: View, offsets: Array, values: Array) -> Turn:
        def measure() -> Turn:
            finite = values < jnp.inf
            level, noise = jnp.mean(values, where=finite), jnp.std(values, where=finite, ddof=1)
            differ = spread_of(values) > view.precision.noise(level) + memory.rounding
            noise = jnp.where(memory.noise > 0, (memory.noise + noise) / 2, noise)
            new = memory._replace(level=level, noise=jnp.where(differ, noise, memory.noise / 2))
            result = jnp.where(new.noise > 0, level, jnp.nan)
            return Turn(new, jnp.zeros_like(memory.lag), jnp.int32(Status.RUNNING), result=result)

        turn = cond(
            self._repeats(memory, view.left == 0),
            measure,
            lambda: self._evolve(memory, view, offsets, values),
        )
        return turn._replace(memory=turn.memory._replace(batches=memory.batches + 1))

    def _evolve(self, memory: Denoising, view: View, offsets: Array, values: Array) -> Turn:
        turn = self.inner.tell(memory.inner, view, offsets, values)
        inner, is_noisy = turn.memory, memory.noise > 0
        moved, seen = is_noisy & (inner.told == 0), inner.values
        contrast = (
            jnp.sqrt(jnp.mean((seen - memory.level) ** 2, where=seen < jnp.inf)) / memory.noise
        )
        is_narrow = norm(offsets) < view.space.scale * offsets.size**0.5
        old, shape = memory.inner.inner.shape.step_size, inner.inner.shape
        drowned = moved & (contrast < _CONTRAST)
        size = jnp.where(drowned, jnp.where(is_narrow, 1.2, 1) * old, shape.step_size)
        inner = inner._replace(inner=inner.inner._replace(shape=shape._replace(step_size=size)))
        # While the values stand far out of the noise, the newest centre is the best one.
        averaged = jnp.where(contrast < 3 * _CONTRAST, memory.averaged + 1, memory.averaged / 2)
        lag = (memory.lag - turn.move) * averaged / (averaged + 3)
        new = memory._replace(
            inner=inner,
            lag=jnp.where(moved, lag, memory.lag),
            averaged=jnp.where(moved, averaged, memory.averaged),
        )
        goes_on = is_noisy & (turn.status != Status.DIVERGED)
        status = first_status((goes_on, Status.RUNNING), otherwise=turn.status)
        return Turn(new, turn.move, status, result=jnp.full_like(memory.level, jnp.nan))
