"""Gaussian smoothing as a call of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.homotopy import estimators
from jaxopt_rbo.linalg.draws import seed_from
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.inputs import as_args, as_count, as_setting, check_choice, check_function
from jaxopt_rbo.loop.tracing import call_objective, check_signature
from jaxopt_rbo.manifolds.layout import Layout, as_point
from jaxopt_rbo.manifolds.packing import Leaves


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
    return _smooth(fn, x, t, as_args(args), estimator, count, manifold, as_key(key))


def closed_form(
    smoothed: Callable[..., Any], name: str, layout: Layout, args: tuple[Any, ...]
) -> Callable[[Leaves, Array], Array]:
    """A user's F, as a function of a point's leaves and t."""
    check_signature(smoothed, name, ("x", "t"), len(args))
    return lambda x, t: call_objective(smoothed, (layout.rebuild(x), t, *args), name)[0]


@eqx.filter_jit
def _smooth(
    fn: Callable[..., Any],
    x: PyTree,
    t: Array,
    args: tuple[Any, ...],
    estimator: str,
    samples: int,
    manifold: PyTree,
    key: Array,
) -> Smoothed:
    layout = Layout.of(x, manifold, "x", packed=True)
    chart = layout.chart(layout.pack(x))
    t, hidden = t.astype(chart.dtype), jnp.bool_(False)
    if estimator == "exact":
        found = estimators.from_closed_form(closed_form(fn, "fn", layout, args), chart, t)
    elif estimator == "gradients":
        found = estimators.from_gradients(
            Objective(fn, x, manifold, args), chart, t, seed_from(key), samples
        )
        found = found._replace(trace=jnp.where(t > 0, found.trace, jnp.nan))
    else:
        objective = Objective(fn, x, manifold, args)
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
