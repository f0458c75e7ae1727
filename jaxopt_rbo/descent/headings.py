"""The directions that a line search can follow. Each is made from recent steps, as `Pairs`."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.loop.solution import MinimizeCounts
from jaxopt_rbo.manifolds.chart import Chart


class Heading(eqx.Module):
    """A rule for the next direction, scaled so that a step size of 1 is the first to try."""

    flatness: ClassVar[float | None] = None
    """If set, the search goes on until the slope's magnitude has fallen by this factor."""
    window: ClassVar[int] = 1
    """A step must improve on the worst of this many recent values."""
    is_quasi_newton: ClassVar[bool] = False
    """Whether a direction's length estimates the way to the minimum."""

    def memory_size(self, size: int) -> int:
        # A pair costs passes over the point, which a cheap objective of large size notices.
        return min(30, 3 * size + 2) if size <= 256 else 10 if size <= 4096 else 5

    def empty_metric(self, size: int, dtype: jnp.dtype) -> PyTree:
        """What the heading learns besides pairs, before any step."""
        return None

    def survey(
        self,
        objective: Objective,
        x: Chart,
        gradient: Array,
        wanted: Array,
        known: tuple[PyTree, Pairs, MinimizeCounts],
    ) -> tuple[PyTree, Pairs, MinimizeCounts]:
        """The metric, the pairs and the counts after a look at a new point, if that is wanted."""
        return known

    @abc.abstractmethod
    def direction(self, pairs: Pairs, gradient: Array, length: Array, metric: PyTree) -> Array:
        """With no curvature known, the direction has this `length`."""


class QuasiNewton(Heading):
    pairs: int | None = eqx.field(static=True)

    is_quasi_newton = True

    def memory_size(self, size: int) -> int:
        return self.pairs or super().memory_size(size)

    def direction(self, pairs: Pairs, gradient: Array, length: Array, metric: PyTree) -> Array:
        return pairs.direction(gradient, length)


class Steepest(Heading):
    def direction(self, pairs: Pairs, gradient: Array, length: Array, metric: PyTree) -> Array:
        return -_or_length(pairs.scale, gradient, length) * gradient


class BarzilaiBorwein(Heading):
    window = 10

    def direction(self, pairs: Pairs, gradient: Array, length: Array, metric: PyTree) -> Array:
        long, short = _inverse_curvature(pairs), pairs.scale
        rate = jnp.where((pairs.pushed == 0) | (short < long / 2), short, long)
        return -_or_length(rate, gradient, length) * gradient


class Conjugate(Heading):
    flatness = 0.1

    def direction(self, pairs: Pairs, gradient: Array, length: Array, metric: PyTree) -> Array:
        # A pair's step and change have a dot product of 1, so this is Hestenes and Stiefel's beta.
        step, change = pairs.newest()
        beta = jnp.where(pairs.pushed > 0, jnp.maximum(dot(gradient, change), 0), 0)
        heading = beta * step - gradient
        unit, grad_norm = divide(heading, norm(heading)), norm(gradient)
        descends = dot(unit, gradient) < -1e-3 * grad_norm
        unit = jnp.where(descends, unit, -divide(gradient, grad_norm))
        rate = jnp.where(pairs.pushed > 0, _inverse_curvature(pairs), pairs.scale)
        return -_or_length(rate, gradient, length) * dot(unit, gradient) * unit


def _inverse_curvature(pairs: Pairs) -> Array:
    step, _ = pairs.newest()
    return dot(step, step)


def _or_length(rate: Array, gradient: Array, length: Array) -> Array:
    return jnp.where(rate > 0, rate, divide(length, norm(gradient)))
