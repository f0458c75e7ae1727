"""Trying the directions along which a quadratic model cannot be believed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.linalg.branching import select, switch, while_loop
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.loop.status import Status

_CORRECTIONS, _BISECTIONS = 3, 6
_PROBE = 1 / 32
_EDGE = 100
"""A ray is given up at a rise of no more than this many margins: there the value starts to move."""


class Ray(NamedTuple):
    """Steps of up to `longest` times the direction, from 1 on. With no `trials` it is left out."""

    direction: Array
    trials: Array | int
    longest: Array | float = 1.0
    noise: Array | float = 0.0
    """What the rounding of a point so far away adds to the margin, for a step of 1."""
    separable: bool = False
    """Whether each entry is a search of its own, for the edge of a plateau."""

    @classmethod
    def off_shoulders(cls, state: State, sizes: Array, wanted: Array) -> Ray:
        """The way back for unknowns that have run far out, as log-penalties do."""
        outward = jnp.sign(state.x.extent())
        back = jnp.where(state.gradient * outward >= 0, -outward * sizes, 0)
        return cls(_PROBE * back, jnp.where(wanted, 1 + _BISECTIONS, 0), separable=True)


class _Search(NamedTuple):
    ray: Array
    trials: Array
    size: Array
    low: Array
    """The longest step that left the value as it was; `high` is the shortest that raised it."""
    high: Array
    corrections: Array
    offset: Array
    found: Array
    calls: PyTree


def find_lower(
    oracle: Oracle, state: State, rays: list[Ray], margin: Array, valley: Curvature | None
) -> tuple[Array, Array, PyTree]:
    """Look along each ray for a value that is lower by more than `margin`.

    A gain on a plateau lies just before the value starts to rise, at a length that nothing
    foretells. So each ray is bisected, in orders of magnitude, for that edge.

    Args:
        oracle: the objective.
        state: the run.
        rays: where to look, in order.
        margin: the least change of value that counts.
        valley: an inverse Hessian for the stiff directions. With it, a trial that has left a curved
            valley is brought back to the floor before it is judged.

    Returns:
        Whether there is such a point, the step to it, and the calls made.
    """
    directions = jnp.stack([ray.direction for ray in rays])
    usable = jnp.any(directions != 0, 1) & jnp.all(jnp.isfinite(directions), 1)
    allowed = jnp.where(usable, jnp.array([ray.trials for ray in rays], jnp.int32), 0)
    longest, noise = jnp.array([(ray.longest, ray.noise) for ray in rays], margin.dtype).T
    separable = jnp.array([ray.separable for ray in rays])
    numbers, one = jnp.arange(len(rays), dtype=jnp.int32), jnp.ones_like(margin)

    def start(after: Array, calls: PyTree) -> _Search:
        ray = jnp.min(jnp.where((numbers > after) & (allowed > 0), numbers, len(rays)))
        none, nowhere = jnp.int32(0), jnp.zeros_like(state.gradient)
        return _Search(ray, none, one, 0 * one, jnp.inf * one, none, nowhere, none > 0, calls)

    def step_of(search: _Search) -> Array:
        return state.x.project(search.size * directions[search.ray] + search.offset)

    def attempt(search: _Search) -> _Search:
        step = step_of(search)
        x, there, calls = oracle.sample(state._replace(task=jnp.int32(Task.JUMP)), step)
        search = search._replace(calls=jax.tree.map(jnp.add, search.calls, calls))
        sound = x.is_sound() & (there.fault == Status.RUNNING) & jnp.isfinite(there.gradient).all()
        rise = jnp.where(sound, there.value - state.value, jnp.nan)

        least = margin + search.size * noise[search.ray]
        seen = state.x.mirror(step, there.gradient)
        # A value that has come back up to where it was still has a slope.
        level = (jnp.abs(rise) <= least) & (dot(seen, step) <= 32 * least)
        low, high = (
            jnp.where(level, search.size, search.low),
            jnp.where(level, search.high, search.size),
        )
        shorter = jnp.minimum(high / 4, high**2)
        between = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), shorter)
        size = jnp.where(high < jnp.inf, between, jnp.maximum(4 * low, low**2))
        size = jnp.minimum(size, longest[search.ray])
        trials = search.trials + 1
        at_edge = ~level & (rise <= _EDGE * least) & (low > 0)
        spent = (trials >= allowed[search.ray]) | (size <= low) | at_edge | separable[search.ray]
        fresh = start(search.ray, search.calls)
        onward = fresh._replace(ray=search.ray, trials=trials, size=size, low=low, high=high)

        back = jnp.zeros_like(seen) if valley is None else valley.apply(seen)
        expected = dot(seen, back) / 2
        strayed = (rise > least) & (rise < 2 * expected) & (expected < 4 * rise)
        strayed &= (search.corrections < _CORRECTIONS) & (allowed[search.ray] > _CORRECTIONS)
        direction, made = directions[search.ray], search.corrections
        now, slopes = direction + search.offset, jnp.where(sound, seen, jnp.nan)
        entries = _towards_edges(state, direction / _PROBE, now, slopes, made)
        offset, strayed = select(
            separable[search.ray],
            (entries - direction, jnp.any(entries != 0) & (made < _BISECTIONS)),
            (search.offset - back, strayed),
        )
        corrected = search._replace(offset=offset, corrections=made + 1)
        outcomes = [search._replace(found=jnp.bool_(True)), corrected, fresh, onward]
        first = jnp.argmax(jnp.stack([rise < -least, strayed, spent, jnp.bool_(True)]))
        return switch(first, [lambda outcome=outcome: outcome for outcome in outcomes])

    end = while_loop(
        lambda search: ~search.found & (search.ray < len(rays)),
        attempt,
        start(jnp.int32(-1), oracle.no_calls()),
    )
    return end.found, step_of(end), end.calls


def _towards_edges(state: State, whole: Array, step: Array, gradient: Array, made: Array) -> Array:
    """The next step of a bisection of each entry of `whole`, given the gradient after `step`.

    The first step is a short probe. It drops the entries that are at a minimum of their own, whose
    slope changes out of all proportion. The others look for where their slope begins to show: up to
    there their gains add up, and beyond it they may undo each other's.
    """
    value, pull, eps = jnp.abs(state.value), -gradient * whole, float(jnp.finfo(whole.dtype).eps)
    faint = jnp.abs(pull) <= eps**0.75 * value - 8 * state.gradient * whole
    short = (pull >= 0) & (pull <= eps**0.3 * value)
    half = jnp.ldexp(whole, -1 - made)
    bisected = jnp.where(step == 0, 0, step + jnp.where(short, half, -half))
    return jnp.where(made == 0, jnp.where(faint, half, 0), bisected)
