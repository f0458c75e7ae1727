"""The stage of homotopy in the default search."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View
from jaxopt_rbo.homotopy.estimators import draw
from jaxopt_rbo.linalg.dense import divide, dot, matmul, norm
from jaxopt_rbo.loop.status import Status, first_status

_SETTLING = 0.25
"""The share of a stage that its mean leaves out, since the centre is still on its way."""


class Averaging(NamedTuple):
    width: Array
    length: Array
    steps: Array
    lag: Array
    """The offset of the iterates' weighted mean from the centre."""
    fit: Array
    """Running sums whose quotient is the mean curvature."""


class AveragedStage(Strategy):
    """One wide stage of homotopy, for the default search. Its result is the mean iterate.

    Ripples are noise to the estimate, of a size that does not grow with t, so the widest samples
    locate a bowl best. Averaging removes that noise at the best rate, whatever the step size.
    """

    count: int = eqx.field(static=True)

    def population(self, size: int) -> int:
        return self.count

    def begin(self, view: View) -> Averaging:
        zero = jnp.zeros((), view.dtype)
        lag, fit = jnp.zeros(view.size, view.dtype), jnp.zeros(2, view.dtype)
        return Averaging(view.space.scale, view.left.astype(view.dtype), zero, lag, fit)

    def ask(self, memory: Averaging, view: View, seed: Array) -> tuple[Array, Averaging]:
        offsets = memory.width * draw(seed, self.count // 2, view.centre)
        return jnp.concatenate([offsets, -offsets]), memory

    def tell(self, memory: Averaging, view: View, offsets: Array, values: Array) -> Turn:
        width, length, steps, lag, fit = memory
        worst = jnp.max(jnp.where(values < jnp.inf, values, values.min()))
        values = jnp.where(worst < jnp.inf, jnp.minimum(values, worst), 0)
        if view.space.boxes is not None:
            values, fit = _as_if_unbounded(view, offsets, values, fit)
        plus, minus = jnp.split(values, 2)
        pairs, done = len(plus), (steps + 1) / length
        slopes = divide(plus - minus, norm(plus - minus)) * pairs**0.5
        # Steps fall as 1 / time. Each time that grows e-fold, they can cover twice the distance at
        # which the solution is expected, which is a width in every entry.
        rate = 2 * view.size**0.5 / (pairs * (steps + 1))
        step = -jnp.minimum(rate, 0.5 / pairs) * matmul(slopes, offsets[:pairs])
        if view.space.boxes is not None:
            # Near a bound both points of a pair land on one side, and say little.
            step = jnp.where(steps == 0, view.space.clearing(view.centre, width), step)
        weight = jnp.where(done < _SETTLING, 1, 1 / ((done - _SETTLING) * length + 1))
        lag = (1 - weight) * (lag - step)
        status = first_status((done >= 1, Status.BUDGET_SPENT), otherwise=Status.RUNNING)
        return Turn(
            Averaging(width, length, steps + 1, lag, fit),
            step + jnp.where(done >= 1, lag, 0),
            status,
        )


def _as_if_unbounded(view: View, offsets: Array, values: Array, fit: Array) -> tuple[Array, Array]:
    """The values less a fitted round bowl, and the fit.

    A bound turns only one point of a pair. That point lies nearer, so on any bowl it is lower, and
    would draw the centre to the bound.
    """
    turned = jax.vmap(view.space.bounded, (None, 0))(view.centre, offsets)
    squares = jnp.sum((turned / view.space.scale) ** 2, 1)
    spread, rise = ((a - a.mean()).reshape(2, -1).sum(0) for a in (squares, values))
    fit += jnp.stack([dot(spread, rise), dot(spread, spread)])
    return values - jnp.maximum(divide(fit[0], fit[1]), 0) * squares, fit
