"""A box around the point that keeps quasi-Newton steps from running away.

A variable whose best value is infinite, such as a log-penalty, has ever less curvature. L-BFGS then
moves it ever faster, until the objective overflows. Scaling the whole step down to stop that would
starve the other variables, so each coordinate is clipped on its own.
"""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.stopping import Precision
from jaxopt_rbo.linalg.dense import divide, dot


def confine(
    direction: Array, gradient: Array, last_gradient: Array, reach: Array, precision: Precision
) -> Array:
    """The direction with no entry beyond `reach`, and none where the gradient has died away."""
    activity = jnp.fmax(jnp.abs(gradient), jnp.abs(last_gradient))
    alive = activity >= precision.gradient / 10 * jnp.max(jnp.abs(gradient))
    direction = jnp.where(alive, direction, 0)
    clipped = jnp.clip(direction, -reach, reach)
    scaled = direction * jnp.minimum(1, reach / jnp.max(jnp.abs(direction)))
    return jnp.where(dot(gradient, clipped - scaled) < 0, clipped, scaled)


def next_reach(reach: Array, step: Array, gradient: Array, forecast: Array) -> Array:
    """The reach after a step. It grows with the moves of the coordinates that still matter.

    Args:
        reach: the present one.
        step: the step just taken.
        gradient: the gradient after it.
        forecast: the decrease that the gradient before it promised.
    """
    shares = jnp.abs(gradient * step)
    typical = dot(divide(shares, jnp.maximum(shares.sum(), forecast)), jnp.abs(step))
    return jnp.maximum(jnp.maximum(reach / 2, 4 * typical), 1)
