"""A Newton-CG step that shortens until it lowers the objective, one trial at a time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.line_search import backtrack
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.cg import CGFlag, CGResult
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class Sample(NamedTuple):
    """A point with the objective's value and gradient norm there."""

    chart: Chart
    value: Array
    grad_norm: Array
    size: Array
    """The norm of the point, or of the start if that is more."""


class DampedStep(NamedTuple):
    base: Sample
    direction: Array
    length: Array
    forecast: Array
    """The change of value that the model expects along the whole direction."""
    escapes: Array
    """Whether the direction leaves along negative or zero curvature, with a guessed length."""
    is_exact: Array
    """Whether CG finished, so that `length` is the distance to the model's minimum."""
    fraction: Array

    @classmethod
    def towards(cls, base: Sample, gradient: Array, solve: CGResult) -> DampedStep:
        """The step that a CG solve of `H d = -gradient` suggests."""
        unit = divide(solve.direction, norm(solve.direction))
        slope = dot(gradient, unit)
        slides = (solve.flag == CGFlag.SINGULAR) & (jnp.abs(slope) > 0.01 * base.grad_norm)
        escapes = (solve.flag == CGFlag.INDEFINITE) | slides
        reach = jnp.where(escapes, jnp.maximum(base.size, 1), 0)
        direction = solve.x + jnp.where(escapes, jnp.where(slope > 0, -reach, reach) * unit, 0)
        forecast = dot(gradient, direction) + jnp.minimum(solve.least_curvature, 0) * reach**2 / 2
        is_exact, whole = solve.flag == CGFlag.SOLVED, jnp.ones_like(slope)
        return cls(base, direction, norm(direction), forecast, escapes, is_exact, whole)

    def unless(self, condition: Array) -> DampedStep:
        """If the condition holds, no step; and that says nothing of how near the minimum is."""
        return self._replace(
            fraction=jnp.where(condition, 0, self.fraction), is_exact=self.is_exact & ~condition
        )

    def trial(self) -> Leaves:
        return self.base.chart.move(jnp.where(self.fraction > 0, self.fraction * self.direction, 0))

    def accepts(self, trial: Sample, precision: Precision) -> Array:
        rise, noise = trial.value - self.base.value, precision.noise(self.base.value)
        descends = rise < 1e-4 * self.fraction * self.forecast - noise
        # The last steps change the value by less than its rounding, so the gradient judges them.
        short = self.fraction * self.length <= precision.step**0.5 * self.base.size
        polishes = (rise <= noise) | (short & (trial.grad_norm < self.base.grad_norm / 2))
        finite = jnp.isfinite(trial.value) & jnp.isfinite(trial.grad_norm)
        return finite & ((self.fraction == 0) | descends | (polishes & ~self.escapes))

    def shorten(self, trial: Sample, precision: Precision) -> DampedStep:
        """The step to try after a rejection; none at all once rounding would hide its effect."""
        rise = trial.value - self.base.value
        fraction = self.fraction * backtrack(rise, self.fraction * self.forecast)
        # A nearly flat objective gives Newton steps too long for backtracking to bring home.
        fraction = jnp.minimum(fraction, 4 * jnp.maximum(self.base.size, 1) / self.length)
        visible = (-fraction * self.forecast > precision.noise(self.base.value)) & jnp.any(
            self.base.chart.rounded(fraction * self.direction) != 0
        )
        return self._replace(fraction=jnp.where(visible, fraction, 0))
