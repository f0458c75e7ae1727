"""The default with batches: y and v track a slowly moving x, one batch a step.

Both take steps under one diagonal preconditioner P, measured from Hessian products. Where the
lower Hessian is indefinite, as a network's is, v leaks. It then solves `(H + leak / P) v = u`,
which is the response of y over about the next `1 / leak` steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.certificate import Certificate
from jaxopt_rbo.bilevel.estimator import Visit
from jaxopt_rbo.bilevel.hypergradient import Hypergradient
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.outer_loop import OuterLoop
from jaxopt_rbo.bilevel.running_curvature import RunningCurvature
from jaxopt_rbo.bilevel.single_loop import directions, running_mean
from jaxopt_rbo.bilevel.solver import Job
from jaxopt_rbo.bilevel.step_context import StepContext
from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.relative_step import RELATIVE_ADAM, relative_adam
from jaxopt_rbo.descent.settling import Settling, Window, watched
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.step_rule import Plan
from jaxopt_rbo.linalg.branching import cond, when
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates

_MOMENTUM = 0.9
_LEAK = 0.02
_LONGEST = 0.01
"""A network's step beside its weights. Behind a normalisation, curvature alone sets no bound."""
_DELAY, _NETWORK_DELAY = 1000, 3000
"""The steps on y and v fade as `(1 + t / delay) ** -0.5`, and with them the bias of their noise."""
_PATIENCE = 0.4
"""A network answers x only as fast as it trains. So x reaches half speed at this share of a run."""
_WATCHED = 256
_FALL = 0.25
"""A lower value that falls by this share while the steps double is far from its end."""


class Tracked(NamedTuple):
    v: Array
    lower: optax.OptState
    """The state of the user's rule for y, or else the mean of recent gradients."""
    outer: optax.OptState
    curvature: RunningCurvature
    lead: Array
    """The way from y, which is a running mean, to the noisy point that the steps move."""
    lower_value: Array
    lower_gradient: Array
    """A few entries of the last one, equilibrated."""
    model_state: PyTree = None


class DampedSingleLoop(OuterLoop):
    """See `damped_soba`."""

    lower: optax.GradientTransformation | None
    outer: optax.GradientTransformation | None
    moves_x: Array | None = None
    """If given, whether x moves at all. It then starts slowly even above a convex problem."""

    takes_model_state = True

    @property
    def is_stochastic(self) -> bool:
        return True

    @property
    def any_order(self) -> bool:
        return True

    def empty_memory(self, x: PyTree, y: PyTree) -> Tracked:
        v = zero_coordinates(y, x)
        lower = jnp.copy(v) if self.lower is None else self.lower.init(y)
        outer, curvature = (self.outer or RELATIVE_ADAM).init(x), RunningCurvature.unknown(v)
        return Tracked(
            v, lower, outer, curvature, jnp.copy(v), jnp.zeros((), v.dtype), watched(v, _WATCHED)
        )

    def init(self, oracle: Hypergradient, x: Chart) -> PyTree:
        memory = super().init(oracle, x)
        return memory._replace(
            method=memory.method._replace(model_state=oracle.oracles.model_state)
        )

    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        exact = _UndampedCertificate(tol, is_noisy=True, possible=bool(oracles.whole))
        may_stop = tol is None or not oracles.whole
        return Job(self, Hypergradient(oracles), _BothLevels(exact, may_stop, self.outer is None))

    def model_state(self, state: State) -> PyTree:
        return state.memory.method.model_state

    def plan(self, oracle: Hypergradient, state: State, x: Chart) -> Plan:
        plan, step = super().plan(oracle, state, x), state.steps + 1
        if self.outer is not None:
            return plan
        budget = jnp.clip(state.max_steps, 1, self.default_max_steps)
        age = step.astype(oracle.dtype) / (_PATIENCE * budget.astype(oracle.dtype))
        # Each of a few unknowns acts on the whole network, where each of many acts on a part.
        pace = min(1, (x.dimension / 100) ** 0.125) * (1 - 1 / (1 + age**2))
        if self.moves_x is None:
            pace = jnp.where(plan.memory.method.curvature.is_indefinite(step), pace, 1)
        else:
            pace = jnp.where(self.moves_x, pace, 0)
        return plan._replace(step=pace * plan.step)

    def visit(
        self, oracles: Oracles, x: Chart, y: Chart, memory: Tracked, step: Array, enabled: Array
    ) -> tuple[Visit, Array]:
        context = StepContext(
            oracles, x, step, jnp.zeros(()), enabled, False, model_state=memory.model_state
        )
        mean, y = y, context.move(y, memory.lead)
        v = y.project(memory.v)
        found, lower, product, residual = directions(context, y, v)
        h, u, y, v = found.estimate, product - residual, lower.y, found.estimate.v
        curvature, products = memory.curvature.measured(y, lower, step, enabled)
        t, is_damped = step.astype(v.dtype), curvature.is_indefinite(step)
        fading = jax.lax.rsqrt(1 + t / jnp.where(is_damped, _NETWORK_DELAY, _DELAY).astype(t.dtype))
        rates = fading * curvature.rates()

        if self.lower is None:
            lower_state = _MOMENTUM * memory.lower + (1 - _MOMENTUM) * lower.gradient
            dy = y.project(-rates * y.project(lower_state))
            longest = jnp.where(is_damped, _LONGEST, 1) * jnp.maximum(norm(y.extent()), 1)
            dy /= jnp.maximum(1, norm(dy) / longest)
        else:
            given = lower.value, lower.gradient, lower.function
            dy, lower_state = step_in_chart(self.lower, memory.lower, oracles.y_layout, y, *given)
        moved, lead = running_mean(context, mean, y, memory.lead + dy, step)

        # No more of H v is taken off than shortens v, whatever curvature this batch has.
        share = jnp.clip(divide(dot(v, product), dot(product, rates * product)), 0, 1)
        v = moved.project(
            jnp.where(is_damped, 1 - fading * _LEAK, 1) * v + rates * (u - share * product)
        )

        # The hypergradient shrinks as a network fits, and Adam's scales must follow it down.
        rule = self.outer or relative_adam(jnp.where(is_damped, 0.99, 0.999))
        dx, outer = step_in_chart(
            rule, memory.outer, oracles.x_layout, x, h.value, h.gradient, None, step
        )
        # Until negative curvature was found, v may have grown without bound, and Adam's scales too.
        is_onset = is_damped & ~memory.curvature.is_indefinite(step)
        v = jnp.where(is_onset, 0, v)
        if self.outer is None:
            outer = jax.tree.map(lambda a: jnp.where(is_onset, jnp.zeros_like(a), a), outer)
        model_state = None if memory.model_state is None else lower.function(y.point)[1]
        sample = watched(lower.gradient * jax.lax.rsqrt(curvature.diagonal), _WATCHED)
        memory = Tracked(v, lower_state, outer, curvature, lead, lower.value, sample, model_state)
        counts = found.counts.plus(hessian_products=products)
        return Visit(h._replace(y=moved, v=v), memory, counts, found.lower_finished).explained(), dx


