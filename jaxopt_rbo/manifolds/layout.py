"""Which leaves of a pytree are variables, and which manifold each is on."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import as_inexact
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.face import Face
from jaxopt_rbo.manifolds.kinks import Kinks, Nonsmooth
from jaxopt_rbo.manifolds.packing import Leaves, Packing
from jaxopt_rbo.manifolds.penalties import Penalty

Path = tuple[str, ...]


def manifold_field(manifold: Manifold, **kwargs: Any) -> Any:
    """An `eqx.field` that says which manifold a module's weight is on.

    Solvers read it wherever the module sits in a point, unless they are told another manifold.
    """
    return eqx.field(metadata={"manifold": manifold}, **kwargs)


def as_point(tree: PyTree, name: str) -> PyTree:
    """Convert numbers, lists of numbers and NumPy arrays to float arrays.

    In an Equinox module only float arrays are variables: its numbers and index arrays are settings.
    """

    def convert(path: Sequence[Any], leaf: Any, in_module: bool = False) -> Any:
        if isinstance(leaf, eqx.Module):
            return jax.tree.map_with_path(lambda p, a: convert((*path, *p), a, True), leaf)
        is_variable = eqx.is_inexact_array(leaf) if in_module else _is_numeric(leaf)
        return as_inexact(leaf, _label(name, _names(path))) if is_variable else leaf

    return jax.tree.map_with_path(
        convert, tree, is_leaf=lambda node: isinstance(node, eqx.Module) or is_number_list(node)
    )


def is_number_list(node: Any) -> bool:
    """Whether this is a nested list of numbers, which a user means as one array."""
    return (
        isinstance(node, list)
        and len(node) > 0
        and all(_is_number(item) or is_number_list(item) for item in node)
    )


class ManifoldTree(eqx.Module):
    """Manifolds in any form that `manifold=` takes. It is one such form itself."""

    manifold: PyTree = None


class Sealed:
    """Settings whose arrays no pytree shows. `nnx.Optimizer` refuses an optimiser with any."""

    def __init__(self, content: PyTree) -> None:
        self.content = content


class Assigned(eqx.Module):
    """A manifold for each variable of a point, in order."""

    manifolds: tuple[Manifold, ...]


class Layout(eqx.Module):
    """A pytree of points taken apart: its variables as a list of packs.

    Unless it was built with `packed=True`, each variable is a pack of its own.
    """

    manifolds: tuple[Manifold, ...]
    """One for each variable."""
    constants: PyTree
    """The pytree with None in place of each variable."""
    labels: tuple[str, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    packing: Packing = eqx.field(static=True)
    kinks: Kinks | None = None

    @classmethod
    def of(cls, point: PyTree, manifold: PyTree, name: str, packed: bool = False) -> Layout:
        """Match a manifold, a pytree prefix of manifolds or a path rule to the point's leaves."""
        variables, constants = eqx.partition(point, eqx.is_inexact_array)
        arrays, structure = jax.tree.flatten(variables)
        if not sum(leaf.size for leaf in arrays):
            raise ValueError(
                f"{name} holds no numbers to optimise, as arrays or in dicts, lists or tuples of "
                f"them: got the {type(point).__name__} {point!r}."
            )
        paths = paths_of(variables)
        if isinstance(manifold, Assigned):
            manifolds = manifold.manifolds
        else:
            given = _given(_unwrapped(manifold), point, dict(zip(paths, arrays, strict=True)), name)
            declared = dict(_declared_in(point, ()))
            manifolds = tuple(
                _lookup(given, path) or _lookup(declared, path) or Euclidean() for path in paths
            )
        labels = tuple(_label(name, path) for path in paths)
        for chosen, label, leaf in zip(manifolds, labels, arrays, strict=True):
            if not isinstance(chosen, Manifold):
                raise TypeError(
                    f"The manifold of {label} must be an instance, such as rbo.Stiefel(), or None; "
                    f"got {chosen!r}."
                )
            chosen.check_shape(leaf.shape, label)
        packing = Packing.of(manifolds, arrays) if packed else Packing.apart(arrays)
        return cls(manifolds, constants, labels, structure, packing)

    @property
    def pack_manifolds(self) -> tuple[Manifold, ...]:
        return self.packing.for_packs(self.manifolds)

    def pack(self, tree: PyTree) -> Leaves:
        """The packs of a point or a tangent vector."""
        return self.packing.pack(variables_of(tree))

    def rebuild(self, leaves: Sequence[Array]) -> PyTree:
        """The point with these packs."""
        return eqx.combine(self.tangent_tree(leaves), self.constants)

    def tangent_tree(self, leaves: Sequence[Array]) -> PyTree:
        """The packs in the point's structure, with None for all that is not a variable."""
        return jax.tree.unflatten(self.structure, self.packing.unpack(leaves))

    def chart(self, leaves: Sequence[Array], dtype: np.dtype | None = None) -> Chart:
        dtype = jnp.result_type(*leaves) if dtype is None else dtype
        chart = Chart.at(self.pack_manifolds, list(leaves), dtype, self.packing)
        return chart if self.kinks is None else Face.around(chart, self.kinks)

    def with_kinks(
        self, given: Nonsmooth | None, leaves: Sequence[Array], dtype: np.dtype
    ) -> Layout:
        """With these bounds and penalties, or without any, for a point with packs like these."""
        kinks = given and Kinks.of(given, self.packing.unpack(leaves), self.packing, dtype)
        return dataclasses.replace(self, kinks=kinks)

    def contains(self, leaves: Sequence[Array]) -> Array:
        pairs = zip(self.pack_manifolds, leaves, strict=True)
        checks = [jnp.all(manifold.contains(leaf)) for manifold, leaf in pairs]
        if (kinks := self.kinks) is not None:
            entries = self.packing.to_vector([leaf.astype(kinks.low.dtype) for leaf in leaves])
            checks.append(kinks.contains(entries))
        return jnp.stack(checks).all()

    def require(self, point: PyTree) -> None:
        """Raise for the first concrete variable that is off its manifold."""
        leaves = variables_of(point)
        for manifold, label, leaf in zip(self.manifolds, self.labels, leaves, strict=True):
            manifold.require(leaf, label)


