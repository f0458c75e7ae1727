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
from jaxopt_rbo.programs.descriptions import is_key
from jaxopt_rbo.programs.fingerprint import Summary
from jaxopt_rbo.programs.traced import Code, Traced
from jaxopt_rbo.sweeps.axes import Axis

UNTRACEABLE = TypeError, IndexError, OverflowError
_FEW_VALUES = 64


class Program(NamedTuple):
    code: Code
    data: list[Any]
    """The arrays and floats that the function closed over. New values need no compiling."""
    output: PyTree
    """The result, with a `ShapeDtypeStruct` for each array."""

    @property
    def jaxpr(self) -> core.Jaxpr:
        return self.code.jaxpr

    @property
    def summary(self) -> Summary:
        return self.code.summary

    @property
    def inputs(self) -> list[Any]:
        """The variables for a lane's settings, which follow those for the data."""
        return list(self.jaxpr.invars[len(self.data) :])

    @property
    def outputs(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.outvars]

    @property
    def lane_bytes(self) -> int:
        """Those of its inputs and outputs."""
        avals: list[Any] = [var.aval for var in (*self.inputs, *self.jaxpr.outvars)]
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
        settings = jax.tree.unflatten(structure, map(_like, forms, arrays, strict=True))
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
    traced = Traced.of(lane, tuple(shapes))
    if any(isinstance(array, jax.core.Tracer) for array in traced.data):
        raise RuntimeError("rbo.sweep cannot run under jit, vmap or grad. There, use jax.vmap.")
    if any(jax.typeof(array).sharding.mesh.explicit_axes for array in traced.data):
        raise ValueError(
            "rbo.sweep copies its data to every device, but run closes over an array on a mesh "
            "with explicit axes. Take it off the mesh with jax.device_get."
        )
    return Program(traced.code, traced.data, outputs[0])


def _is_weak(array: Any) -> bool:
    return array.ndim == 1 and array.dtype in (np.float64, np.int64)


def _form(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf


def misread(program: Program, stacked: dict[str, Axis]) -> set[str]:
    """The axes of numbers that a trace has not treated as Python would, though it raised nothing.

    Integer arithmetic can overflow, and a power is wrong for a negative exponent. A number that the
    program never reads may have been tested by `is` or `isinstance`, or put in a string.
    """
    jaxpr, names = program.jaxpr, set()
    owners = [name for name, axis in stacked.items() for _ in jax.tree.leaves(axis.values)]
    numbers = {
        var: name
        for name, var in zip(owners, program.inputs, strict=True)
        if stacked[name].values is stacked[name].labels
    }
    read = {*variables(jaxpr.outvars), *(v for e in jaxpr.eqns for v in variables(e.invars))}
    for var, name in numbers.items():
        if var not in read and len(stacked[name].labels) <= _FEW_VALUES:
            names.add(name)

    # For each integer scalar: a bound on its magnitude, and the axes that it comes from.
    integers = {
        var: (np.abs(stacked[name].labels.astype(float)).max(), {name})
        for var, name in numbers.items()
        if _is_integer(var.aval)
    }
    for equation in jaxpr.eqns:
        sources = set().union(
            *(integers[v][1] for v in variables(equation.invars) if v in integers)
        )
        results: list[Any] = [var for var in equation.outvars if _is_integer(var.aval)]
        if not (sources and results):
            continue
        sizes = [
            np.abs(np.float64(a.val)) if isinstance(a, core.Literal) else integers.get(a, (1,))[0]
            for a in equation.invars
        ]
        bound = _bound(equation, sizes)
        integers |= dict.fromkeys(results, (bound, sources))
        if any(bound > np.iinfo(var.aval.dtype).max for var in results):
            names |= sources
    return names


@np.errstate(over="ignore")
def _bound(equation: core.JaxprEqn, sizes: list[Any]) -> float:
    """A bound on the magnitude of an integer result, given those of the operands."""
    operation = equation.params.get("name", equation.primitive.name)
    if operation == "integer_pow":
        return sizes[0] ** equation.params["y"]
    # JAX takes an integer power by squaring, and shifts the exponent's bits for that.
    if "pow" in operation or operation == "shift_right_logical":
        return np.inf
    if operation == "shift_left":
        return sizes[0] * np.exp2(sizes[1])
    if operation in ("mul", "square"):
        return sizes[0] * sizes[-1]
    return sum(sizes) if operation in ("add", "sub") else max(sizes)


def picks_data(program: Program) -> bool:
    """Whether lanes may each read their own part of the data, by an index or a mask."""
    data = {var for var, a in zip(program.jaxpr.invars, program.data, strict=False) if a.ndim}
    own = set(program.inputs)
    for equation in program.jaxpr.eqns:
        inputs: set[Any] = set(variables(equation.invars))
        picks = any(
            jax.dtypes.issubdtype(v.aval.dtype, kind)
            for v in inputs & own
            for kind in (np.integer, np.bool_)
        )
        if picks and inputs & data:
            return True
        for reached in (data, own):
            reached.update(equation.outvars if inputs & reached else ())
    return False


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
