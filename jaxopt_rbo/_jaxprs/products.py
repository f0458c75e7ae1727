"""Steering a derivative's matrix products past slow kernels of XLA on CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.equations import as_function, inline, rename, variables
from jaxopt_rbo._jaxprs.switch import is_on
from jaxopt_rbo.linalg.dense import quick_on_cpu, unfused
from jaxopt_rbo.linalg.meshes import may_be_sharded


def with_quick_products[Result](fn: Callable[..., Result], *args: PyTree) -> Result:
    """`fn(*args)`, with the same values.

    Reverse mode transposes the results of products, and XLA runs the two fused several times
    slower than apart. Matrix-vector products get `quick_on_cpu`. For `v @ M.T`, which a second
    reverse pass makes of `M @ v`, XLA would copy M each time, so the two change places. Stacks are
    flattened to matrices, which XLA multiplies in place where it would first copy a stack's
    transpose; but not on several devices, where that would gather a sharded stack.
    """
    if not is_on("products"):
        return fn(*args)
    traced, output = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr = traced.jaxpr
    constants: dict[core.Var, Any] = {}
    renamed = {var: var for var in jaxpr.invars}
    equations = list(inline(traced, renamed, constants))
    transposes = (e for e in equations if e.primitive is core.primitives.transpose_p)
    transposed = {var for equation in transposes for var in variables(equation.invars)}

    body = []
    for equation in equations:
        if equation.primitive is not core.primitives.dot_general_p:
            body.append(equation)
            continue
        product = functools.partial(_product, equation, equation.outvars[0] in transposed)
        steered = jax.make_jaxpr(product)(*(atom.aval for atom in equation.invars))
        inner = dict(zip(steered.jaxpr.invars, equation.invars, strict=True))
        *leading, last = inline(steered, inner, constants)
        body += [*leading, last.replace(outvars=equation.outvars)]

    outputs = [rename(atom, renamed) for atom in jaxpr.outvars]
    run = as_function(jaxpr, [*constants, *jaxpr.invars], outputs, body)
    leaves = run(*constants.values(), *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(output), leaves)


def _product(equation: core.JaxprEqn, is_transposed: bool, a: Array, b: Array) -> Array:
    contracted, batched = equation.params["dimension_numbers"]
    free = [
        math.prod(n for axis, n in enumerate(operand.shape) if axis not in (*summed, *shared))
        for operand, summed, shared in zip((a, b), contracted, batched, strict=True)
    ]
    params, shape = equation.params, equation.outvars[0].aval.shape  # type: ignore[attr-defined]
    if max(a.ndim, b.ndim) > 2 and not batched[0] and not may_be_sharded():
        (a, left), (b, right) = map(_as_matrix, (a, b), contracted, strict=True)
        params = params | {"dimension_numbers": (((left,), (right,)), ((), ()))}
    sides = params["dimension_numbers"][0]
    if free[0] == 1 < free[1] and not batched[0] and b.ndim - 1 in sides[1]:
        a, b, params = b, a, params | {"dimension_numbers": (sides[::-1], ((), ()))}
    product: Callable[..., Array] = functools.partial(jax.lax.dot_general, **params)
    result = quick_on_cpu(product, a, b) if min(free) == 1 < max(free) else product(a, b)
    return unfused(result.reshape(shape)) if is_transposed else result.reshape(shape)


def _as_matrix(a: Array, summed: Sequence[int]) -> tuple[Array, int]:
    """The operand with one free and one summed axis, and which is the latter."""
    size = math.prod(a.shape[axis] for axis in summed)
    free = [axis for axis in range(a.ndim) if axis not in summed]
    rest = math.prod(a.shape[axis] for axis in free)
    if 0 in summed:
        return a.transpose(*summed, *free).reshape(size, rest), 0
    return a.transpose(*free, *summed).reshape(rest, size), 1
