"""The zero of a convex function's gradient, for projections that have no closed form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_MAX_STEPS = 20_000


def find_root(gradient: Callable[[Array], Array], start: Array, size: Array) -> Array:
    """Nesterov's method with restarts, along the last axis.

    Args:
        gradient: a function whose Lipschitz constant is at most 1.
        start: the first guess.
        size: that of the terms of the gradient, whose rounding ends the search.
    """
    rounding = 4 * jnp.finfo(start.dtype).eps * size

    def step(state: Any) -> Any:
        x, velocity, age, _, steps = state
        ahead = x + age / (age + 3) * velocity
        slope = gradient(ahead)
        velocity = ahead - slope - x
        age = jnp.where(jnp.sum(slope * velocity, -1, keepdims=True) > 0, 0, age + 1)
        return ahead - slope, velocity, age, slope, steps + 1

    def goes_on(state: Any) -> Array:
        return jnp.any(jnp.abs(state[3]).max(-1) > rounding) & (state[4] < _MAX_STEPS)

    zero = jnp.zeros_like(start)
    return jax.lax.while_loop(goes_on, step, (start, zero, zero[..., :1], zero + jnp.inf, 0))[0]
