"""Natural evolution strategies: the group update, with ranks in place of derivatives."""

import math
from statistics import NormalDist
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View
from jaxopt_rbo.blackbox.watch import Watch
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import matmul, noise, norm
from jaxopt_rbo.linalg.draws import normal
from jaxopt_rbo.linalg.factorisations import q_factor
from jaxopt_rbo.loop.inputs import as_count
from jaxopt_rbo.manifolds.layout import as_point
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import Square
from jaxopt_rbo.natural.structures import Full, Structure, automatic, check_structure

_DENSE_UP_TO, _RANK = 512, 4
_SUSPECTS = 3
_DENSE_PACE, _SPARSE_PACE = 1.2, 0.4
"""Noise in a few dense rows is undone slowly. Three times these paces can be unstable."""


def usual_population(size: int) -> int:
    return 4 + int(3 * math.log(size))


def log_weights(population: int) -> np.ndarray:
    """The usual weights of the better half, best first. They sum to 1."""
    weights = np.maximum(0, math.log(population / 2 + 1) - np.log(np.arange(1, population + 1)))
    return weights / weights.sum()


def by_rank(values: Array, table: np.ndarray) -> Array:
    """Each value's row of the table, the least value's first. Equal values share their rows."""
    sums = jnp.asarray(np.cumsum(np.insert(table, 0, 0, axis=0), 0), values.dtype)
    if len(values) <= 256:
        below, through = (
            jnp.sum(is_(values[None], values[:, None]), 1) for is_ in (jnp.less, jnp.less_equal)
        )
    else:
        below, through = (jnp.searchsorted(jnp.sort(values), values, s) for s in ("left", "right"))
    return (sums[through] - sums[below]) / (through - below).astype(values.dtype)[:, None]


class _Plain(NamedTuple):
    factor: Factor
    draws: Array
    watch: Watch


class XNES(Strategy):
    """See `xnes`."""

    count: int | None = eqx.field(static=True)

    def population(self, size: int) -> int:
        return self.count or usual_population(size)

    def begin(self, view: View) -> _Plain:
        factor = Full().identity(view.size, view.dtype).scaled(view.space.scale)
        draws = jnp.zeros((self.population(view.size), view.size), view.dtype)
        return _Plain(factor, draws, Watch.start(view.dtype))

    def ask(self, memory: _Plain, view: View, seed: Array) -> tuple[Array, _Plain]:
        draws = normal(seed, memory.draws.shape, view.dtype)
        return memory.factor.apply_transposed(draws), memory._replace(draws=draws)

    def tell(self, memory: _Plain, view: View, offsets: Array, values: Array) -> Turn:
        factor, draws, watch = memory
        table = log_weights(len(values)) - 1 / len(values)
        utilities = by_rank(view.discouraged(offsets, values), table[:, None])
        rate = (9 + 3 * math.log(view.size)) / (5 * view.size**1.5)
        factor = factor.moved(factor.outer(utilities * draws, draws) * -rate, map="expm")
        watch, status = watch.after(view, offsets, values)
        factor = factor.scaled(watch.rescaling(view, values, jnp.ones((), view.dtype)))
        return Turn(_Plain(factor, draws, watch), matmul(utilities[:, 0], offsets), status)


class Shape(NamedTuple):
    """What `StructuredNES` has learned. It does not depend on the population."""

    factor: Factor
    step_size: Array
    path: Array
    suspects: Array
    """Orthonormal guesses at the stiffest whitened directions."""
    evidence: Array
    """How well each has lately predicted which pairs would rank badly."""
    watch: Watch


class Mirrored(NamedTuple):
    shape: Shape
    draws: Array


