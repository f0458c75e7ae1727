"""A pytree's variables as one vector."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.layout import as_point, variables_of
from jaxopt_rbo.manifolds.packing import cut_pack, join_leaves


def to_vector(tree: PyTree) -> Array:
    return join_leaves(variables_of(tree))


def to_vector_like(like: PyTree, tree: PyTree, name: str) -> Array:
    """A user's pytree as a vector, if it is shaped like this one."""
    tree = as_point(tree, name)
    wanted, given = ([leaf.shape for leaf in variables_of(t)] for t in (like, tree))
    if wanted != given:
        raise ValueError(
            f"{name} must be one point, with arrays of shapes {wanted}; got {given}. For several, "
            "use jax.vmap."
        )
    return to_vector(tree).astype(jnp.result_type(*variables_of(like)))


def to_tree(like: PyTree, vectors: Array) -> PyTree:
    """The inverse of `to_vector`. Leading axes of `vectors` lead every leaf."""
    variables, rest = eqx.partition(like, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(variables)
    pieces = cut_pack(vectors, tuple(leaf.shape for leaf in leaves))
    parts = [piece.astype(leaf.dtype) for piece, leaf in zip(pieces, leaves, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, parts), rest)
