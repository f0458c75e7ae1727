"""Trying the directions along which a quadratic model cannot be believed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import dot
from jaxopt_rbo.loop.status import Status

_CORRECTIONS = 3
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
    """Whether each entry is a guess of its own, which is bisected by the sign of its slope."""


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
        apart, half = separable[search.ray], jnp.ldexp(one / 2, -search.corrections)
        overshot = ~sound | (seen * step > 0)
        back = jnp.where(apart, jnp.where(overshot, half, -half) * directions[search.ray], back)
        strayed = jnp.where(apart, search.corrections + 1 < allowed[search.ray], strayed)
        corrected = search._replace(offset=search.offset - back, corrections=search.corrections + 1)
        outcomes = [search._replace(found=jnp.bool_(True)), corrected, fresh, onward]
        first = jnp.argmax(jnp.stack([rise < -least, strayed, spent, jnp.bool_(True)]))
        return jax.lax.switch(first, [lambda outcome=outcome: outcome for outcome in outcomes])

    end = jax.lax.while_loop(
        lambda search: ~search.found & (search.ray < len(rays)),
        attempt,
        start(jnp.int32(-1), oracle.no_calls()),
    )
    return end.found, step_of(end), end.calls
