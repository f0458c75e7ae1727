"""The default search for a small budget: cover the space, then model it and narrow in.

The model sees only the points nearest to the best one, in units of their own spread. So it costs
the same at every step, and sharpens as they draw together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.blackbox.gaussian_process import USUAL_NOISE, Hyperparameters, Process
from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View
from jaxopt_rbo.linalg.branching import cond, fori_loop
from jaxopt_rbo.linalg.dense import divide
from jaxopt_rbo.linalg.draws import normal, seed_at, uniform
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout

MAX_BUDGET, MAX_SIZE = 300, 100
_MODELLED = 64
_CANDIDATES, _REFINEMENTS = 128, 3


class _Memory(NamedTuple):
    points: Array
    """Offsets from the start, in units of the scale. The first is the start itself."""
    values: Array
    told: Array
    settings: Hyperparameters
    favourite: Array
    """The index of the point that the model takes for the best."""
    is_repeat: Array
    """Whether the pending point is that one again."""


class Surrogate(Strategy):
    together = Together.NEVER

    @staticmethod
    def suits(budget: Array, layout: Layout, size: int) -> bool:
        """It keeps every point as an offset from the start, so the space must be flat."""
        is_small = not isinstance(budget, jax.core.Tracer) and budget <= MAX_BUDGET
        return bool(is_small) and size <= MAX_SIZE and not any(map(is_curved, layout.manifolds))

    def population(self, size: int) -> int:
        return 1

    def begin(self, view: View) -> _Memory:
        points = jnp.zeros((MAX_BUDGET + 1, view.size), view.dtype)
        values = jnp.full(len(points), jnp.inf, view.dtype).at[0].set(view.best)
        settings = Hyperparameters.usual(view.size, view.dtype)
        return _Memory(points, values, jnp.int32(1), settings, jnp.int32(0), jnp.bool_(False))

    def ask(self, memory: _Memory, view: View, seed: Array) -> tuple[Array, _Memory]:
        count, budget = memory.told, memory.told + view.left
        covering = jnp.clip(jnp.maximum(2 * view.size, budget // 8), 4, budget // 2).clip(
            max=_MODELLED // 2
        )
        # A model needs values that differ.
        is_blind = jnp.all((memory.values == memory.values[0]) | (_indices(memory) >= count))
        low, high = view.space.region(view.centre)

        def cover(memory: _Memory) -> _Memory:
            is_first = (count - 1) % jnp.maximum(covering, 1) == 0
            design = low[None] + (high - low)[None] * _latin_hypercube(seed, covering, view)
            ahead = jnp.roll(jnp.pad(design, [(0, MAX_BUDGET + 1 - len(design)), (0, 0)]), count, 0)
            points = jnp.where(
                (is_first & (_indices(memory) >= count))[:, None], ahead, memory.points
            )
            return memory._replace(
                points=points, favourite=jnp.argmin(memory.values).astype(jnp.int32)
            )

        memory = cond(
            (count <= covering) | is_blind, cover, lambda m: _modelled(m, view, seed), memory
        )
        return view.space.scale * memory.points[count][None], memory

    def tell(self, memory: _Memory, view: View, offsets: Array, values: Array) -> Turn:
        # A value that does not repeat was partly luck, so the model's choice is the result.
        earlier = memory.values[memory.favourite]
        is_noisy = memory.is_repeat & (jnp.abs(values[0] - earlier) > view.precision.noise(earlier))
        result = jnp.where(is_noisy & (values[0] < jnp.inf), values[0], jnp.nan)
        memory = memory._replace(
            values=memory.values.at[memory.told].set(values[0]), told=memory.told + 1
        )
        return Turn(memory, jnp.zeros_like(offsets[0]), jnp.int32(Status.RUNNING), result=result)


def _indices(memory: _Memory) -> Array:
    return jnp.arange(len(memory.values), dtype=jnp.int32)


def _latin_hypercube(seed: Array, count: Array, view: View) -> Array:
    """Its first `count` rows have one point in each of as many slices of every coordinate."""
    keys, within = uniform(seed, (2, _MODELLED // 2, view.size), view.dtype)
    counts = jnp.arange(len(keys), dtype=jnp.int32)[None, :, None] < count
    ranks = jnp.sum((keys[None] < keys[:, None]) & counts, 1, view.dtype)
    return (ranks + within) / jnp.maximum(count, 1).astype(view.dtype)


def _modelled(memory: _Memory, view: View, seed: Array) -> _Memory:
    """The memory with the next point, that of the greatest expected improvement."""
    count, dtype = memory.told, view.dtype
    centre = memory.points[memory.favourite]
    centre = jnp.where(memory.values[count - 1] <= view.best, memory.points[count - 1], centre)
    distances = jnp.sum((memory.points - centre[None]) ** 2, 1)
    _, nearest = jax.lax.top_k(jnp.where(_indices(memory) < count, -distances, -jnp.inf), _MODELLED)
    used = jnp.arange(_MODELLED, dtype=jnp.int32) < jnp.minimum(count, _neighbours(memory, view))
    near = jnp.where(used[:, None], memory.points[nearest] - centre[None], 0)
    spreads = jnp.std(near, 0, where=used[:, None])
    values = _warped(memory.values[nearest], used)
    process = Process.fitted(divide(near, spreads[None]), values, used, memory.settings)
    means = jnp.where(used, process.predict(process.points)[0], jnp.inf)
    best, low_high = jnp.argmin(means), view.space.limits(view.centre)
    steps = spreads * jnp.minimum(jnp.exp(process.settings.lengths), 2)

    def refine(k: Array, leader: Array) -> Array:
        """The best of this point and of steps from it, some of them in a few coordinates only."""
        shape, own = (_CANDIDATES, view.size), seed_at(seed, k)
        lengths = jnp.geomspace(0.01, 1.5, _CANDIDATES, dtype=dtype)[:, None]
        moving = (
            uniform(~own, shape, dtype)
            < jnp.tile(jnp.array([1, min(3 / view.size, 0.5)], dtype), _CANDIDATES // 2)[:, None]
        )
        trials = leader[None] + jnp.where(
            moving, lengths * steps[None] * normal(own, shape, dtype), 0
        )
        trials = jnp.clip(trials, low_high[0][None], low_high[1][None]).at[0].set(leader)
        gains = process.improvement(divide(trials - centre[None], spreads[None]), means[best])
        is_known = jnp.all(trials[:, None] == memory.points[nearest][None], -1).any(1)
        return trials[jnp.argmax(jnp.where(is_known | jnp.isnan(gains), -jnp.inf, gains))]

    favourite = nearest[best]
    point = fori_loop(jnp.int32(0), jnp.int32(_REFINEMENTS), refine, memory.points[favourite])
    is_repeat = (view.left == 1) & (memory.values[favourite] > view.best)
    point = jnp.where(is_repeat, memory.points[favourite], point)
    settings = jax.tree.map(jnp.nan_to_num, process.settings)
    return _Memory(
        memory.points.at[count].set(point), memory.values, count, settings, favourite, is_repeat
    )


def _neighbours(memory: _Memory, view: View) -> Array:
    """How many points to model. Once they are plenty, fewer narrow faster, unless noise forbids."""
    fewest = min(4 * (view.size + 2), _MODELLED)
    is_late = (memory.told > _MODELLED) & (memory.settings.noise < USUAL_NOISE)
    return jnp.where(is_late, fewest, _MODELLED)


def _warped(values: Array, used: Array) -> Array:
    """The values on a scale that is linear near the least, and logarithmic far above the median."""
    finite = used & (values < jnp.inf)
    gaps = jnp.where(finite, values - jnp.min(values, where=finite, initial=jnp.inf), 0)
    typical = jnp.nanmedian(jnp.where(gaps > 0, gaps, jnp.nan))
    logs = jnp.log1p(gaps / jnp.nan_to_num(typical, nan=1))
    return jnp.where(finite, logs, jnp.maximum(logs.max(), 1))
