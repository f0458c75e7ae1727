"""Taking a traced function apart, and putting it together again."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core


def as_function(
    like: core.Jaxpr, inputs: list[core.Var], outputs: list[Any], body: list[core.JaxprEqn]
) -> Any:
    effects = {effect for equation in body for effect in equation.effects}
    part = like.replace(constvars=[], invars=inputs, outvars=outputs, eqns=body, effects=effects)
    return core.jaxpr_as_fun(core.ClosedJaxpr(part, []))


def inline(
    closed: core.ClosedJaxpr, renamed: dict[Any, Any], constants: dict[core.Var, Any]
) -> Iterator[core.JaxprEqn]:
    """The equations with nested `jit` calls opened up, since one call may span several stages.

    `packing.cut_pack` never does, and is quicker to differentiate whole.
    """
    for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
        renamed[var] = core.Var(var.aval)
        constants[renamed[var]] = value
    for equation in closed.jaxpr.eqns:
        inputs = [rename(atom, renamed) for atom in equation.invars]
        is_call = equation.primitive is core.primitives.jit_p
        if is_call and equation.params["name"] != "cut_pack":
            callee = equation.params["jaxpr"]
            inner = dict(zip(callee.jaxpr.invars, inputs, strict=True))
            yield from inline(callee, inner, constants)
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
