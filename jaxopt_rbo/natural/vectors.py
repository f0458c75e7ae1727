"""A pytree's variables as one vector."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.layout import as_point, variables_of


def to_vector(tree: PyTree) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in variables_of(tree)])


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
    ends = list(itertools.accumulate(leaf.size for leaf in leaves))
    pairs = zip(jnp.split(vectors, ends[:-1], -1), leaves, strict=True)
    parts = [a.reshape(vectors.shape[:-1] + leaf.shape).astype(leaf.dtype) for a, leaf in pairs]
    return eqx.combine(jax.tree.unflatten(structure, parts), rest)
