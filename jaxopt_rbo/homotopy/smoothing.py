"""Gaussian smoothing as a call of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.homotopy import estimators
from jaxopt_rbo.linalg.draws import seed_from
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.loop.inputs import as_args, as_count, as_setting, check_choice, check_function
from jaxopt_rbo.loop.statement import Goal, Start, Statement, run_program
from jaxopt_rbo.manifolds.layout import Layout, as_point


class Smoothed(NamedTuple):
    """`F(x, t) = E f(x + t u)` for standard normal u, and its derivatives.

    Attributes:
        value: F.
        gradient: its Riemannian gradient in x, in the structure of x.
        t_derivative: `dF/dt`.
        trace: that of its Hessian in x, which is `t_derivative / t`.
    """

    value: Array
    gradient: PyTree
    t_derivative: Array
    trace: Array


def smooth(
    fn: Callable[..., Any],
    x: PyTree,
    t: ArrayLike,
    args: PyTree = (),
    *,
    estimator: str = "antithetic",
    samples: int = 10,
    manifold: PyTree = None,
    key: Array | None = None,
) -> Smoothed:
    """Estimate a function's Gaussian smoothing and its derivatives, without bias.

    All points see the same `args`, so a minibatch there adds no noise to their differences. If t is
    so small that rounding hides every difference, the derivatives are NaN.

    Args:
        fn: `fn(x, *args)`; with "exact", the closed form `fn(x, t, *args)` of F.
        x: any pytree.
        t: the standard deviation.
        args: passed on to `fn`.
        estimator: "antithetic" or "forward" differences of values, sampled "gradients", or "exact".
        samples: the directions. Each takes two evaluations.
        manifold: as for `rbo.minimize`. The noise is drawn in the tangent space, and retracted.
        key: draws the directions. The default is a fixed one.
    """
    check_function(fn, "fn", "smooth(fn, x, t, args)")
    check_choice(estimator, "estimator", ("antithetic", "forward", "gradients", "exact"))
    x, t = as_point(x, "x"), as_setting(t, "t", zero_allowed=True)
    if manifold is not None:
        Layout.of(x, manifold, "x").require(x)
    count = int(as_count(samples, "samples", least=1))
    goal, start = Goal(fn, "fn", takes_t=estimator == "exact"), Start(x, manifold, "x")
    found = run_program(_smooth, [goal], [start], as_args(args), t, estimator, count, as_key(key))
    return found._replace(gradient=start.form().decode(found.gradient))


def _smooth(statement: Statement, t: Array, estimator: str, samples: int, key: Array) -> Smoothed:
    (fn,), (x,), layout = statement.objectives, statement.points, statement.layout()
    chart = layout.chart(layout.pack(x))
    t, hidden = varied(t.astype(chart.dtype)), jnp.bool_(False)
    if estimator == "exact":
        found = estimators.from_closed_form(lambda x, t: fn(layout.rebuild(x), t)[0], chart, t)
    elif estimator == "gradients":
        found = estimators.from_gradients(Objective(statement), chart, t, seed_from(key), samples)
        found = found._replace(trace=jnp.where(t > 0, found.trace, jnp.nan))
    else:
        objective = Objective(statement)
        differences = estimators.Differences(samples, estimator == "antithetic", True)
        directions, eps = differences.directions(seed_from(key), chart), objective.precision.eps
        values = jax.vmap(lambda u: objective(chart.move(t * u))[0])(directions)
        found = differences.estimate(directions, values, t, chart.dimension)
        tiny = t <= eps ** (1 / 3) * jnp.maximum(jnp.max(jnp.abs(chart.extent())), 1)
        hidden = tiny & (jnp.ptp(values) <= 4 * eps * jnp.abs(values[0]))
        hidden |= ~jnp.isfinite(values).all()
    gradient, trace = (jnp.where(hidden, jnp.nan, a) for a in (found.gradient, found.trace))
    t_derivative = jnp.where(t > 0, t * trace, 0)
    return Smoothed(found.value, layout.tangent_tree(chart.tangent(gradient)), t_derivative, trace)
