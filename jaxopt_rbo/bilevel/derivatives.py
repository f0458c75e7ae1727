"""Derivatives of a bilevel solution: the implicit rule for x, over the implicit rule for y."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.descent.implicit import Found, independent, minimiser, minimum, on_bounds
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.manifolds.packing import Leaves


class Resting(NamedTuple):
    """The `Contact` of each entry of x and of y, where they have bounds or a penalty."""

    x: Array | None = None
    y: Array | None = None
    on_kink: Array | None = None
    """Whether x is on a kink of F. The rule for x does not hold there."""


_SMOOTH = Resting()


def with_implicit_derivatives(
    oracles: Oracles,
    solution: Solution,
    sources: list[Array],
    has_aux: bool,
    lower_is_strict: bool = True,
    resting: Resting = _SMOOTH,
) -> Solution:
    """A frozen solution, with x and y as leaves, as pytrees that depend on the data.

    Args:
        oracles: the problem.
        solution: what `run_frozen` returned.
        sources: all that the run depended on.
        has_aux: whether the upper objective has a second output.
        lower_is_strict: whether the run has probed the lower Hessian, so that no product need.
        resting: where the solution meets kinks.
    """
    spoiled = independent(solution, sources, jnp.bool_(False))
    if not oracles.whole:
        return _rebuilt(oracles, spoiled)
    # The rules outlive this trace, so they must not hold its data.
    upper, lower = (part._replace(data=[]) for part in oracles.whole)
    trusted = (
        solution.converged if resting.on_kink is None else solution.converged & ~resting.on_kink
    )

    def lower_value(given: PyTree, y: Leaves) -> Array:
        return lower.finish(given[0], given[1], on_bounds(y, *given[2]))[0]

    def respond(data: PyTree, x: Leaves) -> Leaves:
        _, lower_data, found_y, lower_kinks, _ = data
        strict, bounds = (
            found_y._replace(is_strict=lower_is_strict),
            (lower_kinks.at(x), found_y.contact),
        )
        given = lower_data, lower.features(lower_data, x), bounds
        return on_bounds(minimiser(given, strict, fn=lower_value), *bounds)

    def upper_output(data: PyTree, x: Leaves) -> tuple[Array, PyTree]:
        return upper.finish(data[0], upper.features(data[0], x), respond(data, x))

    def reduced(data: PyTree, x: Leaves) -> Array:
        """F, as far as its derivatives at the solution go."""
        return upper_output(data, on_bounds(x, *data[-1]))[0]

    found_x = Found.at(solution.x, oracles.x_layout, trusted, contact=resting.x)
    found_y = Found.at(solution.y, oracles.y_layout, trusted, lower.cost, resting.y)
    x_bounds = oracles.x_layout.kinks, resting.x
    data = (*(part.data for part in oracles.whole), found_y, oracles.lower_kinks, x_bounds)
    x = on_bounds(minimiser(data, found_x, fn=reduced), *x_bounds)
    value = minimum(data, x, solution.value, trusted, fn=reduced)
    aux = upper_output(data, x)[1] if has_aux else None
    x, y, value, aux = independent((x, respond(data, x), value, aux), sources, trusted)
    return _rebuilt(oracles, spoiled.replace(x=x, y=y, value=value, aux=aux))


def _rebuilt(oracles: Oracles, solution: Solution) -> Solution:
    x, y = oracles.x_layout.rebuild(solution.x), oracles.y_layout.rebuild(solution.y)
    return solution.replace(x=x, y=y)
