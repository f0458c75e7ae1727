"""A lower Hessian that is singular because of a symmetry, which the upper objective shares.

Then y is not unique, but F and its gradient are. A tiny shift of the Hessian lets CG solve for y
and v. Repeated solves also strip a random vector down to a direction without curvature, and the
symmetry is real if neither the upper objective nor the hypergradient changes along it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.hessian_solver import HessianSolver, Work
from jaxopt_rbo.bilevel.oracles import Lower
from jaxopt_rbo.linalg.branching import while_loop
from jaxopt_rbo.linalg.cg import CGFlag, CGResult, probe_tolerance
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm

_ROUNDS = 12


class _Search(NamedTuple):
    direction: Array
    scales: Array
    """How much the first, random direction changes the hypergradient; and its length."""
    solve: CGResult
    work: Work
    rounds: Array
    done: Array


def probe_flat_directions(
    solver: HessianSolver, lower: Lower, blank: CGResult, work: Work, enabled: Array
) -> tuple[CGResult, Work]:
    """The probe of a shifted Hessian. It says SINGULAR unless all flat directions are harmless."""
    problem, y, shift = solver.problem, solver.y, work.preconditioner.shift
    assert shift is not None
    precision, units = problem.oracles.precision, shift.units
    random = y.project(units * noise(units.size, units.dtype))
    gradient = problem.upper(y).gradient
    # At a minimum of the upper objective its gradient is all rounding, so take a scale from nearby.
    reach = precision.step**0.5 * divide(norm(y.extent() / units), norm(random / units))
    nearby = problem.upper(y.moved_to(y.move(reach * random))).gradient
    slope = norm(units * gradient) + norm(units * nearby)

    def strip(search: _Search) -> _Search:
        direction = search.direction
        seen = jnp.stack([norm(problem.cross(lower, direction)), norm(direction / units)])
        scales = jnp.where(search.rounds == 0, seen, search.scales)
        # With no flat direction at all, nothing is left of the random one.
        share = jnp.maximum(divide(seen[1], scales[1]), probe_tolerance(units.size))
        harmless = (seen[0] <= precision.step * share * scales[0]) & (
            jnp.abs(dot(gradient, direction)) <= precision.step * share * scales[1] * slope
        )
        harmless &= search.rounds > 0
        solve, work = solver.solve(
            search.work.plus(cross_products=1),
            shift.apply(direction),
            enabled=~search.done & ~harmless,
            rtol=probe_tolerance(units.size),
            units=units,
        )
        solved, spent = solve.flag == CGFlag.SOLVED, search.rounds >= _ROUNDS
        flag = jnp.where(harmless, CGFlag.SOLVED, jnp.where(solved, CGFlag.SINGULAR, solve.flag))
        solve = solve._replace(flag=flag.astype(jnp.int32))
        return _Search(solve.x, scales, solve, work, search.rounds + 1, harmless | ~solved | spent)

    work, scales = work.plus(upper_gradients=2), jnp.zeros(2, units.dtype)
    start = _Search(random, scales, blank, work, jnp.int32(0), ~enabled)
    end = while_loop(lambda search: ~search.done, strip, start)
    # No Newton step should slide along what this probe leaves.
    kept = jnp.where(end.solve.flag == CGFlag.INDEFINITE, end.solve.direction, 0)
    return end.solve._replace(direction=kept), end.work
