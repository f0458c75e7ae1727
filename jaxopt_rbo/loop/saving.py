"""Optax states that every library can donate and save: tuples of distinct arrays, none empty."""

from typing import IO, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree


def without_modules(state: PyTree) -> PyTree:
    """The state with a tuple for each factor. Flax saves no module, and orbax no empty array."""

    def plain(node: Any) -> Any:
        if not _is_ours(node):
            return node
        return tuple(leaf for leaf in jax.tree.leaves(node) if leaf.size)

    return jax.tree.map(plain, state, is_leaf=_is_ours)


def with_modules(state: PyTree, like: PyTree) -> PyTree:
    """The inverse of `without_modules`, given the shapes of a state that has them."""

    def restored(form: Any, plain: Any) -> Any:
        if not _is_ours(form):
            return plain
        arrays = iter(plain)
        return jax.tree.map(lambda a: next(arrays) if a.size else jnp.zeros(a.shape, a.dtype), form)

    return jax.tree.map(restored, like, state, is_leaf=_is_ours)


def _is_ours(node: Any) -> bool:
    return type(node).__module__.startswith("jaxopt_rbo.natural.") and isinstance(node, eqx.Module)


def unshared(state: PyTree, *others: PyTree) -> PyTree:
    """The state, with a new array for each NumPy scalar, repeated array or array of the others."""
    seen = set(map(id, jax.tree.leaves(others)))

    def own(leaf: Any) -> Any:
        is_shared = isinstance(leaf, jax.Array) and id(leaf) in seen
        seen.add(id(leaf))
        return jnp.array(leaf) if is_shared or isinstance(leaf, np.generic) else leaf

    return jax.tree.map(own, state)


def read_format_1(file: IO[bytes], like: Any) -> Any:
    """A `filter_spec` for `equinox.tree_deserialise_leaves` that also reads states of format 1.

    In release 0.3.0, a structured factor with no dense rows or no dense columns held empty arrays.
    This skips them.
    """
    while eqx.is_array(like) and like.size:
        position = file.tell()
        if np.load(file).size:
            file.seek(position)
            break
    return eqx.default_deserialise_filter_spec(file, like)
