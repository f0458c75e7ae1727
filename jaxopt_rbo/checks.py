"""Checks by finite differences, for an objective or a manifold of your own.

Each raises `AssertionError` with what is wrong, or returns the relative error that it measured.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.autodiff import evaluate, linearize
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.dense import divide, dot, matmul, norm, skew
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.inputs import as_args
from jaxopt_rbo.loop.statement import Goal, Start, statement_of
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.circle import ComplexCircle
from jaxopt_rbo.manifolds.generalized import GeneralizedGrassmann
from jaxopt_rbo.manifolds.grassmann import Grassmann
from jaxopt_rbo.manifolds.laws import violations
from jaxopt_rbo.manifolds.layout import Layout, as_point, variables_of
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.manifolds.real_form import conjugated
from jaxopt_rbo.manifolds.realified import Realified, parts_in
from jaxopt_rbo.programs.cache import call_compiled

_LENGTHS = 3.0 ** -np.arange(1, 26)


def check_gradient(
    fn: Callable[..., Any],
    x: PyTree,
    args: PyTree = (),
    *,
    manifold: PyTree = None,
    gradient: Callable[..., PyTree] | None = None,
    key: Array | None = None,
) -> float:
    """Compare the Riemannian gradient of `fn(x, *args)` with differences of its values.

    This finds a wrong custom rule, a stray `stop_gradient`, or an `eigh` at repeated eigenvalues,
    and an objective on `Grassmann` that depends on the basis. Each leaf of x is checked alone.
    The error may be 1e-5, or 1e-2 in float32.

    Args:
        fn: the objective.
        x: where to check.
        args: passed on to `fn`.
        manifold: as for `rbo.minimize`.
        gradient: a Euclidean gradient `gradient(x, *args)`, to check in place of `jax.grad`'s.
        key: draws the direction. The default is a fixed one.
    """
    objective, chart, directions = _setup(fn, x, args, manifold, key)
    _, here = evaluate(objective, chart)
    claimed = here.gradient
    if gradient is not None:
        start = Start(as_point(x, "x"), manifold, "x")
        given = as_point(gradient(start.point, *as_args(args)), "gradient")
        euclidean = variables_of(start.form().encode(conjugated(given)))
        if [a.shape for a in euclidean] != [a.shape for a in chart.point]:
            raise ValueError("gradient(x, *args) must return arrays shaped like x.")
        claimed = chart.gradient(euclidean)
    _check_subspaces(objective, chart)

    def error(step: Array) -> Array:
        after, before = (objective(_curve(chart, m))[0] for m in (step, -step))
        slope, measured = dot(claimed, step), (after - before) / 2
        # The second difference gives a scale where the slope itself vanishes.
        scale = jnp.abs(slope) + jnp.abs(measured) + jnp.abs(after - 2 * here.value + before)
        rounding = 2 * objective.precision.eps * jnp.abs(here.value)
        return _relative(jnp.abs(slope - measured), scale, rounding, objective)

    return _verdict("gradient", "values", error, directions, objective)


def check_hessian(
    fn: Callable[..., Any],
    x: PyTree,
    args: PyTree = (),
    *,
    manifold: PyTree = None,
    key: Array | None = None,
) -> float:
    """Compare a product with the Riemannian Hessian of `fn` with differences of its gradient.

    `rbo.trust_region`, the lower level of a bilevel problem and derivatives of `sol.x` rely on such
    products. The arguments and the bounds are those of `check_gradient`.
    """
    objective, chart, directions = _setup(fn, x, args, manifold, key)
    *_, hessian = linearize(objective, chart)
    gradient = jax.grad(lambda point: objective(point)[0])

    def error(step: Array) -> Array:
        here, after, before = (gradient(_curve(chart, m)) for m in (0 * step, step, -step))
        change = jax.tree.map(lambda a, b: (a - b) / 2, after, before)
        claimed = chart.project(hessian(step))
        measured = chart.project(chart.hessian(here, lambda _: change)(step))
        second = chart.gradient(jax.tree.map(lambda a, b, c: a - 2 * b + c, after, here, before))
        scale = norm(claimed) + norm(measured) + norm(second)
        return _relative(norm(claimed - measured), scale, jnp.zeros_like(scale), objective)

    return _verdict("Hessian", "gradients", error, directions, objective)


def check_manifold(
    manifold: Manifold, shape: Any, *, dtype: DTypeLike = float, key: Array | None = None
) -> float:
    """Test a manifold against the laws that the solvers rely on, in float64, to 1e-5.

    The laws cover the projection, the retraction, the frame, `bend`, the dimension, `transport`,
    and `exp`, `log` and `dist` where they exist. The retraction need not be differentiable by JAX.

    Args:
        manifold: an instance.
        shape: that of the random point to test at. Keep it small, and give it a leading axis to
            test broadcasting too.
        dtype: `complex` to test at a complex point.
        key: draws the point and the directions. The default is a fixed one.
    """
    if not isinstance(manifold, Manifold):
        raise TypeError(f"manifold must be an instance of rbo.Manifold, got {manifold!r}.")
    name, (manifold, shape) = type(manifold).__name__, manifold.for_shape(shape)
    manifold.check_shape(shape, "shape")
    if parts_in(dtype) == 2 or isinstance(manifold, ComplexCircle):
        manifold, shape = manifold.in_parts(), (*shape, 2)
    with jax.enable_x64(True):
        measured = call_compiled("check_manifold", violations, manifold, shape, as_key(key))
        errors = {law: float(error) for law, error in measured.items()}
    if broken := [f"{law} (error {e:.1e})" for law, e in errors.items() if not e <= 1e-5]:
        raise AssertionError(f"{name} breaks: " + "; ".join(broken) + ".")
    return max(errors.values())


def _setup(
    fn: Callable[..., Any], x: PyTree, args: PyTree, manifold: PyTree, key: Array | None
) -> tuple[Objective, Chart, Callable[[Array], Array]]:
    """The objective, the chart at x, and for each leaf a random direction as long as it."""
    x = as_point(x, "x")
    Layout.of(x, manifold, "x").require(x)
    statement, _ = statement_of([Goal(fn, "fn")], [Start(x, manifold, "x")], as_args(args))
    objective = Objective(statement, packed=False)
    chart = objective.chart(objective.start)
    extent = chart.extent()
    random = chart.project(jax.random.normal(as_key(key), extent.shape, extent.dtype))
    owner = np.repeat(np.arange(len(chart.point)), [leaf.size for leaf in chart.point])

    def along(leaf: Array) -> Array:
        direction, size = (
            jnp.where(owner == leaf, random, 0),
            norm(jnp.where(owner == leaf, extent, 0)),
        )
        return jnp.where(size > 0, size, 1) * divide(direction, norm(direction))

    return objective, chart, along


def _check_subspaces(objective: Objective, chart: Chart) -> None:
    euclidean = jax.grad(lambda point: objective(point)[0])(chart.point)
    for manifold, x, e, label in zip(
        chart.manifolds, chart.point, euclidean, objective.layout.labels, strict=True
    ):
        if isinstance(manifold, Realified):
            x, e, manifold = manifold.embedded(x), manifold.embedded(e), manifold.model
        if isinstance(manifold, Grassmann | GeneralizedGrassmann):
            overlap = matmul(x.mT, e)
            if norm(skew(overlap)) > _bound(objective) * norm(x) * norm(e):
                raise AssertionError(
                    f"The objective depends on the basis {label}, not just its span. Use Stiefel."
                )


def _bound(objective: Objective) -> float:
    return 1e-5 if objective.precision.eps < 1e-10 else 1e-2


def _curve(chart: Chart, m: Array) -> Leaves:
    pairs = zip(chart.frames, chart.parts(m), strict=True)
    return [frame.point + frame.tangent(part) + frame.bend(part) for frame, part in pairs]


def _relative(error: Array, scale: Array, rounding: Array, objective: Objective) -> Array:
    """The error beyond rounding; or NaN, for no evidence, where too little is left to compare."""
    relative = jnp.where(jnp.isfinite(error), jnp.maximum(error - rounding, 0) / scale, jnp.inf)
    return jnp.where(10 * _bound(objective) * scale <= rounding, jnp.nan, relative)


def _verdict(
    what: str,
    source: str,
    error: Callable[[Array], Array],
    directions: Callable[[Array], Array],
    objective: Objective,
) -> float:
    def at_all_lengths(leaf: Array) -> Array:
        lengths = jnp.asarray(_LENGTHS, objective.dtype)
        return jax.lax.map(lambda length: error(length * directions(leaf)), lengths)

    labels, worst = objective.layout.labels, 0.0
    table = np.asarray(jax.lax.map(at_all_lengths, jnp.arange(len(labels))))
    for label, errors in zip(labels, table, strict=True):
        # Two lengths in a row must agree, since the error at one can cross zero by chance.
        agreed = np.maximum(errors[1:], errors[:-1])
        best = 0.0 if np.isnan(agreed).all() else float(np.nanmin(agreed))
        if best == np.inf:
            raise AssertionError(f"The objective or its {what} is NaN or infinite at {label}.")
        if best > _bound(objective):
            raise AssertionError(
                f"In {label}, the {what} differs from finite differences of the {source} by "
                f"{best:.1e} of its size. If this is float32, confirm it in float64."
            )
        worst = max(worst, best)
    return worst