def is_damped(state: State) -> Array:
    return state.memory.method.curvature.is_indefinite(state.steps)


class _UndampedCertificate(Certificate):
    """An indefinite lower problem has nothing to certify, and is only evaluated at the end."""

    def is_done(self, oracle: Hypergradient, state: State) -> tuple[Array, None]:
        return super().is_done(oracle, state)[0] & ~is_damped(state), None

    def review(self, solver: Solver, oracle: Hypergradient, state: State) -> State:
        def on_all(state: State) -> State:
            value, aux = Slice(oracle.oracles, state.x).function(0)(state.here.inner.y.point)
            here = state.here._replace(inner=state.here.inner._replace(aux=aux))
            return state._replace(here=here.with_value(value))

        def certified(state: State) -> State:
            # Under `vmap` a damped lane comes here too, and must not start the inner solves.
            status = first_status((is_damped(state), Status.RUNNING), otherwise=state.status)
            return Certificate.review(self, solver, oracle, state._replace(status=status))

        if not self.possible:
            return state
        return when(~state.running, lambda s: cond(is_damped(s), on_all, certified, s), state)


class _BothLevels(Settling):
    """y lags if the lower gradient stands out of its noise, or the lower value still falls fast."""

    def signals(self, state: State) -> dict[str, Array]:
        memory = state.memory.method
        return super().signals(state) | {
            "lower": memory.lower_gradient,
            "lower value": memory.lower_value,
        }

    def judge(self, oracle: Oracle, state: State, window: Window) -> Array:
        status = super().judge(oracle, state, window)
        lower = window.series["lower"]
        lags = norm(jnp.where(lower.is_alive(oracle), lower.mean, 0)) > norm(lower.deviation)
        value = window.series["lower value"]
        fall = window.earlier["lower value"] - value.mean
        lags |= value.is_alive(oracle) & (
            fall > jnp.maximum(_FALL * jnp.abs(value.mean), value.deviation)
        )
        return first_status(
            (lags & (status == Status.SETTLED), Status.LOWER_LAGGING), otherwise=status
        )


def uncertified() -> Settling:
    """The rule for a run that solves no lower problem at its end."""
    return _BothLevels(Certificate(None, is_noisy=True, possible=False), True, True)
