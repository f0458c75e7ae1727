"""A step size that falls only once noise is all that moves the iterates, and says when to stop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.dense import dot

_FASTEST = 0.3
_SHORTEST_WINDOW, _RELAXATIONS = 10, 3
_DRIFT_MARGIN = 10


class Pace(NamedTuple):
    """Natural gradients, summed over a window in which the iterates can forget their start.

    Around a fixed point later gradients undo earlier ones, so the sum is shorter than that of
    independent noise. If it is longer, the run is still drifting.
    """

    rate: Array
    total: Array
    squares: Array
    steps: Array
    gap: Array
    """How far below its best the last window left the ELBO, by estimate, in nats."""

    @classmethod
    def start(cls, size: int, dtype: DTypeLike) -> Pace:
        zero = jnp.zeros((), dtype)
        return cls(zero + _FASTEST, jnp.zeros(size, dtype), zero, zero, zero + jnp.inf)

    def after(self, gradient: Array, tol: Array) -> Pace:
        total, steps = self.total + gradient, self.steps + 1
        squares, length = self.squares + dot(gradient, gradient), dot(total, total)
        drifts = length > 1.2 * squares
        # A step size r holds the iterates at a divergence of r / 4 times the noise's variance.
        gap = self.rate * squares / steps / 4
        gap += jnp.where(drifts, _DRIFT_MARGIN * (length - squares) / steps**2, 0)
        change = jnp.where(
            drifts, jnp.where(length > 4 * squares, 2, 1), jnp.where(gap > tol, 0.5, 1)
        )
        rate = jnp.minimum(self.rate * change, _FASTEST).astype(gap.dtype)
        return select(
            steps >= jnp.maximum(_RELAXATIONS / self.rate, _SHORTEST_WINDOW),
            Pace(rate, jnp.zeros_like(total), 0 * steps, 0 * steps, gap),
            Pace(self.rate, total, squares, steps, self.gap),
        )


class Trend(NamedTuple):
    """Two running means of the ELBO. They show a climb too slow for any one window."""

    recent: Array
    earlier: Array
    steps: Array

    @classmethod
    def start(cls, dtype: DTypeLike) -> Trend:
        return cls(*[jnp.zeros((), dtype)] * 3)

    def after(self, elbo: Array) -> Trend:
        def mean(old: Array, power: int) -> Array:
            return old + power / (self.steps + power) * (elbo - old)

        return Trend(mean(self.recent, 8), mean(self.earlier, 3), self.steps + 1)

    @property
    def rise(self) -> Array:
        """About what the last eighth of the steps has gained."""
        return self.recent - self.earlier
