"""A pytree's variables as one vector."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.complex import from_parts, is_complex, real_entries
from jaxopt_rbo.linalg.dense import as_real
from jaxopt_rbo.manifolds.layout import as_point, variables_of
from jaxopt_rbo.manifolds.packing import cut_pack, join_leaves


def to_vector(tree: PyTree) -> Array:
    return join_leaves(real_leaves(tree))


def real_leaves(tree: PyTree) -> list[Array]:
    """The variables, with the parts of a complex one along a new last axis."""
    return [real_entries(leaf) for leaf in variables_of(tree)]


def to_vector_like(like: PyTree, tree: PyTree, name: str) -> Array:
    """A user's pytree as a vector, if it is shaped like this one."""
    tree = as_point(tree, name)
    wanted, given = ([leaf.shape for leaf in variables_of(t)] for t in (like, tree))
    if wanted != given:
        raise ValueError(
            f"{name} must be one point, with arrays of shapes {wanted}; got {given}. For several, "
            "use jax.vmap."
        )
    pairs = zip(variables_of(tree), variables_of(like), strict=True)
    leaves = [
        leaf.astype(own.dtype) if is_complex(own) else as_real(leaf, name) for leaf, own in pairs
    ]
    return to_vector(leaves).astype(jnp.result_type(*real_leaves(like)))


def to_tree(like: PyTree, vectors: Array) -> PyTree:
    """The inverse of `to_vector`. Leading axes of `vectors` lead every leaf."""
    variables, rest = eqx.partition(like, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(variables)
    pieces = cut_pack(vectors, tuple(leaf.shape for leaf in real_leaves(leaves)))
    pieces = [from_parts(a) if is_complex(b) else a for a, b in zip(pieces, leaves, strict=True)]
    parts = [piece.astype(leaf.dtype) for piece, leaf in zip(pieces, leaves, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, parts), rest)


def to_variances(like: PyTree, vector: Array) -> PyTree:
    """`to_tree` for variances. That of a complex entry is the sum over its parts."""
    return jax.tree.map(lambda a: a.real + a.imag if is_complex(a) else a, to_tree(like, vector))
