"""Split a function of (x, y) into the work on data alone, on x, and on y.

Inner loops vary y only. With the rest done outside them, a network that computes features from x
runs once an outer step, on any backend, and the user's Python is traced once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.equations import as_function, inline, rename, variables
from jaxopt_rbo._jaxprs.switch import is_on
from jaxopt_rbo.linalg.costs import Cost, cost_of

_DATA, _X, _Y = range(3)

# Free inside a fused kernel but costly to hold in memory, so each stage repeats them.
_VIEWS = {"broadcast_in_dim", "iota", "transpose", "reshape", "squeeze"}

_STEPS = {"ceil", "floor", "round", "sign", "stop_gradient"}

Arrays = list[Array]


class Staged(NamedTuple):
    """`fn(x, y) == finish(data, features(data, x), y)`."""

    data: Arrays
    features: Callable[[Arrays, Arrays], Arrays]
    finish: Callable[[Arrays, Arrays, Arrays], PyTree]
    output: PyTree
    """The shapes and dtypes of the result."""
    has_gradient: tuple[bool, ...]
    """Whether its first leaf can have one in x, and in y."""
    cost: Cost
    """That of a new y."""

    def zeros(self) -> PyTree:
        """Zeros like the result."""
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), self.output)


def stage(fn: Callable[[Arrays, Arrays], PyTree], x: Arrays, y: Arrays) -> Staged:
    """Trace `fn` for arrays like these, and compute now whatever needs neither."""
    traced, output = jax.make_jaxpr(fn, return_shape=True)(x, y)
    jaxpr = traced.jaxpr
    x_vars, y_vars = list(jaxpr.invars[: len(x)]), list(jaxpr.invars[len(x) :])
    constants: dict[core.Var, Any] = {}
    renamed = {var: var for var in jaxpr.invars}
    equations = list(inline(traced, renamed, constants))
    outputs = [rename(atom, renamed) for atom in jaxpr.outvars]

    stages = dict.fromkeys(constants, _DATA) | dict.fromkeys(x_vars, _X) | dict.fromkeys(y_vars, _Y)
    splits = is_on("staging")
    for equation in equations:
        latest = max((stages[var] for var in variables(equation.invars)), default=_DATA)
        stages |= dict.fromkeys(equation.outvars, latest if splits and not equation.effects else _Y)

    function = functools.partial(as_function, jaxpr)
    y_body, y_inputs = _slice(equations, outputs, stages, _Y)
    feature_vars = [var for var in y_inputs if stages[var] == _X]
    x_body, x_inputs = _slice(equations, feature_vars, stages, _X)
    data_vars = [var for var in dict.fromkeys(y_inputs + x_inputs) if stages[var] == _DATA]
    data_body, _ = _slice(equations, data_vars, stages, _DATA)

    features = function(data_vars + x_vars, feature_vars, x_body)
    finish = function(data_vars + feature_vars + y_vars, outputs, y_body)
    structure = jax.tree.structure(output)
    return Staged(
        function(list(constants), data_vars, data_body)(*constants.values()),
        lambda data, x: features(*data, *x),
        lambda data, features, y: jax.tree.unflatten(structure, finish(*data, *features, *y)),
        output,
        tuple(_reaches(equations, inputs, outputs[0]) for inputs in (x_vars, y_vars)),
        cost_of(jaxpr, [False] * len(x) + [True] * len(y)),
    )


def _reaches(equations: list[core.JaxprEqn], inputs: list[core.Var], output: Any) -> bool:
    """Whether a derivative in these inputs can get to the output."""

    def carries(var: Any) -> bool:
        return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact) and var.aval.size > 0

    reached = set(filter(carries, inputs))
    for equation in equations:
        if equation.primitive.name not in _STEPS and not reached.isdisjoint(
            variables(equation.invars)
        ):
            if equation.effects:
                return True
            reached.update(filter(carries, equation.outvars))
    return not reached.isdisjoint(variables([output]))


def _slice(
    equations: list[core.JaxprEqn], outputs: Sequence[Any], stages: dict[core.Var, int], stage: int
) -> tuple[list[core.JaxprEqn], list[core.Var]]:
    """The equations of one stage that the outputs need, and the variables that those read."""
    needed = dict.fromkeys(variables(outputs))
    body = []
    for equation in reversed(equations):
        wanted = [var for var in equation.outvars if var in needed]
        belongs = wanted and (stages[wanted[0]] == stage or equation.primitive.name in _VIEWS)
        if belongs or (equation.effects and stage == _Y):
            body.append(equation)
            for var in wanted:
                del needed[var]
            needed |= dict.fromkeys(variables(equation.invars))
    return body[::-1], list(needed)
