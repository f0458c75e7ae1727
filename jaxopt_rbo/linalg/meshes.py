"""Running on a mesh whose axes are explicit, or are manual as inside `shard_map`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jaxtyping import PyTree

_RUN_AXES = jax.make_user_context(frozenset())


def may_be_sharded() -> bool:
    """On automatic axes a trace cannot see shardings, so any array may have one."""
    return jax.device_count() > 1


def in_turn(fn: Callable[..., PyTree], *columns: Sequence[PyTree]) -> list[PyTree]:
    """`map`, in which a call on large sharded arrays waits for the one before.

    Its work arrays, such as a Gram matrix, are whole on every device. They must not all be alive.
    """
    results: list[PyTree] = []
    for row in zip(*columns, strict=True):
        arrays, rest = eqx.partition(row, eqx.is_array)
        if results and may_be_sharded() and any(a.size >= 2**16 for a in jax.tree.leaves(arrays)):
            results[-1], arrays = jax.lax.optimization_barrier((results[-1], arrays))
        results.append(fn(*eqx.combine(arrays, rest)))
    return results


def varying_axes(tree: PyTree) -> frozenset[Any]:
    """The axes of a `shard_map` along which any of these arrays differs between devices."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    avals = (jax.typeof(a) for a in jax.tree.leaves(tree) if eqx.is_array(a))
    return frozenset().union(*map(axes_of, avals))


def axes_of(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


@contextlib.contextmanager
def varying_along(axes: frozenset[Any]) -> Iterator[None]:
    """In this block, each device along these axes has a run of its own."""
    with _RUN_AXES(axes):
        yield


def varied(tree: PyTree) -> PyTree:
    """The arrays, typed as differing between runs. JAX wants that of a loop's whole state."""
    if not (axes := _RUN_AXES.value):
        return tree

    def cast(leaf: Any) -> Any:
        if not eqx.is_array_like(leaf) or not (missing := axes - axes_of(jax.typeof(leaf))):
            return leaf
        return jax.lax.pcast(leaf, tuple(sorted(missing)), to="varying")

    return jax.tree.map(cast, tree)


def typed_like(array: Array, like: Any) -> Array:
    """The array in the type of another: averaged over the devices that share one copy of that."""
    return _retyped(array, varying_axes(like))


def _retyped(array: Array, axes: frozenset[Any]) -> Array:
    if extra := tuple(sorted(varying_axes(array) - axes)):
        merge = jax.lax.pmean if eqx.is_inexact_array(array) else jax.lax.pmax
        array = merge(array, extra).astype(array.dtype)
    with varying_along(axes):
        return varied(array)


def symmetric_solve(
    operator: Callable[[Array], Array], b: Array, solve: Callable[[Array], Array]
) -> Array:
    """`jax.lax.custom_linear_solve`, which in `shard_map` needs all that it reads of one type."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return jax.lax.custom_linear_solve(operator, b, lambda _, b: solve(b), symmetric=True)
    first, second = (jax.make_jaxpr(fn)(b) for fn in (operator, solve))
    axes = varying_axes((b, first.consts, second.consts))

    def uniform(traced: Any) -> Callable[..., Array]:
        types = [varying_axes(a) for a in (*traced.consts, b)]
        constants = [_retyped(a, axes) for a in traced.consts]

        def call(*args: Any) -> Array:
            *values, vector = map(_retyped, (*constants, args[-1]), types, strict=True)
            return _retyped(jax.core.eval_jaxpr(traced.jaxpr, values, vector)[0], axes)

        return call

    parts = uniform(first), _retyped(b, axes), uniform(second)
    return typed_like(jax.lax.custom_linear_solve(*parts, symmetric=True), b)


def _explicit_mesh(avals: Sequence[Any]) -> AbstractMesh | None:
    return next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)


def spec_of(array: Any) -> PartitionSpec:
    """How an array is sharded over explicit axes."""
    return jax.typeof(array).sharding.spec


def sharded_axis(array: Any) -> int:
    """The first axis along which an array is known to be sharded, or else 0."""
    is_traced = isinstance(array, jax.core.Tracer) or not isinstance(array, Array)
    spec = spec_of(array) if is_traced else getattr(array.sharding, "spec", ())
    return next((k for k, names in enumerate(spec) if names), 0)


def _resharded(tree: PyTree, specs: PyTree = None) -> PyTree:
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(jax.reshard(arrays, PartitionSpec() if specs is None else specs), rest)


def in_automatic_axes(
    fn: Callable[..., PyTree], args: tuple[Any, ...], specs_of: Callable[[PyTree], PyTree]
) -> PyTree:
    """`fn(*args)`, with explicit axes left to the compiler.

    Sums over a sharded axis, reshapes and loops would each need an annotation otherwise.

    Args:
        fn: any function.
        args: its arguments.
        specs_of: gives the shardings that its result's arrays are to have, as a pytree prefix.
    """
    context = jax.sharding.get_abstract_mesh()
    avals = [jax.typeof(a) for a in jax.tree.leaves(args) if isinstance(a, Array)]
    if (mesh := context if context.explicit_axes else _explicit_mesh(avals)) is None:
        return fn(*args)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        result = fn(*_resharded(args))
    with jax.sharding.use_abstract_mesh(mesh):
        return _resharded(result, specs_of(eqx.filter(result, eqx.is_array)))


def in_explicit_axes(fn: Callable[..., list[Any]], arrays: list[Any], avals: list[Any]) -> Any:
    """`fn(*arrays)` for a function that was traced with these types, on explicit axes."""
    mesh, context = _explicit_mesh(avals), jax.sharding.get_abstract_mesh()
    if mesh is None or context.empty or context.explicit_axes:
        return fn(*arrays)

    @jax.jit
    def on_explicit_axes(arrays: list[Any]) -> list[Any]:
        with jax.sharding.use_abstract_mesh(mesh):
            outputs = fn(*jax.reshard(arrays, [aval.sharding.spec for aval in avals]))
        return _resharded(outputs)

    return on_explicit_axes(arrays)
