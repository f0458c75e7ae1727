"""The verdict at an upper level, where each Hessian product is a difference of inexact gradients.

Such products are dear and can err either way, so a review spends less and believes its model less.
"""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.assessment import Assessment
from jaxopt_rbo.descent.newton_model import NewtonModel
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.descent.verdict import Effort, Verdict
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.curvature import Curvature
from jaxopt_rbo.linalg.dense import norm


class UpperVerdict(Verdict):
    effort = Effort(dense_limit=32, least_products=8, evaluations_per_product=8, trials=6)

    def is_due(self, state: State) -> Array:
        # It cannot wait for a move, since the point is certified in place first.
        return (state.progress.evaluations >= state.record.due) & (state.steps < state.max_steps)

    def first_due(self, model: Curvature, oracle: Oracle) -> int:
        return 4 * self.effort.dense_limit

    def interval(self, model: Curvature, oracle: Oracle, evaluations: Array) -> Array:
        return jnp.maximum(evaluations, 2 * self.effort.dense_limit)

    def assess(self, oracle: Oracle, state: State, model: NewtonModel, solved: Array) -> Assessment:
        found, precision = super().assess(oracle, state, model, solved), oracle.precision
        fallen = oracle.gradient_bound(state) <= precision.gradient * state.progress.first_norm
        if model.inverse.is_dense:
            plausible = found.plausible & (fallen | (found.short & jnp.all(model.downhill == 0)))
        else:
            # A diagonal from a few products only suggests directions, and trials must decide.
            rounding = state.progress.curvature * precision.cancellation(norm(state.x.extent()))
            plausible = fallen | ((found.plausible | found.halted) & (state.grad_norm <= rounding))
            found = found._replace(halted=jnp.bool_(True))
        return found._replace(plausible=plausible & (found.gain < jnp.inf))

    def restrain(self, oracle: Oracle, state: State, step: Array, is_newton: bool = False) -> Array:
        """The step with no entry beyond its own size, unless the Newton step gains much by it.

        A weight that has saturated has no curvature to speak of, and would be thrown out of range.
        """
        sizes = state.x.magnitudes() + state.record.start_magnitudes
        gains = is_newton & (-state.gradient * step > oracle.precision.step * jnp.abs(state.value))
        return jnp.where((sizes == 0) | gains, step, jnp.clip(step, -sizes, sizes))

    def send_on(
        self,
        solver: Solver,
        oracle: Oracle,
        state: State,
        model: NewtonModel,
        found: Assessment,
        jumps: Array,
    ) -> State:
        after = super().send_on(solver, oracle, state, model, found, jumps)
        # A run that leaves its stationary start takes its scale from the next point.
        first_norm = jnp.where(jumps & (state.steps == 0), jnp.inf, state.progress.first_norm)
        target = jnp.where(jumps, oracle.precision.gradient * first_norm, after.progress.target)
        after = after._replace(
            progress=after.progress._replace(first_norm=first_norm, target=target)
        )
        if not model.inverse.is_dense:
            # A diagonal steers only once a trial has borne it out.
            return after._replace(
                direction=state.direction, model=select(jumps, after.model, state.model)
            )
        # Only a definite model is good enough to steer by.
        definite = jnp.all(model.downhill == 0) & jnp.all(model.level == 0)
        identity = Curvature.identity([model.step.shape], oracle.dtype)
        steers = definite & ~jumps & jnp.isfinite(model.inverse.factor).all()
        return after._replace(model=select(steers, model.inverse, identity))


def upper_termination(tol: Array | None) -> Termination:
    return UpperVerdict() if tol is None else GradientNorm(tol)
