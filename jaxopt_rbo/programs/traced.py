"""A function as it behaves now: its jaxpr, and apart from that the data that it has read."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax._src import util as jax_util
from jax.extend import core
from jax.interpreters import partial_eval
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.equations import inline, open_jaxpr, rename
from jaxopt_rbo.linalg.meshes import in_explicit_axes
from jaxopt_rbo.programs.descriptions import (
    Identified,
    OpaqueError,
    callables_reached,
    describe,
    is_installed,
)
from jaxopt_rbo.programs.fingerprint import is_own, summarise


class Code(Identified):
    """A jaxpr that closes over nothing. Equal keys mean equal programs."""

    def __init__(self, jaxpr: core.Jaxpr, structure: Any, statics: list[Any]) -> None:
        self.jaxpr, self.summary = jaxpr, summarise(jaxpr)
        self.call = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))
        self.structure, self.statics = structure, statics
        """The result's structure, and its leaves with None for each array."""
        try:
            self.key = self.summary.digest, self.summary.callbacks, structure, describe(statics)
        except OpaqueError:
            self.key = None

    def result(self, arrays: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(self.structure, filled(self.statics, arrays))

    def forms(self) -> PyTree:
        """The result, with a `ShapeDtypeStruct` for each array."""
        return self.result([_form(var.aval) for var in self.jaxpr.outvars])


class Traced(eqx.Module):
    """Stands in for a function. Arrays and floats that it closed over are leaves of this pytree."""

    code: Code
    data: list[Any]

    @classmethod
    def of(cls, fn: Callable[..., PyTree], inputs: tuple[Any, ...], *bound: PyTree) -> Traced:
        """`fn(*inputs, *bound)` as a function of arrays like those in `inputs`."""
        leaves, structure = jax.tree.flatten((bound, inputs))
        arrays, statics = split(leaves)
        results = []

        def flat(*arrays: Any) -> list[Any]:
            bound, inputs = jax.tree.unflatten(structure, filled(statics, arrays))
            leaves, result = jax.tree.flatten(fn(*inputs, *bound))
            outputs, rest = split(leaves)
            results.append((result, rest))
            return outputs

        jaxpr, constants = _without_data(jax.make_jaxpr(flat)(*arrays))
        if _forget_bodies((fn, statics), summarise(jaxpr).bodies):
            jaxpr, constants = _without_data(jax.make_jaxpr(lambda *a: flat(*a))(*arrays))
        count = len(split(jax.tree.leaves(bound))[0])
        return cls(Code(jaxpr, *results[-1]), [*constants, *arrays[:count]])

    @classmethod
    def with_rules(
        cls, fn: Callable[..., PyTree], inputs: tuple[Any, ...], *bound: PyTree
    ) -> Traced:
        """`of`, for a function that will be differentiated, so that its custom rules matter."""
        traced = cls.of(fn, inputs, *bound)
        try:
            rules = _describe_rules(traced, split(jax.tree.leaves(inputs))[0])
        except jax.errors.UnexpectedTracerError:
            # A rule closes over a traced value, so it cannot outlive the trace that made it.
            traced, rules = cls.of(lambda *values: _afresh(values, fn), inputs, *bound), None
        except OpaqueError, NotImplementedError, TypeError, ValueError:
            rules = None
        known = rules is not None and traced.code.key is not None
        traced.code.key = (traced.code.key, rules) if known else None
        return traced

    def reads(self, outputs: int = 1) -> list[bool]:
        """For each array among the inputs, whether any of the first outputs depends on it."""
        jaxpr = self.code.jaxpr
        wanted = [k < outputs for k in range(len(jaxpr.outvars))]
        return list(partial_eval.dce_jaxpr(jaxpr, wanted)[1][len(self.data) :])

    def __call__(self, *inputs: PyTree) -> PyTree:
        arrays = [*self.data, *split(jax.tree.leaves(inputs))[0]]
        avals: list[Any] = [var.aval for var in self.code.jaxpr.invars]
        arrays = [
            a if a.dtype == aval.dtype else jnp.asarray(a, aval.dtype)
            for a, aval in zip(arrays, avals, strict=True)
        ]
        return self.code.result(in_explicit_axes(self.code.call, arrays, avals))


def _form(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type,
    )


def split(leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The arrays, and the leaves with None in their place."""
    flags = [eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves]
    arrays = [leaf for leaf, is_array in zip(leaves, flags, strict=True) if is_array]
    return arrays, [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]


def filled(statics: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """The inverse of `split`."""
    remaining = iter(arrays)
    return [next(remaining) if leaf is None else leaf for leaf in statics]


def _forget_bodies(roots: Any, places: frozenset[str]) -> bool:
    """Make JAX trace the stored bodies of loops again, and say whether there may be any."""

    def may_be_body(fn: Any) -> bool:
        if not isinstance(fn, types.FunctionType) or is_installed(fn):
            return True  # A wrapper, whose place is that of what it wraps.
        return f"{fn.__code__.co_filename}:{fn.__code__.co_firstlineno}" in places

    bodies = list(filter(may_be_body, callables_reached(roots))) if places else []
    forget_traces(bodies)
    return bool(bodies)


def forget_traces(functions: Iterable[Any]) -> None:
    """JAX keeps a trace, with the globals that it read, and has no public way to drop one."""
    caches = [c for c in getattr(jax_util, "_caches", ()) if hasattr(c, "evict_weakref")]
    for fn, cache in itertools.product(functions, caches):
        with contextlib.suppress(TypeError):  # What cannot be hashed has no trace to drop.
            cache.evict_weakref(fn)


def _without_data(closed: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr whose first inputs stand for its arrays and floats, and their values."""

    def holds_data(equation: core.JaxprEqn) -> bool:
        return not is_own(equation) and summarise(equation.params["jaxpr"]).has_constants

    def lifted(equation: core.JaxprEqn, position: int, atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not _is_data(equation, position, atom):
            return atom
        aval: Any = atom.aval
        constants[var := core.Var(aval)] = np.asarray(atom.val, aval.dtype)
        return var

    constants: dict[core.Var, Any] = {}
    renamed = {var: var for var in closed.jaxpr.invars}
    body = [
        equation.replace(invars=[lifted(equation, *pair) for pair in enumerate(equation.invars)])
        for equation in inline(closed, renamed, constants, holds_data)
    ]
    outputs = [rename(atom, renamed) for atom in closed.jaxpr.outvars]
    inputs = [*constants, *closed.jaxpr.invars]
    return open_jaxpr(closed.jaxpr, inputs, outputs, body), list(constants.values())


def _is_data(equation: core.JaxprEqn, position: int, literal: Any) -> bool:
    """Every finite float is, but for those that let XLA choose a much quicker kernel."""
    if not (jnp.issubdtype(literal.aval.dtype, jnp.floating) and np.isfinite(literal.val)):
        return False
    name = equation.primitive.name
    is_fill = name in ("broadcast_in_dim", "pad") and literal.val == 0
    return not (is_fill or (name == "pow" and position == 1))


def _describe_rules(traced: Traced, inputs: list[Any]) -> Hashable:
    """Differentiate until no further custom rule of a user's shows, and describe the results."""
    fn, summary, known, found = traced.code.call, traced.code.summary, frozenset[str](), []
    while not summary.rules <= known:
        fn, known = functools.partial(_slopes, fn, len(traced.data)), known | summary.rules
        closed = jax.make_jaxpr(fn)(*traced.data, *inputs)
        if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
            raise jax.errors.UnexpectedTracerError("A custom rule closes over a traced value.")
        describe(closed.consts)  # Data in a rule would be compiled into the program.
        summary = summarise(closed)
        found.append((summary.digest, summary.callbacks))
    return tuple(found)


def _slopes(fn: Callable[..., list[Any]], fixed: int, *arrays: Any) -> list[Any]:
    """A gradient in all arrays but the first few. JAX refuses one in what a rule closes over."""

    def total(inputs: PyTree) -> Any:
        outputs = filter(eqx.is_inexact_array, fn(*arrays[:fixed], *inputs))
        return sum(a.sum().real.astype(float) for a in outputs)

    return jax.tree.leaves(eqx.filter_grad(total)(arrays[fixed:]))


@eqx.filter_custom_vjp
def _afresh(values: PyTree, fn: Callable[..., PyTree]) -> PyTree:
    """`fn(*values)`, whose Python runs again for each derivative."""
    return fn(*values)


@_afresh.def_fwd
def _afresh_forward(perturbed: PyTree, values: PyTree, fn: Callable[..., PyTree]) -> PyTree:
    return _afresh(values, fn), None


@_afresh.def_bwd
def _afresh_backward(
    _: None, cotangents: PyTree, perturbed: PyTree, values: PyTree, fn: Callable[..., PyTree]
) -> PyTree:
    parts = *eqx.partition(values, perturbed), cotangents
    return _afresh(parts, functools.partial(_pulled_back, fn))


def _pulled_back(fn: Callable[..., PyTree], moving: PyTree, fixed: PyTree, seeds: PyTree) -> PyTree:
    def seeded(moving: PyTree) -> PyTree:
        result = fn(*eqx.combine(moving, fixed))
        return jax.tree.map(lambda a, seed: None if seed is None else a, result, seeds)

    return jax.vjp(seeded, moving)[1](seeds)[0]
