"""Hypergradients through the steps of a training."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.certificate import Certificate
from jaxopt_rbo.bilevel.descent_loop import Descended, Descent, has_risen
from jaxopt_rbo.bilevel.direct_estimators import found_after
from jaxopt_rbo.bilevel.double_loop import DoubleLoop
from jaxopt_rbo.bilevel.estimator import Estimator, Visit
from jaxopt_rbo.bilevel.hypergradient import Hypergradient
from jaxopt_rbo.bilevel.lower_solvers import LowerSolver, LowerWalk
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.bilevel.solver import Job
from jaxopt_rbo.bilevel.step_context import CROSS, StepContext
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.relative_step import typical
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.descent.settling import Settling, Window
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.linalg.branching import scan
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves

_TRAVEL = 3.5
"""How far a short training can move an entry, in typical entries of its leaf."""
_FLOOR = 0.1


class Unrolled(Estimator):
    """Reverse mode through the `last` of so many `steps` of the lower rule."""

    steps: int = eqx.field(static=True)
    last: int = eqx.field(static=True)
    is_whole_training: bool = eqx.field(static=True, default=False)
    """Whether the steps are meant to train y, and count as finished once its value levels off."""

    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        if not isinstance(lower, Descent):
            raise TypeError("The unrolled estimator needs a lower step rule, such as optax.sgd.")

        def train(context: StepContext, carry: PyTree, indices: Array) -> tuple[PyTree, Array]:
            walk = LowerWalk(context, Slice.lower_gradient)

            def step(carry: tuple[Chart, optax.OptState], index: Array) -> tuple[PyTree, Array]:
                y, state = carry
                here = walk.evaluate(y, index)
                y = walk.faced(y, here)
                gradient, state = jax.tree.map(_guarded, (here.gradient, state))
                update, state = walk.ask(lower.rule, state, y, here._replace(gradient=gradient))
                seen = jax.lax.stop_gradient((here.value, here.gradient))
                return (walk.move(y, update), state), jnp.stack([seen[0], norm(seen[1])])

            return scan(step, carry, indices)

        y, skipped = blank.estimate.y, self.steps - self.last
        start, seen = (y, LowerWalk(context, Slice.lower_gradient).start_rule(lower.rule, y)), []
        if skipped:
            start, early = train(context, start, jnp.arange(skipped))
            seen.append(early)
        # One checkpoint for each stretch holds about the root of the steps in memory.
        length = max(n for n in range(1, math.isqrt(self.last) + 1) if self.last % n == 0)
        stretches = jnp.arange(skipped, self.steps).reshape(-1, length)

        def outcome(x: Leaves) -> tuple[Array, tuple[Chart, PyTree, Array]]:
            moved = context.moved_to(context.x.moved_to(x))
            stretch = jax.checkpoint(lambda *inputs: train(moved, *inputs), prevent_cse=False)
            (y, _), late = scan(stretch, start, stretches)
            value, aux = moved.draw(CROSS).function(0)(y.point)
            return value, (y, aux, jnp.concatenate([*seen, *late]))

        differentiate = jax.value_and_grad(outcome, has_aux=True)
        (value, (y, aux, rows)), euclidean = differentiate(context.x.point)
        rose = has_risen(rows[0, 0], rows[0, 1], rows[-1, 0], rows[-1, 1], context.is_noisy)
        first, middle, final = rows[0, 0], rows[self.steps // 2, 0], rows[-1, 0]
        finished = self.is_whole_training & (middle - final <= first - middle)
        end = Descended(rows[-1, 1], jnp.int32(self.steps), finished, rose, self.last)
        found = found_after(blank, y, value, aux, Chart.gradient(context.x, euclidean), end)
        return found._replace(counts=found.counts.plus(upper_gradients=1, cross_products=self.last))


def _guarded(leaf: Array) -> Array:
    return _finite_at_zero(leaf) if eqx.is_inexact_array(leaf) else leaf


@jax.custom_vjp
def _finite_at_zero(a: Array) -> Array:
    """Adam takes the root of a squared gradient, which has no derivative for an idle unit."""
    return a


def _finite_at_zero_backward(a: Array, slope: Array) -> tuple[Array]:
    vanishes = jnp.abs(a) < jnp.finfo(a.dtype).tiny ** 0.4
    return (jnp.where(vanishes & ~jnp.isfinite(slope), 0, slope),)


_finite_at_zero.defvjp(lambda a: (a, a), _finite_at_zero_backward)


class FreshTraining(DoubleLoop):
    """See `unrolling`. Its objective is that of the short training, so nothing certifies it."""

    is_paced: bool = eqx.field(static=True)

    default_max_steps = 2000

    @property
    def is_stochastic(self) -> bool:
        return True

    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        exact = Certificate(tol, is_noisy=True, possible=False)
        rule = _Trained if getattr(self.inner.estimator, "is_whole_training", False) else Settling
        return Job(self, Hypergradient(oracles), rule(exact, True, self.is_paced))


class _Trained(Settling):
    """y lags if most trainings were still gaining speed at their end."""

    def signals(self, state: State) -> dict[str, Array]:
        finished = state.memory.lower_finished.astype(state.value.dtype)
        return super().signals(state) | {"finished": finished}

    def judge(self, oracle: Oracle, state: State, window: Window) -> Array:
        lags = window.series["finished"].mean < 0.5
        return first_status(
            (lags, Status.LOWER_LAGGING), otherwise=super().judge(oracle, state, window)
        )


class _Moments(NamedTuple):
    steps: Array
    rates: PyTree
    first: PyTree
    second: PyTree


class _SmoothAdam(eqx.Module):
    """Adam with a floor under each leaf's scales, so that its steps are smooth in the gradient."""

    steps: int = eqx.field(static=True)

    def init(self, params: PyTree) -> _Moments:
        sizes = jax.tree.map(typical, params)
        dtype = jnp.result_type(*jax.tree.leaves(sizes))
        all_sizes = jnp.stack([size.astype(dtype) for size in jax.tree.leaves(sizes)])
        least = jnp.where(
            all_sizes.max() > 0, all_sizes.min(where=all_sizes > 0, initial=jnp.inf), 1
        )
        rates = jax.tree.map(
            lambda size: _TRAVEL / self.steps * jnp.where(size > 0, size, least.astype(size.dtype)),
            sizes,
        )
        zeros = optax.tree.zeros_like(params)
        return _Moments(jnp.int32(0), rates, zeros, zeros)

    def update(
        self, updates: PyTree, state: _Moments, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, _Moments]:
        def mean_square(old: Array, gradient: Array) -> Array:
            return old + (gradient**2 - old) / (state.steps + 1).astype(old.dtype)

        def step(rate: Array, first: Array, second: Array) -> Array:
            # A leaf that starts at its minimum takes no step, but must still answer a change of x.
            scale = second + _FLOOR * second.mean()
            return -rate * first * jax.lax.rsqrt(jnp.where(scale > 0, scale, 1))

        first = optax.tree.update_moment(updates, state.first, 0.9, 1)
        second = jax.tree.map(mean_square, state.second, updates)
        steps = jax.tree.map(step, state.rates, first, second)
        return steps, _Moments(state.steps + 1, state.rates, first, second)


def short_training(steps: int) -> optax.GradientTransformation:
    return as_transformation(_SmoothAdam(steps))