def penalties_of(spec: PyTree, point: PyTree, name: str) -> tuple[Penalty | None, ...]:
    """A penalty or None for each variable, from any form that `penalty=` takes."""

    def is_penalty(node: Any) -> bool:
        return isinstance(node, Penalty)

    variables = eqx.filter(point, eqx.is_inexact_array)
    leaves = dict(zip(paths_of(variables), variables_of(point), strict=True))
    if _is_rule(spec):
        given = {path: _ask(spec, path, leaf) for path, leaf in leaves.items()}
        given = {path: one.spread() if is_penalty(one) else one for path, one in given.items()}
        named = list(given.values())
    else:
        named = jax.tree.leaves(spec, is_leaf=is_penalty)
        spec = jax.tree.map(lambda a: a.spread() if is_penalty(a) else a, spec, is_leaf=is_penalty)
        given = dict(_named_in(spec, _unboxed(point), (), "the point", name))
    # A copy of the model, with penalties put in by `eqx.tree_at`, holds arrays beside them.
    is_copy = isinstance(spec, eqx.Module) and any(map(is_penalty, named))
    if strays := [one for one in named if not (one is None or is_penalty(one) or is_copy)]:
        raise TypeError(f"{name} must hold penalties, such as rbo.L1(0.1); got {strays[0]!r}.")
    return tuple(_lookup(given, path) for path in leaves)


def variables_of(point: PyTree) -> list[Array]:
    """The float arrays of a point or a tangent vector, in order."""
    return [leaf for leaf in jax.tree.leaves(point) if eqx.is_inexact_array(leaf)]


def zero_coordinates(point: PyTree, other: PyTree) -> Array:
    """Zeros for all of a point's variables, in the dtype that it shares with another point."""
    leaves = variables_of(point)
    dtype = jnp.result_type(*leaves, *variables_of(other))
    return jnp.zeros(sum(leaf.size for leaf in leaves), dtype)


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | np.number) and not isinstance(leaf, bool)


def _is_numeric(leaf: Any) -> bool:
    is_numeric_array = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.number)
    return is_numeric_array or _is_number(leaf) or is_number_list(leaf)


def paths_of(tree: PyTree) -> list[Path]:
    """The path of each leaf. Flax's boxes are no part of it, since they come and go."""
    return [_names(path) for path, _ in jax.tree.leaves_with_path(_unboxed(tree))]


