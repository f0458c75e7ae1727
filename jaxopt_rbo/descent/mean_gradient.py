"""Which entries stay on their kinks when gradients are noisy.

Single batches would kick each entry off its kink again and again, and leave no zero exact. So the
mean of the latest gradients decides, as in Xiao's dual averaging (2010).
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

_WINDOW = 0.1
"""The share of the steps so far that the mean spans."""


class MeanGradient(NamedTuple):
    steps: Array
    mean: Array
    """Without the penalties' part, which jumps."""

    @classmethod
    def start(cls, like: Array) -> MeanGradient:
        return cls(jnp.int32(0), jnp.zeros_like(like))

    def facing(self, x: Chart, gradient: Array) -> tuple[Face, Array, MeanGradient]:
        """`x.facing(gradient)` with the mean's free entries; and the mean with this gradient."""
        assert isinstance(x, Face)
        own = Chart.project(x, x.kinks.slope(x.entries))
        share = 1 / (1 + _WINDOW * self.steps.astype(gradient.dtype))
        mean = self.mean + share * (gradient - own - self.mean)
        face, _ = x.facing(Chart.project(x, mean) + own)
        # On a bound a slope may be infinite, and would stay in the mean for ever.
        kept = MeanGradient(
            optax.safe_increment(self.steps), jnp.where(jnp.isfinite(mean), mean, 0)
        )
        return face, face.project(gradient - own + face.slope), kept
