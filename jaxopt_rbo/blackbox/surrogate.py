"""The default search for a small budget: cover the space, then model it and narrow in.

The model sees only the points nearest to the best one, in units of their own spread. So it costs
the same at every step, and sharpens as they draw together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.blackbox.gaussian_process import (
    USUAL_NOISE,
    Hyperparameters,
    Process,
    squared_distances,
)
from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View
from jaxopt_rbo.linalg.branching import cond, fori_loop
from jaxopt_rbo.linalg.dense import divide
from jaxopt_rbo.linalg.draws import normal, seed_at, uniform
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout

MAX_BUDGET, MAX_SIZE = 300, 100
_MODELLED, _MAX_DESIGN = 64, 32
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
        told, budget = memory.told, memory.told + view.left
        wanted = jnp.clip(budget // 8, max(2 * view.size, 4), _MAX_DESIGN)
        design = jnp.clip(budget // 2, 1, wanted)
        # A model needs values that differ.
        is_blind = jnp.all((memory.values == memory.values[0]) | ~_is_told(memory))
        memory = cond(
            (told <= design) | is_blind,
            lambda: _covering(memory, view, seed, design),
            lambda: _modelled(memory, view, seed),
        )
        return view.space.scale * memory.points[told][None], memory

    def tell(self, memory: _Memory, view: View, offsets: Array, values: Array) -> Turn:
        # A value that does not repeat was partly luck, so the model's choice is the result.
        earlier = memory.values[memory.favourite]
        is_noisy = memory.is_repeat & (jnp.abs(values[0] - earlier) > view.precision.noise(earlier))
        result = jnp.where(is_noisy & (values[0] < jnp.inf), values[0], jnp.nan)
        memory = memory._replace(
            values=memory.values.at[memory.told].set(values[0]), told=memory.told + 1
        )
        return Turn(memory, jnp.zeros_like(offsets[0]), jnp.int32(Status.RUNNING), result=result)


def _is_told(memory: _Memory) -> Array:
    return jnp.arange(len(memory.values), dtype=jnp.int32) < memory.told


def _covering(memory: _Memory, view: View, seed: Array, count: Array) -> _Memory:
    """The memory with a Latin hypercube of this many points ahead, unless one is under way."""
    keys, within = uniform(seed, (2, _MAX_DESIGN, view.size), view.dtype)
    counts = jnp.arange(_MAX_DESIGN, dtype=jnp.int32)[None, :, None] < count
    ranks = jnp.sum((keys[None] < keys[:, None]) & counts, 1, view.dtype)
    design = _in_region(view, (ranks + within) / count.astype(view.dtype))
    ahead = jnp.roll(jnp.zeros_like(memory.points).at[:_MAX_DESIGN].set(design), memory.told, 0)
    is_new = ((memory.told - 1) % count == 0) & ~_is_told(memory)
    points = jnp.where(is_new[:, None], ahead, memory.points)
    return memory._replace(points=points, favourite=jnp.argmin(memory.values).astype(jnp.int32))


def _in_region(view: View, shares: Array) -> Array:
    low, high = view.space.region(view.centre)
    return low[None] + (high - low)[None] * shares


def _modelled(memory: _Memory, view: View, seed: Array) -> _Memory:
    """The memory with the next point, that of the greatest expected improvement."""
    told, dtype, shape = memory.told, view.dtype, (_CANDIDATES, view.size)
    centre = memory.points[
        jnp.where(memory.values[told - 1] <= view.best, told - 1, memory.favourite)
    ]
    distances = jnp.where(
        _is_told(memory), jnp.sum((memory.points - centre[None]) ** 2, 1), jnp.inf
    )
    _, nearest = jax.lax.top_k(-distances, _MODELLED)
    points, values = memory.points[nearest], memory.values[nearest]
    used = jnp.arange(_MODELLED, dtype=jnp.int32) < jnp.minimum(told, _neighbours(memory, view))
    spreads, finite = (
        jnp.std(points - centre[None], 0, where=used[:, None]),
        used & (values < jnp.inf),
    )

    def local(points: Array) -> Array:
        return divide(points - centre[None], spreads[None])

    known = jnp.where(used[:, None], local(points), 0)
    process = Process.fitted(known, _warped(values, finite), finite, memory.settings)
    means = jnp.where(finite, process.predict(known)[0], jnp.inf)
    favourite, (low, high) = nearest[jnp.argmin(means)], view.space.limits(view.centre)
    # Steps of many lengths; every other one moves about three coordinates only.
    reach = spreads * jnp.minimum(jnp.exp(process.settings.lengths), 2)
    lengths = jnp.geomspace(0.01, 1.5, _CANDIDATES, dtype=dtype)[:, None] * reach[None]
    moving = jnp.resize(jnp.array([1, min(3 / view.size, 0.5)], dtype), (_CANDIDATES, 1))

    def refine(k: Array, leader: Array) -> Array:
        own = seed_at(seed, k)
        shares = uniform(~own, shape, dtype)
        trials = leader[None] + jnp.where(shares < moving, lengths * normal(own, shape, dtype), 0)
        # While the model holds every point, it can also judge those far from the best.
        roams = (k == 0) & (told <= _MODELLED) & (jnp.arange(_CANDIDATES) % 3 == 0)
        trials = jnp.where(roams[:, None], _in_region(view, shares), trials)
        trials = jnp.clip(trials, low[None], high[None]).at[0].set(leader)
        gains, squares = (
            process.improvement(local(trials), means.min()),
            squared_distances(local(trials), known),
        )
        # A failure says nothing of the values around it, only that its neighbours may fail too.
        votes = jax.nn.softmax(-2 * jnp.log(squares), where=used[None])
        gains -= jnp.abs(gains) * jnp.sum(votes, 1, where=~finite[None])
        return trials[
            jnp.argmax(jnp.where(jnp.isnan(gains) | (squares == 0).any(1), -jnp.inf, gains))
        ]

    point = fori_loop(jnp.int32(0), jnp.int32(_REFINEMENTS), refine, memory.points[favourite])
    is_repeat = (view.left == 1) & (memory.values[favourite] > view.best)
    points = memory.points.at[told].set(jnp.where(is_repeat, memory.points[favourite], point))
    settings = jax.tree.map(jnp.nan_to_num, process.settings)
    return _Memory(points, memory.values, told, settings, favourite, is_repeat)


def _neighbours(memory: _Memory, view: View) -> Array:
    """How many points to model. Once they are plenty, fewer narrow faster, unless noise forbids."""
    fewest = min(4 * (view.size + 2), _MODELLED)
    is_late = (memory.told > _MODELLED) & (memory.settings.noise < USUAL_NOISE)
    return jnp.where(is_late, fewest, _MODELLED)


def _warped(values: Array, finite: Array) -> Array:
    """The values on a scale that is linear near the least, and logarithmic far above the median."""
    gaps = jnp.where(finite, values - jnp.min(values, where=finite, initial=jnp.inf), 0)
    typical = jnp.nanmedian(jnp.where(gaps > 0, gaps, jnp.nan))
    return jnp.log1p(gaps / jnp.nan_to_num(typical, nan=1))
