"""When a run on noisy gradients has gone as far as their noise lets it.

The second half of the steps so far is a window, cut into equal blocks. Once x only wanders, the
blocks' mean gradients scatter about zero. While it still moves, they agree. Each coordinate is
compared with itself alone, so no unit matters.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.dense import divide, dot
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart

_BLOCKS = 16
_SHORTEST_BLOCK = 16
"""Shorter ones would show no drift only for want of data."""
_FALSE_ALARMS = 0.01
"""How often a run that has settled is taken for one that moves."""
_NEGLIGIBLE = 3e-4
"""A run may stop once the error of its mean x costs this share of the value's own scatter."""
_SLIGHT = 0.1
"""A drift that gains this share of that scatter in half a run leads nowhere."""
_SWING = 0.05
"""The blocks' values may scatter by this share of the greatest value."""
_MOST_WATCHED = 2**16


def watched(vector: Array, most: int = _MOST_WATCHED) -> Array:
    """Evenly spaced entries, which stand for all."""
    return vector[:: -(-len(vector) // most)]


class Series(NamedTuple):
    """The statistics of a signal's block means, by Welford's recurrence."""

    block: Array
    """The sum over the open block."""
    mean: Array
    spread: Array
    """The root of the summed squared deviations."""
    peak: Array
    """The greatest size at the start of the run or at the end of any block."""

    @classmethod
    def like(cls, signal: Array) -> Series:
        return cls(*[jnp.zeros_like(signal)] * 4)

    def closed(self, signal: Array, length: Array, count: Array) -> Series:
        """At the end of the `count`-th block of a window."""
        gap = self.block / length - self.mean
        spread = jnp.where(count > 1, jnp.hypot(self.spread, gap * jnp.sqrt(1 - 1 / count)), 0)
        mean = jnp.where(count > 1, self.mean + gap / count, self.block / length)
        return Series(jnp.zeros_like(gap), mean, spread, jnp.maximum(self.peak, jnp.abs(signal)))

    @property
    def deviation(self) -> Array:
        """The standard deviation of the blocks."""
        return self.spread / _BLOCKS**0.5

    @property
    def error(self) -> Array:
        """The standard error of the mean."""
        return self.spread / _BLOCKS

    def agreement(self, oracle: Oracle) -> Array:
        """The mean's share of the blocks' squares, from 0 to 1; and 0 where it has died away."""
        share = divide(self.mean, jnp.hypot(self.mean, self.deviation)) ** 2
        return jnp.where(self.is_alive(oracle), share, 0)

    def is_alive(self, oracle: Oracle) -> Array:
        size = jnp.hypot(self.mean, self.spread)
        return size > oracle.precision.gradient / 10 * self.peak


class Window(NamedTuple):
    halvings: Array
    """The window ends at `max_steps >> halvings`."""
    series: dict[str, Series]
    scatter: dict[str, Series]
    """Of single steps, one from each block."""
    mean_x: Array
    earlier: dict[str, Array]
    """The series' means over the window before."""
    earlier_gain: Array
    is_calm: Array
    """Whether the last whole window showed no drift of x."""
    outcome: Array
    """The status by that window."""

    @property
    def value_scatter(self) -> Array:
        return self.scatter["value"].deviation

    def total(self, slopes: Array, lengths: Array) -> Array:
        """The change of value over all entries, from the watched ones."""
        return dot(slopes, lengths) * (self.mean_x.size / lengths.size)


class Settling(Termination):
    """Ends a noisy run SETTLED, at the mean of its last window.

    Attributes:
        exact: the rule for `tol`, which also evaluates the last point on all the batches.
        may_stop: whether settling is a reason to stop before `max_steps`.
        is_paced: whether all entries of x take steps of like size. Only then does a slight gain
            show that a drift leads nowhere, and not that its steps are too short.
    """

    exact: Termination
    may_stop: bool = eqx.field(static=True)
    is_paced: bool = eqx.field(static=True, default=False)

    reviews = True

    def signals(self, state: State) -> dict[str, Array]:
        x = state.x.flatten(state.x.point)
        return {"value": state.value, "gradient": watched(state.gradient), "x": watched(x)}

    def judge(self, oracle: Oracle, state: State, window: Window) -> Array:
        """The status of a run that would end with this window."""
        # A weight whose best value is infinite drifts for ever, and gains ever less.
        gain = _gain(state, window)
        most = jnp.minimum(_SLIGHT * window.value_scatter, 2 * window.earlier_gain)
        is_slight = self.is_paced & (gain <= most)
        # Wide swings of x have a mean gradient of zero too, but they show in the value.
        value = window.series["value"]
        swings = value.deviation > jnp.maximum(window.value_scatter / 2, _SWING * value.peak)
        settled = (window.is_calm | is_slight) & ~swings
        return first_status((settled, Status.SETTLED), otherwise=Status.MAX_STEPS)

    def begin(self, oracle: Oracle, state: State) -> State:
        state = self.exact.begin(oracle, state)
        series = {name: Series.like(signal) for name, signal in self.signals(state).items()}
        scatter = {name: series[name] for name in ("value", "gradient")}
        halvings = jnp.maximum(31 - jax.lax.clz(_block_length(state, 0) // _SHORTEST_BLOCK), 0)
        mean_x, spent = jnp.zeros_like(state.gradient), jnp.int32(Status.MAX_STEPS)
        window = Window(
            halvings,
            series,
            scatter,
            mean_x,
            _means(series),
            jnp.zeros_like(state.value),
            jnp.bool_(False),
            spent,
        )
        return state._replace(record=window)

    def check(self, oracle: Oracle, state: State) -> State:
        window, signals = state.record, self.signals(state)
        length = _block_length(state, window.halvings)
        age = state.steps - (state.max_steps >> window.halvings) + _BLOCKS * length
        inside = (age > 0) & (length >= _SHORTEST_BLOCK)

        def added(series: Series, signal: Array) -> Series:
            peak = jnp.where(state.steps == 0, jnp.abs(signal), series.peak)
            return series._replace(block=series.block + jnp.where(inside, signal, 0), peak=peak)

        x, share = state.x.flatten(state.x.point), 1 / jnp.maximum(age, 1).astype(oracle.dtype)
        window = window._replace(
            series={name: added(window.series[name], signals[name]) for name in signals},
            mean_x=jnp.where(age > 1, window.mean_x + share * (x - window.mean_x), x),
        )

        def close(carry: tuple[Window, Array]) -> tuple[Window, Array]:
            steps, count = (a.astype(oracle.dtype) for a in (length, age // jnp.maximum(length, 1)))
            series = {k: s.closed(signals[k], steps, count) for k, s in window.series.items()}
            scatter = {
                k: s._replace(block=signals[k]).closed(signals[k], jnp.ones_like(steps), count)
                for k, s in window.scatter.items()
            }
            closed = window._replace(series=series, scatter=scatter)
            return when(count == _BLOCKS, conclude, (closed, carry[1]))

        def conclude(carry: tuple[Window, Array]) -> tuple[Window, Array]:
            window = carry[0]._replace(is_calm=_is_calm(oracle, state.x, carry[0]))
            was_calm, means = carry[0].is_calm, _means(window.series)
            outcome = self.judge(oracle, state, window)
            stops = was_calm & window.is_calm & (outcome == Status.SETTLED)
            stops &= _is_precise(oracle, window, length) & self.may_stop
            halvings = jnp.maximum(window.halvings - 1, 0)
            return window._replace(
                halvings=halvings,
                earlier=means,
                earlier_gain=_gain(state, window),
                outcome=outcome,
            ), stops

        ends_block = inside & (age % jnp.maximum(length, 1) == 0)
        window, stops = when(ends_block, close, (window, jnp.bool_(False)))
        status = self.exact.check(oracle, state).status
        # To the exact rule, a run that has settled is one whose steps are spent.
        status = first_status((stops, Status.MAX_STEPS), otherwise=status)
        return state._replace(status=status, record=window)

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, None]:
        return self.exact.is_done(oracle, state)

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        def at_mean(state: State) -> State:
            x = state.x
            rows = zip(x.manifolds, x.point, x.parts(window.mean_x), strict=True)
            step = x.coordinates([m.project(point, mean - point) for m, point, mean in rows])
            return state._replace(x=x.moved_to(x.move(step)))

        window = state.record
        ended = (state.status == Status.MAX_STEPS) | (state.limit == Status.MAX_STEPS)
        is_steady = ended & (window.is_calm | (window.outcome == Status.SETTLED))
        value = jnp.where(is_steady, window.series["value"].mean, state.value)
        state = state._replace(here=state.here.with_value(value))
        state = self.exact.review(solver, oracle, when(ended & window.is_calm, at_mean, state))
        status = jnp.where(state.status == Status.MAX_STEPS, window.outcome, state.status)
        return state._replace(status=status)


def _means(series: dict[str, Series]) -> dict[str, Array]:
    return {name: one.mean for name, one in series.items()}


def _block_length(state: State, halvings: Array | int) -> Array:
    return (state.max_steps >> halvings) // (2 * _BLOCKS)


def _gain(state: State, window: Window) -> Array:
    """What the drift of x over the window was worth, to first order."""
    way = 2 * (watched(state.x.flatten(state.x.point)) - window.series["x"].mean)
    return window.total(jnp.abs(window.series["gradient"].mean), jnp.abs(way))


def _is_calm(oracle: Oracle, x: Chart, window: Window) -> Array:
    gradient = window.series["gradient"]
    if gradient.mean.size == window.mean_x.size:
        # Tangent vectors at scattered points have a mean that leans out of a curved manifold.
        gradient = gradient._replace(mean=x.project(gradient.mean))
    # Among Gaussian blocks, an agreement above r has a chance of about (1 - r)^((blocks - 1) / 2).
    agreement = gradient.agreement(oracle)
    return agreement.max() <= 1 - (_FALSE_ALARMS / agreement.size) ** (2 / (_BLOCKS - 1))


def _is_precise(oracle: Oracle, window: Window, length: Array) -> Array:
    """Whether the mean x is so sharp that more steps would not show in the value."""
    gradient, x = window.series["gradient"], window.series["x"]
    # The steps cancel the noise that they meet, so the blocks' own error is too small.
    single = window.scatter["gradient"].error / jnp.sqrt(length.astype(x.mean.dtype))
    noise = jnp.where(gradient.is_alive(oracle), jnp.maximum(single, gradient.error), 0)
    # On a plateau x wanders slowly, and only the windows' means show how far.
    doubt = jnp.maximum(x.error, jnp.abs(x.mean - window.earlier["x"]))
    return window.total(noise, doubt) / 2 <= _NEGLIGIBLE * window.value_scatter
