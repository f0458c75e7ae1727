"""One lane of a sweep, traced: plain arrays in, plain arrays out, and its data as arguments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.equations import variables
from jaxopt_rbo.sweeps.axes import Axis, is_key
from jaxopt_rbo.sweeps.fingerprint import Summary, summarise

UNTRACEABLE = TypeError, IndexError, OverflowError
_FEW_VALUES = 64


class Program(NamedTuple):
    jaxpr: core.Jaxpr
    constants: list[Any]
    """What the function closed over. New values of these need no compiling."""
    summary: Summary
    output: PyTree
    """The result, with a `ShapeDtypeStruct` for each array."""

    @property
    def outputs(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.outvars]

    @property
    def lane_bytes(self) -> int:
        """Those of its inputs and outputs."""
        avals: list[Any] = [var.aval for var in (*self.jaxpr.invars, *self.jaxpr.outvars)]
        return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)

    def rebuild(self, arrays: list[np.ndarray]) -> PyTree:
        """The result with these arrays, which may have leading axes."""
        remaining = iter(arrays)

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf
            return _like(leaf, next(remaining))

        return jax.tree.map(fill, self.output)


def plain_leaves(tree: PyTree) -> list[Any]:
    """The leaves, with keys as their integers."""
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]


def _like(form: Any, array: Any) -> Any:
    if not is_key(form):
        return array
    return jax.random.wrap_key_data(array, impl=_impl_of(form))


def _impl_of(form: Any) -> Any:
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), form)
    return found[0]


def trace(run: Callable[..., Any], fixed: dict[str, Any], stacked: dict[str, Axis]) -> Program:
    """`run`, with these settings fixed and the others as inputs, in the order of their axes."""
    values = [axis.values for axis in stacked.values()]
    forms, structure = jax.tree.flatten(values)
    outputs = []

    def lane(*arrays: Any) -> list[Any]:
        settings = jax.tree.unflatten(structure, map(_like, forms, arrays))
        result = run(**fixed, **dict(zip(stacked, settings, strict=True)))
        result = jax.tree.map(lambda a: jax.numpy.asarray(a) if eqx.is_array_like(a) else a, result)
        outputs.append(jax.tree.map(_form, result))
        return plain_leaves(eqx.filter(result, eqx.is_array))

    # Weak types, so that a float32 problem stays so, as it does with a Python number.
    shapes = [
        jax.ShapeDtypeStruct(
            a.shape[1:], jax.dtypes.canonicalize_dtype(a.dtype), weak_type=_is_weak(a)
        )
        for a in plain_leaves(values)
    ]
    closed = jax.make_jaxpr(lane)(*shapes)
    if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
        raise RuntimeError("rbo.sweep cannot run under jit, vmap or grad. There, use jax.vmap.")
    return Program(closed.jaxpr, list(closed.consts), summarise(closed.jaxpr), outputs[0])


def _is_weak(array: Any) -> bool:
    return array.ndim == 1 and array.dtype in (np.float64, np.int64)


def _form(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf


def misread(program: Program, stacked: dict[str, Axis]) -> set[str]:
    """The axes of numbers that a trace has not treated as Python would, though it raised nothing.

    An integer power is wrong for a negative exponent and overflows. A number that the program never
    reads may have been tested by `is` or `isinstance`, or put in a string.
    """
    jaxpr, names = program.jaxpr, set()
    owners = [name for name, axis in stacked.items() for _ in jax.tree.leaves(axis.values)]
    for name, var in zip(owners, jaxpr.invars, strict=True):
        if stacked[name].values is not stacked[name].labels:
            continue
        is_read, integers = any(var is atom for atom in jaxpr.outvars), {var}
        for equation in jaxpr.eqns:
            if not integers.intersection(variables(equation.invars)):
                continue
            is_read, results = True, [v for v in equation.outvars if _is_integer(v.aval)]
            integers.update(results)
            # JAX takes an integer power by squaring, and shifts the exponent's bits for that.
            operation = equation.params.get("name", equation.primitive.name)
            if results and ("pow" in operation or operation == "shift_right_logical"):
                names.add(name)
        if not is_read and len(stacked[name].labels) <= _FEW_VALUES:
            names.add(name)
    return names


def _is_integer(aval: Any) -> bool:
    return not aval.shape and jax.dtypes.issubdtype(aval.dtype, np.signedinteger)


def traceable(run: Callable[..., Any], axes: dict[str, Axis]) -> dict[str, Axis]:
    """The axes, with a list in place of each stack whose values `run` needs as Python's own."""
    first = {name: axis.at(0) for name, axis in axes.items()}

    def can_stack(name: str) -> bool:
        try:
            trace(run, {k: v for k, v in first.items() if k != name}, {name: axes[name]})
        except UNTRACEABLE:
            return False
        return True

    try:
        trace(run, first, {})
    except jax.errors.JAXTypeError as error:
        error.add_note("rbo.sweep traces its function as jax.jit does, so return arrays from it.")
        raise
    return {n: a if not a.is_stacked or can_stack(n) else a.listed() for n, a in axes.items()}
