"""A step length for noisy gradients that needs no tuning."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.flat_rule import CurvedPoint, located
from jaxopt_rbo.linalg.dense import norm

_SHARE, _LONGEST = 0.3, 0.05
_WARM_UP, _DELAY = 50, 500


class _State(NamedTuple):
    steps: Array
    units: list[Array]


def _init(params: PyTree) -> _State:
    return _State(jnp.int32(0), [jnp.zeros((), leaf.dtype) for leaf in jax.tree.leaves(params)])


def _update(updates: PyTree, state: _State, params: PyTree) -> tuple[PyTree, _State]:
    directions, structure = jax.tree.flatten(updates)
    pairs = zip(located(params), state.units, strict=True)
    units = [jnp.maximum(_unit(point), known) for point, known in pairs]
    t = state.steps.astype(jnp.float32)
    fading = (t + 1) / (t + _WARM_UP) / (1 + t / _DELAY)
    steps: list[Any] = []
    for unit, direction in zip(units, directions, strict=True):
        # Where all entries agree, x would outrun the inner variables that it relies on.
        share = jnp.minimum(_SHARE, _LONGEST / typical(direction))
        steps.append(
            -(fading.astype(unit.dtype) * share * unit).astype(direction.dtype) * direction
        )
    return jax.tree.unflatten(structure, steps), _State(state.steps + 1, units)


def typical(a: Array) -> Array:
    return norm(a) / max(a.size, 1) ** 0.5


def _unit(point: Array | CurvedPoint) -> Array:
    size = typical(point.extent() if isinstance(point, CurvedPoint) else point)
    return jnp.where(size > 0, jnp.maximum(jnp.clip(size, 0.01, 1), size / 10), 1)


def relative_adam(b2: ArrayLike = 0.999) -> optax.GradientTransformation:
    """Adam's direction, times a share of each leaf's largest typical entry yet, fading as 1/t."""
    adam = optax.scale_by_adam(b2=b2, eps=1e-30)

    def update(updates: PyTree, state: optax.OptState, params: PyTree) -> PyTree:
        # Optax raises a float to an integer step count, which strict promotion would refuse.
        with jax.numpy_dtype_promotion("standard"):
            return adam.update(updates, state, params)

    return optax.chain(adam._replace(update=update), optax.GradientTransformation(_init, _update))


RELATIVE_ADAM = relative_adam()
