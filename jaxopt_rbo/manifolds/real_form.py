"""A user's point as solvers see it: real arrays, each on a manifold of its own.

A complex array becomes its two parts, along a new last axis. A pair of factors on `LowRank` becomes
one array in the place of the first, with None for the second. JAX differentiates through both
changes, so no solver and no derivative rule needs to know of them.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.complex import from_parts, is_complex, to_parts
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.circle import ComplexCircle
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Assigned, Layout, paths_of
from jaxopt_rbo.manifolds.low_rank import LowRank

KeyPath = tuple[Any, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RealForm:
    """The way there and back, for points and tangent vectors, also with leading axes."""

    paths: tuple[KeyPath, ...] = ()
    """Those of the user's variables, in order; empty if none of them changes."""
    split: frozenset[KeyPath] = frozenset()
    pairs: tuple[tuple[KeyPath, KeyPath, int], ...] = ()
    """The paths of L and of R, and the rows of L."""

    @classmethod
    def of(cls, point: PyTree, layout: Layout) -> RealForm:
        rows = jax.tree.leaves_with_path(variables := eqx.filter(point, eqx.is_inexact_array))
        for (_, leaf), manifold, label in zip(rows, layout.manifolds, layout.labels, strict=True):
            if isinstance(manifold, ComplexCircle) and not is_complex(leaf):
                raise TypeError(f"{label} is on ComplexCircle, so it must be complex: add 0j.")
        siblings = collections.defaultdict(list)
        if any(isinstance(manifold, LowRank) for manifold in layout.manifolds):
            for row, manifold, names in zip(
                rows, layout.manifolds, paths_of(variables), strict=True
            ):
                if isinstance(manifold, LowRank) and manifold.rows is None:
                    siblings[names[:-1]].append(row)
        pairs = tuple(_pair(members) for members in siblings.values() if len(members) > 1)
        split = frozenset(path for path, leaf in rows if is_complex(leaf))
        return cls(tuple(path for path, _ in rows), split, pairs) if split or pairs else cls()

    def only_curved(self, layout: Layout) -> RealForm:
        """The form that leaves complex Euclidean variables as they are."""
        curved = itertools.compress(self.paths, map(is_curved, layout.manifolds, strict=True))
        return dataclasses.replace(self, split=self.split.intersection(curved))

    @property
    def partners(self) -> dict[int, int]:
        """Among the user's variables, the index of each R by that of its L."""
        return {self.paths.index(left): self.paths.index(right) for left, right, _ in self.pairs}

    def encode(self, tree: PyTree) -> PyTree:
        if not self.paths:
            return tree
        leaves = dict(jax.tree.leaves_with_path(tree))
        changed: dict[KeyPath, Any] = {p: to_parts(leaves[p]) for p in self.split if p in leaves}
        for left, right, _ in self.pairs:
            changed |= {left: jnp.concatenate([leaves[left], leaves[right]], -2), right: None}
        return jax.tree.map_with_path(changed.get, tree)

    def decode(self, tree: PyTree) -> PyTree:
        if not self.paths:
            return tree
        leaves = dict(jax.tree.leaves_with_path(tree))
        changed = {path: from_parts(leaves[path]) for path in self.split if path in leaves}
        for left, right, rows in self.pairs:
            changed |= zip((left, right), jnp.split(leaves[left], [rows], -2), strict=True)
        return jax.tree.map_with_path(changed.get, tree, is_leaf=lambda leaf: leaf is None)

    def manifolds(self, layout: Layout) -> Assigned:
        """Those of the encoded variables."""
        rows = {left: count for left, _, count in self.pairs}

        def encoded(path: KeyPath, manifold: Manifold) -> Manifold:
            manifold = manifold.in_parts() if path in self.split else manifold
            return dataclasses.replace(manifold, rows=rows[path]) if path in rows else manifold  # type: ignore[call-arg]

        if not self.paths:
            return Assigned(layout.manifolds)
        return Assigned(
            tuple(self.kept([*map(encoded, self.paths, layout.manifolds, strict=True)]))
        )

    def kept[Item](self, items: Sequence[Item]) -> list[Item]:
        """Of one item for each of the user's variables, those for the encoded ones."""
        gone = set(self.partners.values())
        return [item for k, item in enumerate(items) if k not in gone]

    def settings(self, arrays: Sequence[Any]) -> list[Any]:
        """Arrays that broadcast to the user's variables, for the encoded ones."""
        split = {self.paths.index(path) for path in self.split}
        return self.kept([a[..., None] if k in split else a for k, a in enumerate(arrays)])


def in_real_form(point: PyTree, manifold: PyTree, name: str) -> tuple[PyTree, Assigned, RealForm]:
    """The encoded point, its manifolds, and the way back."""
    layout = Layout.of(point, manifold, name)
    form = RealForm.of(point, layout)
    return form.encode(point), form.manifolds(layout), form


def conjugated(gradients: PyTree) -> PyTree:
    """From `jax.grad`'s convention for complex variables to the steepest ascent, and back."""
    return jax.tree.map(lambda leaf: jnp.conj(leaf) if is_complex(leaf) else leaf, gradients)


def _pair(members: list[tuple[KeyPath, Array]]) -> tuple[KeyPath, KeyPath, int]:
    if len(members) > 2:
        names = ", ".join(jax.tree_util.keystr(path) for path, _ in members)
        raise ValueError(
            f"{names} are all on LowRank, whose points are one factor or two. Put each point in a "
            "tuple of its own."
        )
    (left, first), (right, second) = members
    LowRank().for_shape((first.shape, second.shape))
    return left, right, first.shape[-2]
