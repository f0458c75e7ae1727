"""Derivatives of a bilevel solution: the implicit rule for x, over the implicit rule for y."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.descent.implicit import Found, independent, minimiser, minimum
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.manifolds.packing import Leaves


def with_implicit_derivatives(
    oracles: Oracles,
    solution: Solution,
    sources: list[Array],
    has_aux: bool,
    lower_is_strict: bool = True,
) -> Solution:
    """A frozen solution, with x and y as leaves, as pytrees that depend on the data.

    Args:
        oracles: the problem.
        solution: what `run_frozen` returned.
        sources: all that the run depended on.
        has_aux: whether the upper objective has a second output.
        lower_is_strict: whether the run has probed the lower Hessian, so that no product need.
    """
    spoiled = independent(solution, sources, jnp.bool_(False))
    if not oracles.whole:
        return _rebuilt(oracles, spoiled)
    # The rules outlive this trace, so they must not hold its data.
    upper, lower = (part._replace(data=[]) for part in oracles.whole)
    trusted = solution.converged

    def lower_value(given: PyTree, y: Leaves) -> Array:
        return lower.finish(given[0], given[1], y)[0]

    def respond(data: PyTree, x: Leaves) -> Leaves:
        _, lower_data, found_y = data
        strict = found_y._replace(is_strict=lower_is_strict)
        return minimiser((lower_data, lower.features(lower_data, x)), strict, fn=lower_value)

    def upper_output(data: PyTree, x: Leaves) -> tuple[Array, PyTree]:
        return upper.finish(data[0], upper.features(data[0], x), respond(data, x))

    def reduced(data: PyTree, x: Leaves) -> Array:
        """F, as far as its derivatives at the solution go."""
        return upper_output(data, x)[0]

    found_x = Found.at(solution.x, oracles.x_layout, trusted)
    found_y = Found.at(solution.y, oracles.y_layout, trusted, lower.cost)
    data = (*(part.data for part in oracles.whole), found_y)
    x = minimiser(data, found_x, fn=reduced)
    value = minimum(data, x, solution.value, trusted, fn=reduced)
    aux = upper_output(data, x)[1] if has_aux else None
    x, y, value, aux = independent((x, respond(data, x), value, aux), sources, trusted)
    return _rebuilt(oracles, spoiled.replace(x=x, y=y, value=value, aux=aux))


def _rebuilt(oracles: Oracles, solution: Solution) -> Solution:
    x, y = oracles.x_layout.rebuild(solution.x), oracles.y_layout.rebuild(solution.y)
    return solution.replace(x=x, y=y)