class StructuredNES(Strategy):
    """See `structured_nes`."""

    structure: Structure | None = eqx.field(static=True)
    count: int | None = eqx.field(static=True)
    eagerness: float = eqx.field(static=True, default=2.5)
    """How fast the step size adapts. A slow one looks around for longer."""

    def population(self, size: int) -> int:
        return self.count or (usual_population(size) + 1) // 2 * 2

    def begin(self, view: View) -> Mirrored:
        size, dtype = view.size, view.dtype
        factor = (self.structure or automatic(size, _DENSE_UP_TO, _RANK)).identity(size, dtype)
        count = min(_SUSPECTS, size)
        suspects = q_factor(noise(size * count, dtype).reshape(size, count)).T
        path, evidence = jnp.zeros(size, dtype), jnp.zeros(count, dtype)
        shape = Shape(factor, view.space.scale, path, suspects, evidence, Watch.start(dtype))
        return Mirrored(shape, jnp.zeros((self.population(size) // 2, size), dtype))

    def ask(self, memory: Mirrored, view: View, seed: Array) -> tuple[Array, Mirrored]:
        draws = _orthogonal_draws(seed, len(memory.draws), view.size, view.dtype)
        # Points of one length could all tie on a round function, so the first batch varies it.
        lengths = jnp.linspace(0.7, 1.3, len(draws), dtype=view.dtype)[:, None]
        draws *= jnp.where(memory.shape.watch.first_spread > 0, 1, lengths)
        offsets = memory.shape.step_size * memory.shape.factor.apply_transposed(draws)
        return jnp.concatenate([offsets, -offsets]), memory._replace(draws=draws)

    def tell(self, memory: Mirrored, view: View, offsets: Array, values: Array) -> Turn:
        (shape, draws), size = memory, view.size
        slopes, bends = _ranked_pairs(view, offsets, values, shape.watch.first_spread == 0)
        # A pair with one NaN always pushes one way, which must not read as a slope to speed along.
        whole = values.reshape(2, -1).max(0) < jnp.inf
        path, excess = _follow(shape.path, matmul(jnp.where(whole, slopes, 0), draws), len(values))
        suspects, evidence, stiffening = _track(shape, draws, bends)

        freedom = shape.factor.entries
        pace = _DENSE_PACE if isinstance(shape.factor, Square) else _SPARSE_PACE
        shape_rate = pace / (freedom + 10) ** 0.75 / max(len(draws) / size, 1) ** 0.5
        path_rate = 2 * pace / (freedom + 2.6 * size + 1.7 + _selected(len(values)))
        rows = jnp.concatenate([draws, shape.suspects, path[None]])
        rates = shape_rate * bends, stiffening, jnp.full(1, -path_rate, view.dtype)
        factor = shape.factor.moved_along(rows, jnp.concatenate(rates))

        watch, status = shape.watch.after(view, offsets, values)
        growth = jnp.exp(self.eagerness * excess - path_rate / 2)
        step_size = shape.step_size * watch.rescaling(view, values, growth)
        shape = Shape(factor, step_size, path, suspects, evidence, watch)
        return Turn(Mirrored(shape, draws), matmul(slopes, offsets[: len(draws)]), status)


def _selected(count: int) -> float:
    """The number of equal weights that would average as well as `log_weights` do."""
    return 1 / float(np.sum(log_weights(count) ** 2))


def _ranked_pairs(
    view: View, offsets: Array, values: Array, is_first: Array
) -> tuple[Array, Array]:
    """From the ranks within each pair: their difference, a slope, and their sum, a curvature."""
    count = len(values)
    scores = [NormalDist().inv_cdf((k + 0.5) / count) for k in range(count)]
    table = np.stack([log_weights(count), scores], 1)
    plus, minus = jnp.split(by_rank(view.discouraged(offsets, values), table), 2)
    # At a centre of symmetry every pair ties, though it may be a maximum. Either side will do.
    ties = jnp.allclose(values, jnp.roll(values, count // 2), 100 * view.precision.eps, 0)
    symmetric = is_first & ties & (jnp.ptp(values) > 0)
    return plus[:, 0] - jnp.where(symmetric, 0, minus[:, 0]), (plus[:, 1] + minus[:, 1]) / 2


def _follow(path: Array, step: Array, count: int) -> tuple[Array, Array]:
    """The mean's path after a step, and a measure of how much longer it is than by chance."""
    size, selected = len(path), _selected(count)
    # A step's mean square if its direction is new each time. Sets of pairs add up in phase.
    by_chance = 1 / selected - (1 - 1 / selected) / (count - 1) + max(1 / size - 2 / count, 0)
    fading = 0.9 * (selected + 2) / (size + selected + 5)
    path = (1 - fading) * path + step * (fading * (2 - fading) / by_chance) ** 0.5
    excess = norm(path) / (size**0.5 * (1 - 1 / (4 * size))) - 1
    return path, fading / (1 + fading) * jnp.minimum(excess, 2)


def _orthogonal_draws(seed: Array, count: int, size: int, dtype: jnp.dtype) -> Array:
    """Rows of one length, orthogonal in sets. On a sphere, all their pairs then rank alike."""
    sets = -(-count // size)
    draws = normal(seed, (sets, size, min(count, size)), dtype)
    if size > 1:
        draws = size**0.5 * q_factor(draws if sets > 1 else draws[0])
    return draws.mT.reshape(-1, size)[:count]


def _track(shape: Shape, draws: Array, bends: Array) -> tuple[Array, Array, Array]:
    """Oja's rule for the stiffest directions: the suspects, their evidence, and rates along them.

    A few stiff directions show after O(p) samples, where a whole matrix needs O(p^2).
    """
    pairs, size = draws.shape
    along = matmul(draws, shape.suspects.T)
    share = min(pairs / size, 1)
    turn = matmul((bends[:, None] * along).T, draws) * (0.7 * share / pairs)
    seen = jnp.mean(bends[:, None] * along**2, 0)
    evidence = shape.evidence + share / 2 * (seen - shape.evidence)
    rates = share * jnp.maximum(evidence, 0)
    return q_factor((shape.suspects + turn).T).T, evidence, rates


def xnes(
    *, population: int | None = None, scale: PyTree = None, key: Array | None = None
) -> optax.GradientTransformationExtraArgs:
    """The exponential natural evolution strategy (Glasmachers et al., 2010), as published.

    It is the dense covariance form with `expm`, and has one learning rate for all of the factor.

    Args:
        population: the points in each batch; by default `4 + 3 ln p`.
        scale: the first standard deviation. That of `rbo.search` comes first.
        key: seeds the draws. That of `rbo.search` comes first.
    """
    count = None if population is None else int(as_count(population, "population", least=2))
    return as_transformation(XNES(count, scale=as_point(scale, "scale"), key=key))


def structured_nes(
    structure: Structure | None = None,
    *,
    population: int | None = None,
    scale: PyTree = None,
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An evolution strategy whose covariance has any structure. It reads only ranks.

    Points come in mirrored pairs along orthogonal directions. The factor takes the natural-gradient
    step of Lin et al. (2021). The rest is ours: a step size that follows the mean's path, as in
    CMA-ES, and faster steps along the few directions that turn out to be stiffest.

    Args:
        structure: by default dense for up to 512 unknowns, and `Heisenberg(4, 4)` beyond.
        population: an even number of points in each batch; by default about `4 + 3 ln p`.
        scale: the first standard deviation. That of `rbo.search` comes first.
        key: seeds the draws. That of `rbo.search` comes first.
    """
    check_structure(structure, optional=True)
    count = None if population is None else int(as_count(population, "population", least=4))
    if count is not None and count % 2:
        raise ValueError(f"population must be even, since points come in pairs; got {count}.")
    return as_transformation(
        StructuredNES(structure, count, scale=as_point(scale, "scale"), key=key)
    )
