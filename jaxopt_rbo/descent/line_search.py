"""A Wolfe search, one trial at a time, so that its caller evaluates the objective once."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_DECREASE, _CURVATURE = 1e-4, 0.9
_GROWTH = 4.0
_FOLDED, _UNEVEN = 0.3, 0.75
_TRIALS_TO_FLATTEN = 6


class LineSearch(NamedTuple):
    """A bracket [low, high] around the next step size to try."""

    step_size: Array
    low: Array
    high: Array
    trials: Array

    @classmethod
    def start(cls, step_size: Array) -> "LineSearch":
        zero = jnp.zeros_like(step_size)
        return cls(step_size, zero, zero + jnp.inf, jnp.int32(0))

    def judge(
        self,
        start: tuple[Array, Array],
        trial: tuple[Array, Array],
        noise: Array,
        longest: Array,
        flatness: float | None = None,
        allowance: Array | float = 0.0,
    ) -> tuple[Array, "LineSearch"]:
        """Whether to accept the trial, and the search to go on with if not.

        Args:
            start: the value and the slope at step size zero.
            trial: the same at `step_size`. A value of NaN rejects the trial.
            noise: values closer than this cannot be told apart, so the slope decides.
            longest: a step size from which on a steep slope is no reason to go further.
            flatness: if given, the slope's magnitude must fall by this factor, as in the strong
                Wolfe condition, and trials aim at its zero.
            allowance: how far the value may rise.
        """
        (value0, slope0), (value, slope) = start, trial
        size, rise = self.step_size, value - value0
        falls = rise <= _DECREASE * size * slope0 + allowance
        hidden = jnp.abs(rise) <= noise
        rise = jnp.where(hidden, size * (slope0 + slope) / 2, rise)
        decreased = jnp.where(
            hidden, rise <= (1 - _CURVATURE) / 2 * size * slope0 + allowance, falls
        )
        # Steep at both ends, a path that fell much less than that has a bump, or has folded back as
        # the retractions of SPD and Positive do. Going further would seek its worst point.
        steep, share = (slope < _CURVATURE * slope0) & (size < longest), rise / (size * slope0)
        decreased &= ~(steep & (share < _FOLDED))
        bracketed = (self.trials >= _TRIALS_TO_FLATTEN) & (self.high < jnp.inf)
        far_enough = (size >= longest) | bracketed | (steep & (share < _UNEVEN))
        flat, short = slope >= _CURVATURE * slope0, decreased
        if flatness is not None:
            flat, short = jnp.abs(slope) <= -flatness * slope0, decreased & (slope < 0)

        low, high = jnp.where(short, size, self.low), jnp.where(short, self.high, size)
        between = jnp.where(high < jnp.inf, jnp.sqrt(low) * jnp.sqrt(high), _GROWTH * low)
        next_size = jnp.where(low > 0, between, size * backtrack(rise, size * slope0))
        if flatness is not None:
            secant = size * slope0 / (slope0 - slope)
            inside = (secant > jnp.maximum(1.05 * low, size / 100)) & (
                secant < jnp.minimum(high / 1.05, 100 * size)
            )
            next_size = jnp.where(inside & jnp.isfinite(rise), secant, next_size)
        return decreased & (flat | far_enough), LineSearch(next_size, low, high, self.trials + 1)


def backtrack(rise: Array, forecast: Array) -> Array:
    """The fraction of a rejected step to try next: the minimum of a parabola, within bounds.

    Args:
        rise: how the value changed over the step; NaN if it could not be computed.
        forecast: how its initial slope said that it would.
    """
    fraction = forecast / (2 * (forecast - rise))
    return jnp.where(jnp.isfinite(rise) & (fraction > 0), jnp.clip(fraction, 0.1, 0.5), 0.2)
