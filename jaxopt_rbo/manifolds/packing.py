"""Many leaves held as a few arrays, so that a solver's program does not grow with their number."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo._jaxprs.switch import is_on
from jaxopt_rbo.manifolds.base import Manifold, Shape
from jaxopt_rbo.manifolds.euclidean import Euclidean

Leaves = list[Array]
Run = tuple[int, ...]
"""The indices of one leaf, or of Euclidean neighbours that are joined into a vector."""

_FEW_LEAVES, _FAN = 8, 8
_WINDOWS = jax.lax.ScatterDimensionNumbers((1,), (), (0,))


@dataclasses.dataclass(frozen=True)
class Packing:
    """Each pack is a run of leaves, or a stack of runs that have one manifold, shape and dtype."""

    shapes: tuple[Shape, ...]
    packs: tuple[tuple[Run, ...], ...]

    @classmethod
    def apart(cls, leaves: Sequence[Array]) -> Packing:
        """Each leaf is a pack."""
        return cls(tuple(a.shape for a in leaves), tuple(((k,),) for k in range(len(leaves))))

    @classmethod
    def of(cls, manifolds: Sequence[Manifold], leaves: Sequence[Array]) -> Packing:
        apart = cls.apart(leaves)
        if len(leaves) <= _FEW_LEAVES or not is_on("packing"):
            return apart

        flat = _identity(Euclidean())

        def kind(k: int) -> Hashable:
            return leaves[k].dtype.name if _identity(manifolds[k]) == flat else k

        alike = collections.defaultdict(list)
        for _, members in itertools.groupby(range(len(leaves)), kind):
            run = tuple(members)
            alike[_identity(manifolds[run[0]]), apart._shape(run), leaves[run[0]].dtype].append(run)
        packs: list[tuple[Run, ...]] = []
        for runs in alike.values():
            first = runs[0][0]
            stacks = len(runs) > 1 and _broadcasts(manifolds[first], leaves[first])
            packs += [tuple(runs)] if stacks else [(run,) for run in runs]
        return cls(apart.shapes, tuple(sorted(packs)))

    def for_packs(self, of_leaves: Sequence[Any]) -> tuple[Any, ...]:
        """What belongs to each pack's first leaf, such as its manifold."""
        return tuple(of_leaves[runs[0][0]] for runs in self.packs)

    def pack(self, leaves: Sequence[Array]) -> Leaves:
        packs = []
        for runs in self.packs:
            members = [leaves[k] for run in runs for k in run]
            whole = join_leaves(members) if members[1:] else members[0]
            packs.append(whole.reshape(self._pack_shape(runs)))
        return packs

    def unpack(self, packs: Sequence[Array]) -> Leaves:
        """The inverse of `pack`. Further leading axes of the packs lead every leaf."""
        leaves = {}
        for runs, pack in zip(self.packs, packs, strict=True):
            members = list(itertools.chain(*runs))
            if len(members) == 1:
                leaves[members[0]] = pack
                continue
            lead = pack.shape[: pack.ndim - len(self._pack_shape(runs))]
            shapes = tuple(self.shapes[k] for k in members)
            pieces = cut_pack(jax.lax.collapse(pack, len(lead)), shapes)
            leaves.update(zip(members, pieces, strict=True))
        return [leaves[k] for k in range(len(leaves))]

    def to_vector(self, packs: Sequence[Array]) -> Array:
        """All entries, leaf by leaf and row by row, as the indices of a structure count them."""
        if self._is_in_order:
            return jnp.concatenate([pack.ravel() for pack in packs])
        vector = jnp.zeros(sum(pack.size for pack in packs), jnp.result_type(*packs))
        for starts, pack in zip(self._starts, packs, strict=True):
            rows = pack.reshape(len(starts), pack.size // len(starts)).astype(vector.dtype)
            vector = jax.lax.scatter_add(vector, starts, rows, _WINDOWS, unique_indices=True)
        return vector

    def from_vector(self, vector: Array) -> Leaves:
        """The inverse of `to_vector`."""
        shapes = list(map(self._pack_shape, self.packs))
        if self._is_in_order:
            pieces = jax.lax.split(vector, list(map(math.prod, shapes))) if shapes[1:] else [vector]
            return list(map(jnp.reshape, pieces, shapes, strict=True))
        windows = jax.vmap(jax.lax.dynamic_slice, (None, 0, None))
        return [
            windows(vector, starts, (math.prod(shape) // len(starts),)).reshape(shape)
            for starts, shape in zip(self._starts, shapes, strict=True)
        ]

    def _pack_shape(self, runs: tuple[Run, ...]) -> Shape:
        return (len(runs),) * (len(runs) > 1) + self._shape(runs[0])

    def _shape(self, run: Run) -> Shape:
        if len(run) == 1:
            return self.shapes[run[0]]
        return (sum(math.prod(self.shapes[k]) for k in run),)

    @property
    def _is_in_order(self) -> bool:
        order = [k for runs in self.packs for run in runs for k in run]
        return order == sorted(order)

    @property
    def _starts(self) -> list[Any]:
        """For each pack, a column of the places in the vector at which its runs begin."""
        starts = np.cumsum([0, *map(math.prod, self.shapes)], dtype=np.int32)
        return [starts[[run[0] for run in runs], None] for runs in self.packs]


def _branches(items: Sequence[Any]) -> list[Sequence[Any]]:
    """At most `_FAN` stretches, all but the last of one length.

    XLA compiles a kernel for each distinct slice. In a tree of them, most are alike.
    """
    length = 1
    while length * _FAN < len(items):
        length *= _FAN
    return [items[k : k + length] for k in range(0, len(items), length)]


@jax.jit
def join_leaves(leaves: Sequence[Array]) -> Array:
    """The inverse of `cut_pack`."""
    parts = [part[0].ravel() if len(part) == 1 else join_leaves(part) for part in _branches(leaves)]
    return jnp.concatenate(jax.lax.optimization_barrier(parts))


@functools.partial(jax.jit, static_argnums=1)
def cut_pack(array: Array, shapes: Sequence[Shape]) -> Leaves:
    """Leaves of these shapes, from the last axis.

    It is jitted, so that JAX traces and differentiates equal branches once.
    """
    branches = _branches(shapes)
    sizes = [sum(map(math.prod, branch)) for branch in branches]
    pieces = jax.lax.optimization_barrier(jax.lax.split(array, sizes, array.ndim - 1))
    leaves: Leaves = []
    for piece, branch in zip(pieces, branches, strict=True):
        is_leaf = len(branch) == 1
        leaves += (
            [piece.reshape(array.shape[:-1] + branch[0])] if is_leaf else cut_pack(piece, branch)
        )
    return leaves


def _identity(manifold: Manifold) -> Hashable:
    """Equal for manifolds that are known to be the same, even if their settings are traced."""
    settings, structure = jax.tree.flatten(manifold)
    return structure, tuple(a if isinstance(a, int | float) else id(a) for a in settings)


def _broadcasts(manifold: Manifold, leaf: Array) -> bool:
    """Whether it sees a stack as several points. A user's own may have overlooked that."""
    if isinstance(manifold, Euclidean):
        return True
    stack = jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype)
    try:
        verdicts = eqx.filter_eval_shape(manifold.contains, stack)
    except TypeError, ValueError:
        return False
    return verdicts.shape == stack.shape[: stack.ndim - manifold.ndim]
