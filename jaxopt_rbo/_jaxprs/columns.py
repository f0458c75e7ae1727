"""Products with only those columns of the data whose coefficients are free to move.

A sparse model moves few of its entries, but `data @ y` reads every column.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxopt_rbo._jaxprs.equations import as_function, inline, rename, variables
from jaxopt_rbo._jaxprs.switch import is_on
from jaxopt_rbo.linalg.dense import unfused

_LEAST_ENTRIES = 2**17
"""A smaller matrix is read sooner than its columns are picked."""
_SHARE = 4
"""The copy holds one in so many columns."""

Function = Callable[[list[Array]], Array]


def on_free_columns(
    fn: Function, point: list[Array], free: list[Array]
) -> tuple[Function, Array] | None:
    """A quicker `fn` for points that differ from this one only in its free entries.

    Returns:
        That function, and whether so few entries are free that it holds. None if `fn` multiplies
        no large matrix by a leaf.
    """
    if not is_on("columns"):
        return None
    traced = jax.make_jaxpr(fn)(point)
    jaxpr, constants = traced.jaxpr, dict[core.Var, Any]()
    renamed = {var: var for var in jaxpr.invars}
    moving, body, fits = set(jaxpr.invars), [], []
    for equation in list(inline(traced, renamed, constants)):
        if moving.intersection(variables(equation.invars)):
            moving.update(equation.outvars)
        if (found := _leaf_product(equation, jaxpr.invars, moving)) is None:
            body.append(equation)
            continue
        k, matrix, axis = found
        count = min(point[k].size // _SHARE, matrix.aval.shape[1 - axis])
        fits.append(free[k].sum() <= count)
        chosen = jnp.flatnonzero(free[k], size=count, fill_value=point[k].size)

        def product(data: Array, y: Array, axis: int = axis, at: Any = (point[k], chosen)) -> Array:
            data = data if axis else data.T
            columns = unfused(jnp.take(data, at[1], 1, mode="clip"))
            moves = jnp.take(y - at[0], at[1], fill_value=0)
            return data @ at[0] + columns @ moves

        narrow = jax.make_jaxpr(product)(matrix.aval, jaxpr.invars[k].aval)
        inner = dict(zip(narrow.jaxpr.invars, (matrix, jaxpr.invars[k]), strict=True))
        *leading, last = inline(narrow, inner, constants)
        body += [*leading, last.replace(outvars=equation.outvars)]
    if not fits:
        return None
    outputs = [rename(atom, renamed) for atom in jaxpr.outvars]
    run = as_function(jaxpr, [*constants, *jaxpr.invars], outputs, body)
    return lambda point: run(*constants.values(), *point)[0], jnp.stack(fits).all()


def _leaf_product(
    equation: core.JaxprEqn, leaves: Any, moving: set[core.Var]
) -> tuple[int, Any, int] | None:
    """For a large fixed matrix times a leaf that is a vector: its index, the matrix, its axis."""
    if equation.primitive is not core.primitives.dot_general_p:
        return None
    summed, (batched, _) = equation.params["dimension_numbers"]
    for side in (0, 1):
        vector: Any = equation.invars[side]
        matrix: Any = equation.invars[1 - side]
        forms: list[Any] = [atom.aval for atom in (vector, matrix, *equation.outvars)]
        is_plain = [form.ndim for form in forms] == [1, 2, 1] and not batched
        is_plain &= len({form.dtype for form in forms}) == 1 and matrix.aval.size >= _LEAST_ENTRIES
        if is_plain and vector in leaves and matrix not in moving and vector.aval.size >= _SHARE:
            return list(leaves).index(vector), matrix, summed[1 - side][0]
    return None
