"""Line searches, one trial at a time, so that the solver compiles the objective only once."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

_GROWTH = 4.0
_FOLDED, _UNEVEN = 0.3, 0.75
_TRIALS_TO_FLATTEN = 6


class Bracket(NamedTuple):
    """The step size to try, between one that was too short and one that was too long."""

    step_size: Array
    low: Array
    """0 until a trial has been too short."""
    high: Array
    """Infinite until a trial has been too long."""
    trials: Array
    """The trials that this search has rejected."""

    @classmethod
    def start(cls, dtype: jnp.dtype) -> Bracket:
        zero = jnp.zeros((), dtype)
        return cls(zero + 1, zero, zero + jnp.inf, jnp.int32(0))


class Trial(NamedTuple):
    """What a trial step has shown. Slopes are for the whole step, so they are changes of value.

    Attributes:
        rise: the change of value; NaN if the trial could not be evaluated.
        start_slope: the change that the gradient at the start foretold, which is negative.
        end_slope: the same by the gradient at the trial.
        hidden: whether rounding hides the change, so that `rise` is the mean of the two slopes.
        allowance: how far a non-monotone method lets the value rise.
        may_grow: whether a longer step is allowed.
    """

    rise: Array
    start_slope: Array
    end_slope: Array
    hidden: Array
    allowance: Array
    may_grow: Array


class LineSearch(eqx.Module):
    """A rule for the step size. Each search starts at 1."""

    @abc.abstractmethod
    def step(self, bracket: Bracket, trial: Trial) -> tuple[Array, Bracket]:
        """Whether to accept the trial, and the bracket to go on with if not."""


class Wolfe(LineSearch):
    """The Wolfe conditions.

    Args:
        c1: the share of the foretold decrease that a step must achieve.
        c2: the factor by which the slope must flatten.
        strong: whether that holds for the slope's magnitude. Trials then aim at its zero.
    """

    c1: float = 1e-4
    c2: float = 0.9
    strong: bool = False

    def step(self, bracket: Bracket, trial: Trial) -> tuple[Array, Bracket]:
        size, low, high, trials = bracket
        rise, slope0, slope = trial[:3]
        # A mean of slopes is negative up to twice the way to the minimum, so ask more of it.
        share = jnp.where(trial.hidden, slope0 / 20, self.c1 * slope0)
        # Steep at both ends, a path that fell much less than that has a bump, or has folded back as
        # the retractions of SPD and Positive do. Going further would seek its worst point.
        steep = (slope < 0.9 * slope0) & trial.may_grow
        decreased = (rise <= share + trial.allowance) & ~(steep & (rise / slope0 < _FOLDED))
        bracketed = (trials >= _TRIALS_TO_FLATTEN) & (high < jnp.inf)
        far_enough = ~trial.may_grow | bracketed | (steep & (rise / slope0 < _UNEVEN))
        flat = jnp.abs(slope) <= -self.c2 * slope0 if self.strong else slope >= self.c2 * slope0
        short = decreased & (slope < 0) if self.strong else decreased

        low, high = jnp.where(short, size, low), jnp.where(short, high, size)
        between = jnp.where(high < jnp.inf, jnp.sqrt(low) * jnp.sqrt(high), _GROWTH * low)
        # After several cuts the step is of the wrong scale, and no parabola fits.
        cut = jnp.where(trials < _TRIALS_TO_FLATTEN, backtrack(rise, slope0), 0.1)
        next_size = jnp.where(low > 0, between, size * cut)
        if self.strong:
            secant = size * slope0 / (slope0 - slope)
            above, below = jnp.maximum(1.05 * low, size / 100), jnp.minimum(high / 1.05, 100 * size)
            inside = (secant > above) & (secant < below) & jnp.isfinite(rise)
            next_size = jnp.where(inside, secant, next_size)
        return decreased & (flat | far_enough), Bracket(next_size, low, high, trials)


def backtrack(rise: Array, forecast: Array) -> Array:
    """The fraction of a rejected step to try next: the minimum of a parabola, within bounds.

    Args:
        rise: how the value changed over the step; NaN if it could not be computed.
        forecast: how its initial slope said that it would.
    """
    fraction = forecast / (2 * (forecast - rise))
    return jnp.where(jnp.isfinite(rise) & (fraction > 0), jnp.clip(fraction, 0.1, 0.5), 0.2)
