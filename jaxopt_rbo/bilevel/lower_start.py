"""What `rbo.solve` takes about the lower model: its start, and the state that it updates itself."""

import functools
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.batches import Sampled
from jaxopt_rbo.loop.inputs import as_data
from jaxopt_rbo.manifolds.layout import as_point, paths_of, variables_of
from jaxopt_rbo.manifolds.real_form import in_real_form

_STARTS = 2**32 - 1
"""Folded into the key, so that starts and batches are independent."""


def as_lower_start(y0: Any, key: Array | None, manifold: PyTree) -> tuple[PyTree, Sampled | None]:
    """The first start, and the source of fresh ones if `y0` is a function of a key."""
    if not callable(y0) or variables_of(y0):
        return as_point(y0, "y0"), None
    if key is None:
        raise TypeError("y0 is a function of a key, so pass key=jax.random.key(0) too.")
    key = jax.random.fold_in(as_key(key), _STARTS)
    fresh = Sampled(functools.partial(_drawn, y0, manifold), key, "y0").traced()
    return as_point(y0(key), "y0"), fresh


def _drawn(y0: Callable[[Array], PyTree], manifold: PyTree, key: Array) -> list[Array]:
    return variables_of(in_real_form(as_point(y0(key), "y0"), manifold, "y0")[0])


def as_model_state(state: PyTree) -> PyTree:
    """Arrays alone, or None if there are none."""
    arrays = jax.tree.map(_as_array, state)
    return arrays if jax.tree.leaves(arrays) else None


def _as_array(leaf: Any) -> Array:
    if not eqx.is_array_like(leaf):
        raise TypeError(f"model_state must hold only arrays, got a {type(leaf).__name__}.")
    return jax.numpy.asarray(as_data(leaf, "model_state"))


def refuse_statistics(x0: PyTree, y0: PyTree, objectives: tuple[Any, ...]) -> None:
    """Raise for running statistics in y, which gradients would leave stale or would spoil.

    The objectives are the traces of the upper and the lower one.
    """

    def is_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.State) or type(node).__name__ == "BatchStat"

    names = [".".join(("y0", *path)) for path in paths_of(eqx.filter(y0, eqx.is_inexact_array))]
    skipped = len(variables_of(x0))
    upper, lower = (f.reads()[skipped : skipped + len(names)] for f in objectives)
    stale = [
        name
        for name, *reads in zip(names, upper, lower, strict=True)
        if reads == [True, False] or re.search(r"\.batch_stats\b", name)
    ]
    if stale or any(map(is_state, jax.tree.leaves(y0, is_leaf=is_state))):
        raise ValueError(
            f"{stale[0] if stale else 'The state in y0'} cannot be learned from the lower "
            "objective's gradient. Pass running statistics, such as BatchNorm's, as model_state=, "
            "and constants in args."
        )
