"""Estimates of `F(x, t) = E f(x + t u)` and its derivatives, in a chart's coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.autodiff import Function, evaluate
from jaxopt_rbo.linalg.dense import divide, matmul
from jaxopt_rbo.linalg.draws import normal
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class Estimate(NamedTuple):
    value: Array
    gradient: Array
    trace: Array
    """That of the Hessian in x, which is `dF/dt` divided by t; NaN unless it was asked for."""


def draw(seed: Array, count: int, x: Chart) -> Array:
    """Rows that are standard normal on the tangent space."""
    size = sum(leaf.size for leaf in x.point)
    return jax.vmap(x.project)(normal(seed, (count, size), x.dtype))


class Differences(eqx.Module):
    """From values alone. The first of its points is x itself.

    A difference that is not finite is left out, so a region of NaN neither attracts nor repels.
    """

    samples: int = eqx.field(static=True)
    antithetic: bool = eqx.field(static=True)
    with_trace: bool = eqx.field(static=True)

    @property
    def count(self) -> int:
        return 1 + self.samples * (2 if self.antithetic or self.with_trace else 1)

    def directions(self, seed: Array, x: Chart) -> Array:
        """The points to evaluate are x moved by t times each of these rows."""
        rows = draw(seed, self.samples if self.antithetic else self.count - 1, x)
        rows = jnp.concatenate([rows, -rows]) if self.antithetic else rows
        return jnp.concatenate([jnp.zeros_like(rows[:1]), rows])

    def estimate(self, directions: Array, values: Array, t: Array, dimension: int) -> Estimate:
        # Subtracting before weighting keeps a large constant in f from swamping the rest.
        (u, v), (first, second) = (jnp.split(a[1:], [self.samples]) for a in (directions, values))
        slopes, bends = first - values[0], second - values[0]
        if self.antithetic:
            slopes, bends = (first - second) / 2, (slopes + bends) / 2
        gradient = _mean(slopes, u)
        trace = _mean(bends, jnp.sum(v**2, 1, keepdims=True) - dimension)[0]
        trace = divide(divide(trace, t), t) if len(v) else jnp.full_like(t, jnp.nan)
        return Estimate(values[1:].mean(), divide(gradient, t), trace)


def _mean(weights: Array, rows: Array) -> Array:
    finite = jnp.isfinite(weights)
    return matmul(jnp.where(finite, weights, 0), rows) / jnp.maximum(finite.sum(), 1).astype(
        rows.dtype
    )


def from_gradients(fn: Function, x: Chart, t: Array, seed: Array, samples: int) -> Estimate:
    """From the gradients at `2 * samples` mirrored points."""
    u = draw(seed, samples, x)

    def at(step: Array) -> tuple[Array, Array]:
        _, there = evaluate(fn, x.moved_to(x.move(step)))
        return there.value, x.mirror(step, there.gradient)

    values, gradients = jax.vmap(at)(t * jnp.concatenate([u, -u]))
    plus, minus = jnp.split(gradients, 2)
    trace = divide(jnp.sum(u * (plus - minus)) / (2 * samples), t)
    return Estimate(values.mean(), x.project(gradients.mean(0)), trace)


def from_closed_form(smoothed: Callable[[Leaves, Array], Array], x: Chart, t: Array) -> Estimate:
    def rate(t: Array) -> Array:
        return jax.jvp(lambda t: smoothed(x.point, t), (t,), (jnp.ones_like(t),))[1]

    _, here = evaluate(lambda point: (smoothed(point, t), None), x)
    first, second = jax.jvp(rate, (t,), (jnp.ones_like(t),))
    # The quotient tends to the second derivative as t vanishes.
    trace = jnp.where(t > jnp.finfo(t.dtype).tiny ** 0.25, divide(first, t), second)
    return Estimate(here.value.astype(t.dtype), here.gradient, trace.astype(t.dtype))
