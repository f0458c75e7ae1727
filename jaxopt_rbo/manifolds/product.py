"""The operations of a manifold, on pytrees."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import is_half, safe_sqrt, widened
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.manifolds.base import roughly
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, ManifoldTree, as_point, variables_of
from jaxopt_rbo.manifolds.real_form import RealForm


class Product(ManifoldTree):
    """The product of the manifolds of a pytree's leaves. Scalars are summed over all leaves.

    Args:
        manifold: one manifold, a pytree prefix of them, or a rule `(path, leaf) -> manifold`.
            Other leaves are on the manifold that their module declares, or Euclidean.
    """

    def manifolds(self, x: PyTree) -> PyTree:
        """The manifold of each variable of x, in the structure of x."""
        layout = Layout.of(as_point(_widened(x), "x"), self.manifold, "x")
        return jax.tree.unflatten(layout.structure, layout.manifolds)

    def contains(self, x: PyTree) -> Array:
        x, is_rough = as_point(_widened(x), "x"), any(map(is_half, jax.tree.leaves(x)))
        with roughly(is_rough):
            return Layout.of(x, self.manifold, "x").contains(variables_of(x))

    def nearest(self, x: PyTree) -> PyTree:
        """x with each variable at the nearest point of its manifold. Flat ones keep their dtype."""
        layout, points = self._map("nearest", _widened(x))
        kept = {path: leaf for path, leaf in jax.tree.leaves_with_path(x) if is_half(leaf)}
        paths = [path for path, _ in jax.tree.leaves_with_path(layout.tangent_tree(points))]
        rows = zip(layout.manifolds, paths, points, strict=True)
        return layout.rebuild([a if is_curved(m) else kept.get(path, a) for m, path, a in rows])

    def inner(self, x: PyTree, u: PyTree, v: PyTree) -> Array:
        return _total(self._map("inner", x, u, v)[1])

    def norm(self, x: PyTree, u: PyTree) -> Array:
        return safe_sqrt(self.inner(x, u, u))

    def squared_dist(self, x: PyTree, y: PyTree) -> Array:
        return _total(self._map("squared_dist", x, y)[1])

    def dist(self, x: PyTree, y: PyTree) -> Array:
        return safe_sqrt(self.squared_dist(x, y))

    def project(self, x: PyTree, u: PyTree) -> PyTree:
        return Layout.tangent_tree(*self._map("project", x, u))

    def gradient(self, x: PyTree, u: PyTree) -> PyTree:
        return Layout.tangent_tree(*self._map("gradient", x, u))

    def transport(self, x: PyTree, y: PyTree, u: PyTree) -> PyTree:
        return Layout.tangent_tree(*self._map("transport", x, y, u))

    def log(self, x: PyTree, y: PyTree) -> PyTree:
        return Layout.tangent_tree(*self._map("log", x, y))

    def retract(self, x: PyTree, u: PyTree) -> PyTree:
        return Layout.rebuild(*self._map("retract", x, u))

    def exp(self, x: PyTree, u: PyTree) -> PyTree:
        return Layout.rebuild(*self._map("exp", x, u))

    def random_tangent(self, key: Array, x: PyTree) -> PyTree:
        key, x = as_key(key, required=True), as_point(x, "x")
        layout, leaves = Layout.of(x, self.manifold, "x"), variables_of(x)
        keys = jax.random.split(key, len(leaves))
        draws = _each(
            x, layout, lambda k, manifold, a: manifold.random_tangent(keys[k], a), [leaves]
        )
        return layout.tangent_tree(draws)

    def _map(self, method: str, x: PyTree, *others: PyTree) -> tuple[Layout, list[Array]]:
        x = as_point(x, "x")
        layout = Layout.of(x, self.manifold, "x")
        columns = [variables_of(as_point(tree, "an argument")) for tree in (x, *others)]
        if any(len(column) != len(layout.manifolds) for column in columns):
            raise ValueError(f"Each argument of {method} must have the structure of x.")
        return layout, _each(x, layout, lambda k, m, *arrays: getattr(m, method)(*arrays), columns)


def _each(
    x: PyTree, layout: Layout, call: Callable[..., Any], columns: list[list[Array]]
) -> list[Array]:
    """`call(index, manifold, *arrays)` for each variable of x. A pair of factors goes together."""
    partners, results = RealForm.of(x, layout).partners, {}
    for k, manifold in enumerate(layout.manifolds):
        if k in partners:
            both = call(k, manifold, *((column[k], column[partners[k]]) for column in columns))
            results[k], results[partners[k]] = both if type(both) is tuple else (both, 0 * both)
        elif k not in results:
            results[k] = call(k, manifold, *(column[k] for column in columns))
    return [results[k] for k in sorted(results)]


def _widened(x: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: widened(leaf, "x") if is_half(leaf) else leaf, x)


def _total(parts: Sequence[Array]) -> Array:
    return jnp.stack([part.sum() for part in parts]).sum()