def _unboxed(tree: PyTree) -> PyTree:
    def content(node: Any) -> PyTree:
        return _unboxed(*_children(node).values()) if _is_box(node) else node

    return jax.tree.map(content, tree, is_leaf=_is_box)


def _is_box(node: Any) -> bool:
    """Flax wraps a weight with its metadata, as an `nnx.Param` or an `nn.Partitioned`."""
    return any(
        kind.__name__ in ("Variable", "AxisMetadata") and kind.__module__.startswith("flax.")
        for kind in type(node).__mro__
    )


def _names(path: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _label(name: str, path: Path) -> str:
    return ".".join((name, *path))


def _unwrapped(spec: PyTree) -> PyTree:
    spec = spec.content if isinstance(spec, Sealed) else spec
    return _unwrapped(spec.manifold) if isinstance(spec, ManifoldTree) else spec


def _given(spec: PyTree, point: PyTree, leaves: dict[Path, Array], name: str) -> dict[Path, Any]:
    """The manifolds that a rule or a pytree prefix names."""
    if not _is_rule(spec):
        return dict(_named_in(_unboxed(spec), _unboxed(point), (), name))
    given = {path: _ask(spec, path, leaf) for path, leaf in leaves.items()}
    if all(chosen is None for chosen in given.values()) and not _is_partial(point):
        paths = textwrap.shorten(", ".join(repr(".".join(path)) for path in leaves), 300)
        raise ValueError(
            f"The manifold rule matches no leaf of {name}, whose paths are {paths}. If all are "
            "meant to be flat, let it return rbo.Euclidean()."
        )
    return given


def _is_rule(spec: PyTree) -> bool:
    return callable(spec) and jax.tree_util.all_leaves([spec]) and not isinstance(spec, type)


def _is_partial(point: PyTree) -> bool:
    """Whether `optax.partition` or `optax.masked` has taken leaves out, which a rule may match."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return any(map(is_masked, jax.tree.leaves(point, is_leaf=is_masked)))


def _ask(rule: Callable[[str, Array], Any], path: Path, leaf: Array) -> Any:
    try:
        return rule(".".join(path), leaf)
    except TypeError as error:
        error.add_note("A function given as manifold= or penalty= is called as rule(path, leaf).")
        raise


def _children(node: PyTree) -> dict[str, PyTree]:
    """The direct children of a pytree node, by name; none for a leaf."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {_names(path)[0]: child for path, child in children if path}


def _named_in(
    spec: PyTree, point: PyTree, path: Path, name: str, what: str = "manifold"
) -> Iterator[tuple[Path, Any]]:
    """The manifolds or penalties of a pytree prefix. Its dictionaries may name just some keys."""
    if isinstance(spec := _unwrapped(spec), Manifold | Penalty | type | str):
        yield path, spec
        return
    if spec is None or (path and jax.tree_util.all_leaves([spec])):
        return  # What `eqx.tree_at` leaves of a model, beside the manifolds put into it.
    if path and not jax.tree.leaves(point):
        return  # What `optax.partition` or `eqx.filter` has taken out.
    wanted, present = _children(spec), _children(point)
    if jax.tree_util.all_leaves([spec]):
        yield path, spec
    elif wanted.keys() - present.keys() or (
        isinstance(spec, tuple | list) and len(wanted) != len(present)
    ):
        strays = [key for key in wanted if key not in present]
        raise ValueError(
            f"The {what} tree does not match {_label(name, path)}: it has the entries "
            f"{strays or list(wanted)} where the point has {list(present) or 'one array'}."
        )
    for key, child in wanted.items():
        yield from _named_in(child, present[key], (*path, key), name, what)


def _declared_in(node: PyTree, path: Path) -> Iterator[tuple[Path, Manifold]]:
    if isinstance(node, eqx.Module):
        for field in dataclasses.fields(node):
            if "manifold" in field.metadata:
                yield (*path, field.name), field.metadata["manifold"]
    for key, child in _children(node).items():
        yield from _declared_in(child, (*path, key))


def _lookup(manifolds: dict[Path, Any], path: Path) -> Any:
    """The entry for the longest prefix of `path`, if any."""
    prefixes = (path[:length] for length in range(len(path), -1, -1))
    return next((manifolds[p] for p in prefixes if manifolds.get(p) is not None), None)
