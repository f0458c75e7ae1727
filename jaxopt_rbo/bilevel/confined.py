"""The L-BFGS direction over hypergradients, in a box that keeps it from running away.

A variable whose best value is infinite, such as a log-penalty, has ever less curvature. L-BFGS then
moves it ever faster, until the objective overflows. Scaling the whole step down to stop that would
starve the other variables, so each coordinate is clipped on its own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.hypergradient import LOOSE_STEPS
from jaxopt_rbo.descent.directions import LBFGS
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.linalg.dense import divide, dot, norm

_ALIGNMENT = 0.85
_LOOSE_TRIALS = 3


class Box(NamedTuple):
    reach: Array
    """The most that a search's first trial may change any coordinate."""
    last_gradient: Array


class ConfinedLBFGS(LBFGS):
    def memory_size(self, size: int) -> int:
        # A hypergradient costs far more than a pair does, so keep many while they are small.
        return self.pairs or max(5, min(100 if size <= 512 else 30, 2**21 // size))

    def init(self, size: int, dtype: jnp.dtype) -> Box:
        return Box(jnp.ones((), dtype), jnp.zeros(size, dtype))

    def longest(self, state: State) -> Array:
        return 0.9 * state.memory.learned.reach / jnp.max(jnp.abs(state.direction))

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        (reach, last_gradient), gradient = state.memory.learned, state.gradient
        direction = state.x.admitted(super().direction(state, pairs, length))
        # Entries whose gradient has died away stand still, unless a dense model couples them.
        model = state.model
        units = 1 if model is None or model.is_dense else model.factor
        coupled = model is not None and model.is_dense and model.built
        floor = Precision.of(gradient.dtype).gradient / 10 * jnp.max(jnp.abs(units * gradient))
        alive = units * jnp.fmax(jnp.abs(gradient), jnp.abs(last_gradient)) >= floor
        direction = jnp.where(alive | coupled, direction, 0)
        clipped = jnp.clip(direction, -reach, reach)
        scaled = direction * jnp.minimum(1, reach / jnp.max(jnp.abs(direction)))
        return jnp.where(dot(gradient, clipped - scaled) < 0, clipped, scaled)

    def update(
        self, oracle: Oracle, state: State, step: Array, change: Array, moved: Array, taken: Array
    ) -> State:
        pairs, _, bracket, box = state.memory
        length, last_gradient = norm(step), state.gradient - change
        step, change = state.x.project(step), state.x.project(change)
        # The box grows with the moves of the coordinates that still matter.
        shares = jnp.abs(state.gradient * step)
        weights = divide(shares, jnp.maximum(shares.sum(), -dot(last_gradient, step)))
        reach = jnp.maximum(jnp.maximum(box.reach / 2, 4 * dot(weights, jnp.abs(step))), 1)
        box = Box(
            jnp.where(moved, reach, box.reach), jnp.where(taken, last_gradient, box.last_gradient)
        )
        # Loose solves are not to blame for a first step of the wrong scale, or for a short one.
        misses = ~taken & (bracket.trials >= _LOOSE_TRIALS) & (pairs.scale > 0) & (bracket.low == 0)
        labours = misses | (state.progress.idle >= _LOOSE_TRIALS) | (state.steps == LOOSE_STEPS)
        # A step that turns the tangent space far leaves every pair, its own too, in the wrong one.
        pairs = pairs.push(step, change, moved).forget(moved & (norm(step) < _ALIGNMENT * length))
        return state._replace(
            memory=state.memory._replace(pairs=pairs, learned=box),
            task=jnp.where(labours & ~state.cache.careful, Task.EVALUATE, state.task).astype(
                jnp.int32
            ),
        )
