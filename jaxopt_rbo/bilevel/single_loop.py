"""Methods that move x, y and v together, along directions taken at the same point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.estimator import Visit
from jaxopt_rbo.bilevel.newton import Estimate
from jaxopt_rbo.bilevel.oracles import Lower, Oracles
from jaxopt_rbo.bilevel.outer_loop import OuterLoop
from jaxopt_rbo.bilevel.step_context import CROSS, StepContext
from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.linalg.branching import fori_loop, when
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates


def directions(context: StepContext, y: Chart, v: Array) -> tuple[Visit, Lower, Array, Array]:
    """The estimate at (x, y, v), the lower objective there, `H v` and the residual `H v - u`."""
    problem = context.draw(CROSS)
    lower = problem.lower(y)
    y, v = lower.y, v if y.held is None else lower.y.project(v)
    upper = problem.upper(y)
    product = y.project(lower.hessian(v))
    residual = product - upper.gradient
    lower_norm, linear_norm = norm(lower.gradient), norm(residual)
    value = jnp.where(jnp.isfinite(lower_norm + linear_norm), upper.value, jnp.nan)
    estimate = Estimate.blank(context.oracles, context.x.point, y.point, v)._replace(
        value=value,
        corrected=value,
        aux=upper.aux,
        lower_norm=lower_norm,
        linear_norm=linear_norm,
    )
    estimate = estimate.with_gradient(context.x, problem.hypergradient(upper, lower, v))
    return (
        Visit(estimate, None, Counts(*[jnp.int32(1)] * 4), jnp.bool_(True)),
        lower,
        product,
        residual,
    )


class _Accumulators(NamedTuple):
    v: Array
    sums: Array
    """The roots of the summed squared norms of the directions for x, y and v."""


class AdaptiveSingleLoop(OuterLoop):
    """See `adarhd_s`."""

    initial: Array

    def empty_memory(self, x: PyTree, y: PyTree) -> _Accumulators:
        v = zero_coordinates(y, x)
        return _Accumulators(v, jnp.zeros(3, v.dtype))

    def visit(
        self,
        oracles: Oracles,
        x: Chart,
        y: Chart,
        memory: _Accumulators,
        step: Array,
        enabled: Array,
    ) -> tuple[Visit, Array]:
        context = StepContext(oracles, x, step, jnp.zeros(()), enabled, self.exponential)
        found, lower, _, residual = directions(context, y, memory.v)
        h, y = found.estimate, lower.y
        sums = jnp.hypot(memory.sums, jnp.stack([norm(h.gradient), h.lower_norm, h.linear_norm]))
        a, b, c = jnp.hypot(sums, self.initial.astype(sums.dtype))
        moved, m = context.move(y, -lower.gradient / b), jnp.maximum(b, c)
        v = y.transport(moved, memory.v - residual / m)
        found = found._replace(estimate=h._replace(y=moved, v=v), memory=_Accumulators(v, sums))
        return found.explained(), -h.gradient / (a * m)


_MOMENTUM = 0.5
_PROBE_EVERY = 16
_DELAY = 3000
_WINDOW = 0.02
"""The share of the steps so far over which y is averaged."""


def running_mean(
    context: StepContext, mean: Chart, y: Chart, lead: Array, step: Array
) -> tuple[Chart, Array]:
    """The mean after it has taken in the point that `lead` leads to, and the way left to that."""
    if y.held is not None:
        # A mean would rest on no kink, so y, the point that the last lead led to, goes on alone.
        return context.move(y, lead), jnp.zeros_like(lead)
    share = 1 / (1 + _WINDOW * step.astype(lead.dtype))
    moved = context.move(mean, share * mean.project(lead))
    return moved, moved.project((1 - share) * lead)


class _Tracking(NamedTuple):
    v: Array
    velocities: tuple[Array, Array]
    curvature: Array
    """The greatest that recent batches have shown along their own directions."""
    outer: optax.OptState
    lead: Array
    """The way from y, which is a running mean, to the noisy point that the steps move."""


class CurvatureSingleLoop(OuterLoop):
    """See `adaptive_soba`."""

    outer: optax.GradientTransformation

    @property
    def is_stochastic(self) -> bool:
        return True

    def empty_memory(self, x: PyTree, y: PyTree) -> _Tracking:
        v = zero_coordinates(y, x)
        velocities, curvature = (jnp.copy(v), jnp.copy(v)), jnp.zeros((), v.dtype)
        return _Tracking(v, velocities, curvature, self.outer.init(x), jnp.copy(v))

    def visit(
        self, oracles: Oracles, x: Chart, y: Chart, memory: _Tracking, step: Array, enabled: Array
    ) -> tuple[Visit, Array]:
        context = StepContext(oracles, x, step, jnp.zeros(()), enabled, False)
        mean, y = y, context.move(y, memory.lead)
        found, lower, product, residual = directions(context, y, y.project(memory.v))
        h, y = found.estimate, lower.y

        def probe(carry: tuple[Array, Counts]) -> tuple[Array, Counts]:
            def power(_: Array, p: Array) -> Array:
                return y.project(lower.hessian(divide(p, norm(p))))

            start = divide(lower.gradient, h.lower_norm) + divide(residual, 2 * h.linear_norm)
            seen = norm(fori_loop(0, 2, power, start))
            return jnp.maximum(seen, 0.9 * carry[0]), carry[1].plus(hessian_products=2)

        due = enabled & ((step < _PROBE_EVERY) | (step % _PROBE_EVERY == 0))
        curvature, counts = when(due, probe, (memory.curvature, found.counts))
        # The product with v comes free, and shows at once if a step in x has stiffened the problem.
        curvature = jnp.maximum(curvature, divide(norm(product), norm(memory.v)))
        fading = jax.lax.rsqrt(1 + step.astype(curvature.dtype) / _DELAY)
        rate = divide((1 - _MOMENTUM) * fading, curvature)
        dy, dv = (
            y.project(_MOMENTUM * velocity - rate * direction)
            for velocity, direction in zip(
                memory.velocities, (lower.gradient, residual), strict=True
            )
        )
        way = dy / jnp.maximum(1, norm(dy) / jnp.maximum(norm(y.extent()), 1))
        moved, lead = running_mean(context, mean, y, memory.lead + way, step)
        v = moved.project(memory.v + dv)
        pending, outer = step_in_chart(
            self.outer,
            memory.outer,
            oracles.x_layout,
            x,
            h.value,
            h.gradient,
            None,
            step,
        )
        memory = _Tracking(v, (dy, dv), curvature, outer, lead)
        return Visit(
            h._replace(y=moved, v=v), memory, counts, found.lower_finished
        ).explained(), pending
