"""The axes of a grid: which values are stacked for one program, and which loop outside it."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.layout import is_number_list
from jaxopt_rbo.programs.descriptions import is_key


class Axis(NamedTuple):
    values: Any
    """A pytree of arrays that share their first axis, or a list of anything."""
    labels: np.ndarray
    """A number or a name for each value; its position if it has neither."""

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.values, list)

    def at(self, index: int) -> Any:
        if not self.is_stacked:
            return self.values[index]
        value = jax.tree.map(lambda leaf: leaf[index], self.values)
        return value.item() if isinstance(value, np.generic) else value

    def listed(self) -> Axis:
        return Axis([self.at(index) for index in range(len(self.labels))], self.labels)


def as_axis(name: str, values: Any) -> Axis:
    if _is_one_key(values):
        raise TypeError(f"The axis {name} is one key. Pass jax.random.split(key, count).")
    if isinstance(values, set | frozenset):
        values = sorted(values)
    if hasattr(values, "__array__") and not isinstance(values, jax.Array):
        values = np.asarray(values)
        values = values if values.dtype.kind in "biufcV" else values.tolist()
    if (stacked := _stacked(values)) is not None:
        first = jax.tree.leaves(stacked)[0]
        is_plain = first is stacked and isinstance(first, np.ndarray) and first.ndim == 1
        axis = Axis(stacked, first if is_plain else np.arange(len(first)))
        if is_plain and first.dtype.kind in "iu":
            # Without 64-bit mode, a larger integer would wrap around.
            fits = np.array_equal(first, first.astype(jax.dtypes.canonicalize_dtype(first.dtype)))
            axis = axis if fits else axis.listed()
    elif isinstance(values, Mapping):
        axis = Axis(list(values.values()), _labels(list(values)))
    elif (
        isinstance(values, Sequence)
        and not isinstance(values, str)
        and not hasattr(values, "_fields")
    ):
        axis = Axis(list(values), _labels(values))
    else:
        raise TypeError(
            f"The axis {name} must be a list, an array, or a pytree of arrays with one first axis; "
            f"got {values!r}. Put one value in a list, or bind it with functools.partial."
        )
    if not len(axis.labels):
        raise ValueError(f"The axis {name} is empty.")
    return axis


def _is_one_key(values: Any) -> bool:
    if not isinstance(values, jax.Array):
        return False
    return not values.shape if is_key(values) else (values.shape, values.dtype) == ((2,), np.uint32)


def _stacked(values: Any) -> PyTree:
    """The values as a pytree of arrays along their first axis, or None if they are not that."""
    if isinstance(values, range) or (
        type(values) in (list, tuple) and values and all(_is_number(item) for item in values)
    ):
        return np.asarray(values)
    if isinstance(values, list):
        forms = [(item.shape, item.dtype) if eqx.is_array(item) else None for item in values]
        if not forms or forms[0] is None or len(set(forms)) > 1:
            return None
        return jax.numpy.stack(values) if is_key(values[0]) else np.stack(values)
    leaves, structure = jax.tree.flatten(values, is_leaf=is_number_list)
    if not all(is_number_list(leaf) or (eqx.is_array(leaf) and leaf.ndim) for leaf in leaves):
        return None
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError("rbo.sweep cannot run under jit, vmap or grad. There, use jax.vmap.")
    leaves = [leaf if is_key(leaf) else np.asarray(leaf) for leaf in leaves]
    return jax.tree.unflatten(structure, leaves) if len(set(map(len, leaves))) == 1 else None


def _is_number(item: Any) -> bool:
    return isinstance(item, numbers.Number | np.bool_)


def _labels(values: Sequence[Any]) -> np.ndarray:
    def label(value: Any) -> Any:
        if isinstance(value, str) or _is_number(value):
            return value
        if isinstance(value, optax.GradientTransformation):
            return None
        if value is None or is_number_list(list(value) if type(value) is tuple else value):
            return str(value)
        return getattr(value, "__name__", type(value).__name__)

    labels = list(map(label, values))
    return np.array(labels) if len(set(labels) - {None}) == len(labels) else np.arange(len(labels))
