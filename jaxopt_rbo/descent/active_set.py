"""A quasi-Newton step that allows for the kinks on its way.

Cutting a step at the kinks spoils it, since the other entries were counting on those that stop.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import while_loop
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import matmul
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face


def step_among_kinks(
    x: Face, gradient: Array, newton: Operator, rates: Array, follows: bool
) -> Array:
    """The step. Entries that a gradient step would take to a kink go there, and the rest on.

    That is Bertsekas's two-metric rule. It serves only for groups where other entries are followed
    from kink to kink.

    Args:
        x: the face.
        gradient: the shortest subgradient.
        newton: the linear map from a gradient to its quasi-Newton step.
        rates: the size of a gradient step, for each entry.
        follows: whether to, which takes a call of `newton` for each kink and a square matrix.
    """
    if follows and not x.kinks.has_groups:
        return _along_edges(x, gradient, newton)
    target, near = x.landing(-rates * gradient)
    near &= x.kinks.grouped if follows else True
    rest = x.with_free(x.free & ~near)
    gradient = rest.project(gradient)
    step = _along_edges(rest, gradient, newton) if follows else rest.project(newton(gradient))
    return jnp.where(near, target - x.entries, step)


def _along_edges(x: Face, gradient: Array, newton: Operator) -> Array:
    """Follow the step to its first kink, hold that entry, and go on to the model's new minimum.

    Holding an entry takes a term of rank one off the inverse Hessian, so no matrix is factorised.
    """
    least, most = (side - x.entries for side in x.cell())
    size, eps = gradient.size, float(jnp.finfo(gradient.dtype).eps)

    def whole(gradient: Array) -> Array:
        # The model may stem from a larger face, so entries that are held already take turns too.
        return Chart.project(x, newton(Chart.project(x, gradient)))

    def shares(step: Array, ahead: Array) -> Array:
        return jnp.where(ahead == 0, jnp.inf, (jnp.where(ahead > 0, most, least) - step) / ahead)

    def hold(carry: Any) -> Any:
        count, step, ahead, terms, held = carry
        room = shares(step, ahead)
        first, share = jnp.argmin(room), jnp.maximum(room.min(), 0)
        is_first = jax.nn.one_hot(first, size, dtype=bool)
        plain = -whole(is_first.astype(step.dtype))
        column = jnp.where(held, 0, plain - matmul(terms[:, first], terms))
        # The entries held so far may leave this one no freedom.
        is_free = column[first] > 4 * eps * plain[first]
        term = jnp.where(is_free, column * jax.lax.rsqrt(column[first]), 0)
        step = jnp.where(is_first, jnp.where(ahead > 0, most, least), step + share * ahead)
        ahead -= jnp.where(is_free, column * (ahead[first] / column[first]), 0)
        ahead = jnp.where(is_first, 0, (1 - share) * ahead)
        return count + 1, step, ahead, terms.at[count].set(term), held | is_first

    none, terms = jnp.zeros_like(gradient), jnp.zeros((size, size), gradient.dtype)
    _, step, ahead, _, _ = while_loop(
        lambda carry: (carry[0] < size) & (shares(*carry[1:3]).min() < 1),
        hold,
        (jnp.int32(0), none, whole(gradient), terms, none != 0),
    )
    return step + ahead
