"""Taking a traced function apart, and putting it together again."""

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
    """The equations with nested `jit` calls opened up, since one call may span several stages."""
    for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
        renamed[var] = core.Var(var.aval)
        constants[renamed[var]] = value
    for equation in closed.jaxpr.eqns:
        inputs = [rename(atom, renamed) for atom in equation.invars]
        if equation.primitive is core.primitives.jit_p:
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
