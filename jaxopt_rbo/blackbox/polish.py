"""L-BFGS from values alone: central differences, then a whole batch along the direction."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.blackbox.strategy import NOTHING, Strategy, Turn, View
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.linalg.branching import cond
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.loop.status import Status, first_status

_SHRINK, _FAILURES = 1e-3, 3
_TINY, _CRAWLS = 3e-3, 3
_ZOOM = 30
"""Probes that rise a thousand times above rounding still show when they are this much closer."""


class Polishing(NamedTuple):
    pairs: Pairs
    cursor: Array
    """The next coordinate to probe. Past the last, the batch is a line search."""
    slopes: Array
    """The gradient so far, padded to whole batches."""
    gradient: Array
    """That of the previous point."""
    step: Array
    """The last step taken, until the gradient is complete; then the next to try."""
    gain: Array
    """The last line search's decrease."""
    failures: Array
    first_slope: Array
    least_slope: Array
    crawled: Array
    """Tiny steps in a row that did not lower the gradient, as at a kink or among fine ripples."""
    zero: Array
    """The share of the scale that spaces the probes of an entry near zero."""
    extremes: Array
    """The least and the greatest value among the last gradient's probes."""


class Polish(Strategy):
    count: int = eqx.field(static=True)

    def population(self, size: int) -> int:
        return self.count

    @property
    def _sizes(self) -> np.ndarray:
        """Step sizes: 0, and the rest densest around 1."""
        spread = np.sinh(np.linspace(-2.4, 1.5, self.count - 1))
        spread[np.abs(spread).argmin()] = 0
        return np.append(0, np.exp(spread))

    def begin(self, view: View) -> Polishing:
        size, dtype, zero = view.size, view.dtype, jnp.zeros((), view.dtype)
        # A gradient costs 2p evaluations, so keep as many pairs as can help.
        pairs = Pairs.empty(max(5, min(3 * size, 120, 2**20 // size)), size, dtype)
        slopes, nothing = jnp.zeros(size + self.count // 2, dtype), jnp.zeros(size, dtype)
        return Polishing(
            pairs,
            jnp.int32(0),
            slopes,
            nothing,
            nothing,
            zero + jnp.inf,
            jnp.int32(0),
            zero,
            zero + jnp.inf,
            jnp.int32(0),
            # Only a first guess: a wide scale must not make the differences coarse.
            jnp.minimum(1 / view.space.scale, 1),
            jnp.zeros(2, dtype),
        )

    def ask(self, memory: Polishing, view: View, seed: Array) -> tuple[Array, Polishing]:
        probed = memory.cursor + jnp.arange(self.count // 2, dtype=jnp.int32)
        probes = (
            jax.nn.one_hot(probed, view.size, dtype=view.dtype) * _spacing(view, memory.zero)[None]
        )
        line = jnp.asarray(self._sizes, view.dtype)[:, None] * memory.step[None]
        return jnp.where(
            memory.cursor < view.size, jnp.concatenate([probes, -probes]), line
        ), memory

    def tell(self, memory: Polishing, view: View, offsets: Array, values: Array) -> Turn:
        return cond(
            memory.cursor < view.size,
            lambda: self._probed(memory, view, offsets, values),
            lambda: self._searched(memory, view, values),
        )

    def _probed(self, memory: Polishing, view: View, offsets: Array, values: Array) -> Turn:
        plus, minus = jnp.split(values, 2)
        slopes = divide(plus - minus, 2 * offsets[: len(plus)].sum(1))
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
        seen = jnp.concatenate([values, jnp.where(memory.cursor > 0, memory.extremes, values[0])])
        extremes = jnp.stack([seen.min(), seen.max()])
        slopes = jax.lax.dynamic_update_slice(memory.slopes, slopes, [memory.cursor])
        memory = memory._replace(slopes=slopes, cursor=memory.cursor + len(plus), extremes=extremes)

        def turn(memory: Polishing) -> Polishing:
            gradient = memory.slopes[: view.size]
            pairs = memory.pairs.push(memory.step, gradient - memory.gradient, jnp.bool_(True))
            step = pairs.direction(gradient, view.space.scale)
            first = jnp.where(memory.first_slope > 0, memory.first_slope, norm(gradient))
            tiny = view.reach(memory.step[None], memory.zero) < _TINY
            crawls = tiny & (norm(gradient) > memory.least_slope)
            return memory._replace(
                pairs=pairs,
                gradient=gradient,
                step=step,
                first_slope=first,
                least_slope=jnp.where(
                    tiny, jnp.minimum(memory.least_slope, norm(gradient)), norm(gradient)
                ),
                crawled=jnp.where(crawls & (norm(gradient) > _TINY * first), memory.crawled + 1, 0),
            )

        memory = cond(memory.cursor < view.size, lambda memory: memory, turn, memory)
        return Turn(memory, jnp.zeros_like(memory.step), jnp.int32(Status.RUNNING))

    def _searched(self, memory: Polishing, view: View, values: Array) -> Turn:
        sizes, precision, best = (
            jnp.asarray(self._sizes, view.dtype),
            view.precision,
            jnp.argmin(values),
        )
        size = _vertex(sizes, values, best)
        moved = values[best] < values[0] - precision.eps * jnp.abs(values[best])
        moved |= (values[0] == jnp.inf) & (best > 0)
        # Without curvature to learn from, only a longer step can make the next one longer.
        further = moved & (best == len(sizes) - 1)
        failures = jnp.where(moved, 0, memory.failures + 1)
        reach = view.reach(jnp.where(moved, size, 1) * memory.step[None], memory.zero)
        fallen = norm(memory.gradient) <= precision.gradient**0.5 * memory.first_slope
        flat = -dot(memory.gradient, memory.step) <= precision.noise(values[0])
        ended = (failures >= _FAILURES) | (reach <= precision.eps**0.8) | (~moved & flat)
        near = (failures > 1) | (reach <= 3 * precision.step)
        # In raw units one stiff entry can stop the line search while others still lead down.
        is_lowest = values[best] <= memory.extremes[0] + precision.noise(values[best])
        found = ended & fallen & near & is_lowest & (memory.pairs.pushed > 0)
        zooms = found & _is_coarse(memory, view, values[0])
        status = first_status(
            (norm(memory.step) > view.space.scale / precision.eps**2, Status.DIVERGED),
            (zooms, Status.RUNNING),
            (found, Status.CONVERGED),
            (ended | (memory.crawled >= _CRAWLS), Status.STALLED),
            otherwise=Status.RUNNING,
        )
        taken, retry = (
            jnp.where(moved & ~further, size, 0) * memory.step,
            jnp.where(further, size, _SHRINK),
        )
        again = (further | ~moved) & ~zooms
        memory = memory._replace(
            cursor=jnp.where(again, memory.cursor, 0),
            step=jnp.where(again, retry * memory.step, taken),
            gain=jnp.where(again | zooms, memory.gain, values[0] - values[best]),
            failures=jnp.where(zooms, 0, failures),
            zero=jnp.where(zooms, memory.zero / _ZOOM, memory.zero),
        )
        return Turn(memory, taken, status)


def _spacing(view: View, zero: ArrayLike) -> Array:
    return view.precision.eps ** (1 / 3) / 20 * divide(view.units(zero), view.space.stretch)


def _is_coarse(memory: Polishing, view: View, value: Array) -> Array:
    """Whether probes are too far apart for some small entry, and closer ones could tell more."""
    spacing = _spacing(view, memory.zero)
    is_wide = (spacing > 10 * _spacing(view, 0)) & (spacing > NOTHING * view.space.scale)
    return is_wide.any() & (
        memory.extremes[1] - value > _ZOOM**2 * view.precision.eps * jnp.abs(value)
    )


def _vertex(sizes: Array, values: Array, best: Array) -> Array:
    """The minimum of the parabola through the best point and its neighbours, if it has both."""
    start = jnp.clip(best - 1, 0, len(sizes) - 3)
    (a, b, c), (fa, fb, fc) = (jax.lax.dynamic_slice(row, [start], [3]) for row in (sizes, values))
    left, right = (b - a) * (fc - fb), (c - b) * (fa - fb)
    vertex = b + ((c - b) * right - (b - a) * left) / (2 * (left + right))
    return jnp.where((start == best - 1) & jnp.isfinite(vertex), vertex, sizes[best])
