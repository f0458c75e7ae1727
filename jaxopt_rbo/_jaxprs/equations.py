"""Taking a traced function apart, and putting it together again."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core


def open_jaxpr(
    like: core.Jaxpr, inputs: list[core.Var], outputs: list[Any], body: list[core.JaxprEqn]
) -> core.Jaxpr:
    effects = {effect for equation in body for effect in equation.effects}
    return like.replace(constvars=[], invars=inputs, outvars=outputs, eqns=body, effects=effects)


def as_function(
    like: core.Jaxpr, inputs: list[core.Var], outputs: list[Any], body: list[core.JaxprEqn]
) -> Any:
    return core.jaxpr_as_fun(core.ClosedJaxpr(open_jaxpr(like, inputs, outputs, body), []))


def _spans_stages(call: core.JaxprEqn) -> bool:
    """`cut_pack` never does, and the types inside `on_explicit_axes` must stay there."""
    return call.params["name"] not in ("cut_pack", "on_explicit_axes")


def inline(
    closed: core.ClosedJaxpr,
    renamed: dict[Any, Any],
    constants: dict[core.Var, Any],
    opens: Callable[[core.JaxprEqn], bool] = _spans_stages,
) -> Iterator[core.JaxprEqn]:
    """The equations, with those nested `jit` calls opened up that `opens` chooses."""
    for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
        renamed[var] = core.Var(var.aval)
        constants[renamed[var]] = value
    for equation in closed.jaxpr.eqns:
        inputs = [rename(atom, renamed) for atom in equation.invars]
        if equation.primitive is core.primitives.jit_p and opens(equation):
            callee = equation.params["jaxpr"]
            inner = dict(zip(callee.jaxpr.invars, inputs, strict=True))
            yield from inline(callee, inner, constants, opens)
            outputs = [rename(atom, inner) for atom in callee.jaxpr.outvars]
        else:
            outputs = [core.Var(var.aval) for var in equation.outvars]
            yield equation.replace(invars=inputs, outvars=outputs)
        renamed.update(zip(equation.outvars, outputs, strict=True))


def rename(atom: Any, renamed: dict[Any, Any]) -> Any:
    return atom if isinstance(atom, core.Literal) else renamed[atom]


def variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def footprint(jaxpr: core.Jaxpr) -> float:
    """The bytes of the inputs and of all that depends on them; infinite if a loop hides some."""
    reached = set(jaxpr.invars)
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.effects or equation.primitive.name in ("scan", "while", "cond"):
            return math.inf
        if reached.intersection(variables(equation.invars)):
            reached.update(equation.outvars)
            inner = (getattr(value, "jaxpr", value) for value in equation.params.values())
            total += sum(footprint(part) for part in inner if isinstance(part, core.Jaxpr))
    avals: list[Any] = [var.aval for var in reached]
    return total + sum(aval.size * aval.dtype.itemsize for aval in avals)
