"""A first Gaussian for inference: the curvature near a mode."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.dense import dot, noise
from jaxopt_rbo.loop.solution import MinimizeCounts
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import Dense
from jaxopt_rbo.natural.newton import Metric, Preconditioned
from jaxopt_rbo.natural.structures import Structure

_MAX_STEPS = 400
_TRIAL_POINTS, _WIDTHS = 4, (1, 0.3, 0.02)


class _Thrifty(Preconditioned):
    """It fits the factor only when gradients have cost as much, or the mode seems near."""

    scales_at_once = True

    def is_due(self, metric: Metric, pairs: Pairs, gradient: Array) -> Array:
        direction = metric.direction(pairs, gradient, jnp.ones((), gradient.dtype))
        near = _is_near(metric.factor, gradient, direction)
        return near | (metric.age >= metric.factor.fit_cost(self.probes))


class _NearMode(Termination):
    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, None]:
        factor, fits, age = state.memory.learned
        enough = (age == 0) & (fits >= (1 if isinstance(factor, Dense) else 5))
        return (enough & _is_near(factor, state.gradient, state.direction)) | (
            state.grad_norm == 0
        ), None


def _is_near(factor: Factor, gradient: Array, direction: Array) -> Array:
    """Whether little log density is left to gain. Only a dense factor knows that well."""
    return -dot(gradient, direction) <= (0.5 if isinstance(factor, Dense) else 0.003)


def first_gaussian(
    objective: Smooth, x0: Leaves, structure: Structure | None, scale: Array
) -> tuple[Array, Factor, MinimizeCounts]:
    """The mean and the factor of a Laplace fit to `exp(-objective)`, and its cost.

    A mode can be a poor guide: in a funnel it is a spike that holds no mass, and at a kink it has
    no curvature. So the plain start competes with it by the ELBO, each at several widths.
    """
    method, rule = LineSearchMethod(_Thrifty(structure)), _NearMode()
    start = begin(method, objective, x0, rule, _MAX_STEPS)
    end, _ = run(method, objective, rule, start)
    fitted, chart = end.memory.learned.factor, start.x
    mode = chart.flatten(end.x.point)
    means = jnp.stack([chart.flatten(x0), mode])
    factors = jax.tree.map(lambda *pair: jnp.stack(pair), fitted.identity().scaled(scale), fitted)
    draws = noise(_TRIAL_POINTS // 2 * mode.size, mode.dtype).reshape(-1, mode.size)

    def candidate(number: Array) -> tuple[Array, Factor]:
        which, width = jnp.divmod(number, len(_WIDTHS))
        mean, factor = jax.tree.map(lambda pair: pair[which], (means, factors))
        return mean, factor.scaled(jnp.array(_WIDTHS, mode.dtype)[width])

    def loss(number: Array) -> Array:
        mean, factor = candidate(number)
        points = factor.colour(mean, jnp.concatenate([draws, -draws]))
        value = (
            jax.vmap(lambda w: objective.function(chart.parts(w))[0])(points).mean()
            - factor.log_det()
        )
        return jnp.where(jnp.isfinite(value) & is_resolved(mean, factor), value, jnp.inf)

    losses = jax.lax.map(loss, jnp.arange(2 * len(_WIDTHS)))
    # If none is usable, the last one lets the run say why.
    best = len(losses) - 1 - jnp.argmin(losses[::-1])
    return *candidate(best), end.report.counts.plus(gradients=len(losses) * _TRIAL_POINTS)


def is_resolved(mean: Array, factor: Factor) -> Array:
    """Whether samples differ from the mean by more than its rounding."""
    return jnp.all(jnp.sqrt(factor.variances()) > 10 * jnp.finfo(mean.dtype).eps * jnp.abs(mean))
