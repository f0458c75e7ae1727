"""Bounds and log scales, as changes of variables that every strategy can ignore."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import beside


class Box(NamedTuple):
    """A map from all reals onto [low, high]: the identity inside, and a mirror beyond.

    A parabola within `margin` of each bound joins the two, so a minimum on the boundary becomes a
    smooth one. Hansen's pycma treats bounds in the same way.
    """

    low: Array
    high: Array
    margin: Array

    @classmethod
    def of(cls, low: Array, high: Array, scale: Array) -> Box:
        return cls(low, high, jnp.minimum((high - low) / 20, scale / 5))

    def inward(self, y: Array) -> Array:
        low, high, margin = (beside(a, y) for a in self)
        left, right = low - margin, high + margin
        width = right - left
        between = left + jnp.abs(jnp.mod(y - right, 2 * width) - width)
        mirrored = jnp.where(y < left, 2 * left - y, 2 * right - y)
        y = jnp.where((y >= left) & (y <= right), y, jnp.where(width < jnp.inf, between, mirrored))
        x = jnp.where(y < low + margin, low + (y - left) ** 2 / (4 * margin), y)
        x = jnp.where(y > high - margin, high - (right - y) ** 2 / (4 * margin), x)
        # These ignore NaN, so that even a run that has overflowed stays inside.
        return jnp.fmin(jnp.fmax(x, low), high)

    def outward(self, x: Array) -> Array:
        """The nearest y that `inward` takes to x."""
        low, high, margin = self
        y = jnp.where(x < low + margin, low - margin + 2 * jnp.sqrt(margin * (x - low)), x)
        return jnp.where(x > high - margin, high + margin - 2 * jnp.sqrt(margin * (high - x)), y)

    def clear(self, y: Array, distance: Array) -> Array:
        """The nearest point that is this far inside, or else the middle."""
        distance = jnp.minimum(distance, (self.high - self.low) / 2)
        return jnp.clip(self.inward(y), self.low + distance, self.high - distance)


class Logarithms(NamedTuple):
    """A map that takes the exponential of the chosen entries, and keeps them within bounds."""

    chosen: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, chosen: Array, low: Array, high: Array) -> Logarithms:
        return cls(chosen != 0, jnp.where(chosen != 0, jnp.maximum(low, 0), low), high)

    def inward(self, y: Array) -> Array:
        chosen, low, high = (beside(a, y) for a in self)
        limits = jnp.finfo(y.dtype)
        return jnp.where(
            chosen, jnp.clip(jnp.clip(jnp.exp(y), limits.tiny, limits.max), low, high), y
        )

    def outward(self, x: Array) -> Array:
        return jnp.where(self.chosen, jnp.log(jnp.where(self.chosen, jnp.maximum(x, 0), 1)), x)
