"""Running a single-level method to the end, and making its result differentiable."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent.implicit import (
    Found,
    freeze_manifolds,
    independent,
    minimiser,
    minimum,
    run_frozen,
)
from jaxopt_rbo.descent.method import Method
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.batches import Batches
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.tracing import no_gradient


@eqx.filter_jit
def run_method(
    fn: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...],
    manifold: PyTree,
    batches: Batches | None,
    method: Method,
    limits: Limits,
    has_aux: bool,
    history_steps: int | None,
    unrolled_steps: int | None,
) -> Solution:
    objective = Objective(fn, x0, manifold, args, has_aux, batches)
    if method.needs_gradient and not objective.has_gradient:
        raise no_gradient("fn", "x")
    limits = limits.as_type(objective.dtype)

    def run() -> Solution:
        start = method.begin(objective, objective.start)
        tick = functools.partial(method.tick, objective, limits)
        if unrolled_steps is None:
            end, history = driver.run(tick, start, history_steps, limits.bar)
        else:
            end, history = driver.unroll(tick, start, unrolled_steps, history_steps is not None)
        return Solution.of(end.report, end.x.point, history)

    if unrolled_steps is None:
        solution = _with_implicit_derivatives(objective, run, has_aux, method.together)
    else:
        solution = run()
    return solution.replace(x=objective.layout.rebuild(solution.x))


def _with_implicit_derivatives(
    objective: Objective, run: Callable[[], Solution], has_aux: bool, together: Together
) -> Solution:
    solution, sources = run_frozen(run, together)
    x, value, aux, trusted = solution.x, solution.value, solution.aux, solution.converged
    solution = independent(solution, sources, jnp.bool_(False))
    if (whole := objective.whole) is None:
        return solution
    finish = whole.finish  # The rules outlive this trace, so they must not hold its data.

    def fn(data: PyTree, x: PyTree) -> jax.Array:
        return finish(data, [], x)[0]

    found = Found(x, freeze_manifolds(objective.layout.pack_manifolds), trusted)
    x = minimiser(whole.data, found, fn=fn)
    value = minimum(whole.data, x, value, trusted, fn=fn)
    # A point that is not yet a minimiser depends on all that the run read, in ways unknown.
    x, value = independent((x, value), sources, trusted)
    return solution.replace(x=x, value=value, aux=objective(x)[1] if has_aux else aux)
