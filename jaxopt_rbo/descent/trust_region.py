"""The trust-region method, on truncated conjugate gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.autodiff import linearize
from jaxopt_rbo.descent.directions import first_length
from jaxopt_rbo.descent.line_search import backtrack
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.trials import compare, give_up, take
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.linalg.dense import dot, norm

_PATIENCE = 10


class _Region(NamedTuple):
    radius: Array
    """0 until the first step sets it."""
    slope: Array
    curvature: Array
    """The model changes by `slope + curvature / 2` over the step."""


class TrustRegion(Resumable):
    """See `rbo.trust_region`."""

    @property
    def any_order(self) -> bool:
        return True

    @property
    def is_preconditioned(self) -> bool:
        return True

    def empty_memory(self, size: int, dtype: jnp.dtype) -> _Region:
        return _Region(*[jnp.zeros((), dtype)] * 3)

    def step(self, oracle: Smooth, state: State) -> State:
        """Evaluate one trial; solve the model there, or shorten the step."""
        precision, step, (radius, slope, curvature) = (
            oracle.precision,
            state.direction,
            state.memory,
        )
        x, trying = state.x.moved_to(state.x.move(step)), state.task == Task.TRY
        x, there, hessian = linearize(oracle.function, x)
        trial = compare(state, state.x.rounded(step), x, there, precision)
        agreement = jnp.where(trial.rise < 0, trial.rise / (slope + curvature / 2), 0)
        fraction, length = backtrack(trial.rise, slope), norm(step)
        grown = jnp.where(agreement > 0.75, jnp.maximum(radius, 2 * length), radius)
        opening = jnp.where((radius > 0) & (state.steps < 0), radius, first_length(x) / 4)
        radius = jnp.where(trying, jnp.where(agreement > 0.25, grown, fraction * length), opening)
        state, taken = take(state, x, there, agreement > 0.1, precision)

        def plan(state: State) -> State:
            steered = state.model is not None and not oracle.cost.is_slight
            fall = state.grad_norm / state.progress.first_norm
            solve = cg(
                hessian,
                -there.gradient,
                rtol=jnp.clip(fall**0.5, precision.eps**0.3, 0.1),
                atol=state.tol / 2,
                max_steps=jnp.where(taken & state.goes_on, min(2 * step.size + 10, 1000), 0),
                project=x.project,
                precondition=state.model.apply if state.model and steered else None,
                radius=radius,
            )
            assert solve.gain is not None
            slope = dot(there.gradient, solve.x)
            # Models fall due by the evaluations made, and here products take most of the time.
            spent = jnp.where(steered & (state.steps > 0), solve.products, 0)
            return state._replace(
                progress=state.progress._replace(evaluations=state.progress.evaluations + spent),
                counts=state.counts.plus(hessian_products=solve.products),
                direction=solve.x,
                memory=_Region(radius, slope, -2 * (slope + solve.gain)),
            )

        cornered = ~taken & ~(trial.start_slope < 0)
        # A radius that rounding has shrunk must not hold back a later update with new data.
        region = _Region(jnp.where(cornered, 0, radius), fraction * slope, fraction**2 * curvature)
        counts = state.counts.plus(gradients=1)
        state = when(
            taken, plan, state._replace(counts=counts, direction=fraction * step, memory=region)
        )
        return give_up(state, cornered, _PATIENCE, there.fault, precision)
