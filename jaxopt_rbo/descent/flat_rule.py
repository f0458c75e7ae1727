"""Asking an optax rule for a step in frame coordinates, where the parameters have no place."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves


def ask_rule(
    rule: optax.GradientTransformation,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    manifolds: Mapping[int, Manifold],
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    """`rule.update`, refused if it reads a point of a manifold for anything but weight decay.

    Args:
        rule: any optax transformation.
        gradients: coordinates, in the structure of `params`.
        state: the rule's.
        params: the point.
        manifolds: those of some leaves of `params`, by their index.
        extra_args: for rules that take them.
    """
    update = optax.with_extra_args_support(rule).update
    leaves, structure = jax.tree.flatten(params)
    hidden = {i: CurvedPoint(m, leaves[i]) for i, m in manifolds.items() if is_curved(m)}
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

    def __init__(self, manifold: Manifold, point: Array) -> None:
        self.manifold, self.point = manifold, point
        self.shape, self.dtype, self.ndim, self.size = (
            point.shape,
            point.dtype,
            point.ndim,
            point.size,
        )

    @property
    def frame(self) -> Frame:
        return self.manifold.frame(self.point)

    def __mul__(self, rate: Any) -> Array:
        """The coordinates of the part of `rate * point` that lies along the manifold."""
        if jnp.ndim(rate):
            raise TypeError("Only a scalar can multiply a point.")
        return rate * self.frame.coordinates(self.manifold.project(self.point, self.point))

    __rmul__ = __mul__

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """`inject_hyperparams` converts the parameters, only to learn their dtype."""
        return np.full(self.shape, np.nan, dtype or self.dtype)


def _rule_in(error: Exception) -> str:
    """The name of the innermost optax rule that the error passed through."""
    names = [frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__)]
    rules = [name.split(".")[0] for name in names if ".<locals>.update" in name]
    return f"The rule {rules[-1]}" if rules else "This optimiser"


def module_of(tx: Any) -> Any:
    """The module whose bound methods make up this transformation, if any."""
    return getattr(getattr(tx, "update", None), "owner", None)


def keeps_direction(rule: optax.GradientTransformation) -> bool:
    """Whether the rule is known to return a multiple of the gradient, whatever its shape."""
    return getattr(module_of(rule), "keeps_direction", False)


def step_in_chart(
    rule: optax.GradientTransformation,
    state: optax.OptState,
    layout: Layout,
    x: Chart,
    value: Array,
    gradient: Array,
    function: Callable[[Leaves], tuple[Array, PyTree]] | None,
    outer_step: Array | None = None,
) -> tuple[Array, optax.OptState]:
    """The coordinates of a rule's next step. It sees pytrees in the structure of the point."""
    if keeps_direction(rule):
        return rule.update(gradient, state, outer_step=outer_step)
    tree = layout.tangent_tree(x.parts(gradient))
    extra_args = {"value": value, "grad": tree}
    if function is not None:
        extra_args["value_fn"] = lambda point: function(layout.pack(point))[0]
    else:
        extra_args["value_fn"] = _no_function
    point, manifolds = layout.tangent_tree(x.point), dict(enumerate(layout.manifolds))
    updates, new = ask_rule(rule, tree, state, point, manifolds, extra_args)
    new = jax.tree.map(lambda a, old: jnp.asarray(a, jnp.result_type(old)), new, state)
    return x.project(x.flatten(layout.pack(updates))), new


def _no_function(point: PyTree) -> Array:
    raise TypeError(
        "This rule cannot have a line search. For one at the outer level, use rbo.implicit_lbfgs()."
    )
