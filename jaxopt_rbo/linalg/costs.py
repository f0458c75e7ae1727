"""What a call of a function costs, roughly, as read from its traced program.

It decides whether a curvature model repays its building. It depends on shapes alone, so a run
takes the same steps on every machine.
"""

import math
from typing import Any, NamedTuple

from jax.extend import core

MULTIPLY_ADDS = 16
"""So many multiply-adds of a matrix product take as long as reading one entry from memory."""
_FUSED = 4
"""And so many entrywise operations, which mostly stay in registers."""
_SLIGHT, _DEAR = 2e5, 1e6
_FACTORISATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}


class Cost(NamedTuple):
    """In entries read from memory."""

    shared: float = 0.0
    """The data, which a batch of calls reads once."""
    own: float = 0.0

    def of(self, calls: int = 1) -> float:
        return self.shared + calls * self.own

    @property
    def is_slight(self) -> bool:
        """Whether a call takes no longer than a solver's own work in a step."""
        return self.of() < _SLIGHT

    @property
    def is_dear(self) -> bool:
        """Whether a few thousand calls take longer than compiling a model of the curvature."""
        return self.of() >= _DEAR


FREE = Cost()


def cost_of(jaxpr: core.Jaxpr, varies: list[bool]) -> Cost:
    """The cost of all that depends on the inputs that vary. A `while_loop` counts as one round."""
    reached = {var for var, moves in zip(jaxpr.invars, varies, strict=True) if moves}
    shared = own = 0.0
    for equation in jaxpr.eqns:
        varies = [isinstance(atom, core.Var) and atom in reached for atom in equation.invars]
        if not any(varies):
            continue
        reached.update(equation.outvars)
        values = (getattr(value, "jaxpr", value) for value in equation.params.values())
        bodies = [body for body in values if isinstance(body, core.Jaxpr)]
        for body in bodies:
            count, rounds = len(body.invars), equation.params.get("length", 1)
            inner = cost_of(body, varies if count == len(varies) else [True] * count)
            shared, own = shared + rounds * inner.shared, own + rounds * inner.own
        if not bodies:
            fixed = (a for a, moves in zip(equation.invars, varies, strict=True) if not moves)
            shared, own = shared + sum(map(_size, fixed)), own + _arithmetic(equation)
    return Cost(shared, own)


def _arithmetic(equation: core.JaxprEqn) -> float:
    name, written = equation.primitive.name, sum(map(_size, equation.outvars))
    first, last = (getattr(equation.invars[k].aval, "shape", ()) for k in (0, -1))
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        return written * math.prod(first[axis] for axis in summed) / MULTIPLY_ADDS
    if name == "conv_general_dilated":
        outputs = last[equation.params["dimension_numbers"].rhs_spec[0]]
        return written * math.prod(last) / max(outputs, 1) / MULTIPLY_ADDS
    return written * (min(first[-2:]) if name in _FACTORISATIONS else 1) / _FUSED


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))
