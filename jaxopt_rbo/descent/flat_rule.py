"""Asking an optax rule for a step in frame coordinates, where the parameters have no place."""

import traceback
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.euclidean import Euclidean


def is_curved(manifold: Manifold) -> bool:
    return type(manifold) is not Euclidean


def ask_rule(
    rule: optax.GradientTransformation,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    frames: Mapping[int, tuple[Manifold, Frame]],
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    """`rule.update`, refused if it reads a point of a manifold for anything but weight decay.

    Args:
        rule: any optax transformation.
        gradients: coordinates, in the structure of `params`.
        state: the rule's.
        params: the point.
        frames: the manifolds and frames of some leaves of `params`, by their index.
        extra_args: for rules that take them.
    """
    update = optax.with_extra_args_support(rule).update
    leaves, structure = jax.tree.flatten(params)
    hidden = {i: CurvedPoint(*pair) for i, pair in frames.items() if is_curved(pair[0])}
    if not hidden:
        return update(gradients, state, params, **extra_args)
    shown = jax.tree.unflatten(structure, [hidden.get(i, leaf) for i, leaf in enumerate(leaves)])
    try:
        return update(gradients, state, shown, **extra_args)
    except (TypeError, ValueError, AttributeError) as error:
        # If the rule fails on the real parameters too, that error is the one to show.
        jax.eval_shape(lambda: update(gradients, state, params, **extra_args))
        kinds = sorted({type(point.manifold).__name__ for point in hidden.values()})
        raise TypeError(
            f"{_rule_in(error)} reads the parameters as points of a flat space, which is wrong on "
            f"{' and '.join(kinds)}. Use a rule that needs only gradients (weight decay is fine), "
            "rbo.lbfgs() or rbo.dog(); or keep it to the other leaves with optax.partition."
        ) from None


class CurvedPoint:
    """Stands in for a point of a manifold. A rule for flat space can only take a multiple of it."""

    __array_ufunc__ = None

    def __init__(self, manifold: Manifold, frame: Frame) -> None:
        self.manifold, self.frame, point = manifold, frame, frame.point
        self.shape, self.dtype, self.ndim, self.size = (
            point.shape,
            point.dtype,
            point.ndim,
            point.size,
        )

    def __mul__(self, rate: Any) -> Array:
        """The coordinates of the part of `rate * point` that lies along the manifold."""
        if jnp.ndim(rate):
            raise TypeError("Only a scalar can multiply a point.")
        point = self.frame.point
        return rate * self.frame.coordinates(self.manifold.project(point, point))

    __rmul__ = __mul__

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """`inject_hyperparams` converts the parameters, only to learn their dtype."""
        return np.full(self.shape, np.nan, dtype or self.dtype)


def _rule_in(error: Exception) -> str:
    """The name of the innermost optax rule that the error passed through."""
    names = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__)]
    rules = [name.split(".")[0] for name in names if ".<locals>.update" in name]
    return f"The rule {rules[-1]}" if rules else "This optimiser"
