"""Ways to move y towards the lower solution. `Descent` is one too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.bilevel.descent_loop import Descended, Descent, Result, inner_cap, inner_tolerance
from jaxopt_rbo.bilevel.oracles import Slice
from jaxopt_rbo.bilevel.step_context import LOWER_STEP, StepContext
from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.termination import GradientNorm
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face
from jaxopt_rbo.manifolds.layout import as_point, variables_of

Conclusion = Callable[[Chart, Any, Descended], Result]


class LowerWalk:
    """A function of y, on a fresh batch at each step. Evaluations carry their `function`."""

    def __init__(self, context: StepContext, evaluate: Callable[[Slice, Chart], Any]) -> None:
        self.context, self._evaluate, self._layout = context, evaluate, context.oracles.y_layout

    def zero(self, point: Chart) -> Array:
        return jnp.zeros_like(point.extent())

    def evaluate(self, point: Chart, index: Array) -> Any:
        return self._evaluate(self.context.draw(LOWER_STEP, index), point)

    def faced(self, point: Chart, here: Any) -> Chart:
        """The chart of the entries that an evaluation leaves free."""
        return point if point.held is None else here.y

    def start_rule(self, rule: optax.GradientTransformation, point: Chart) -> optax.OptState:
        return rule.init(self._layout.tangent_tree(point.point))

    def ask(
        self, rule: optax.GradientTransformation, state: optax.OptState, point: Chart, here: Any
    ) -> tuple[Array, optax.OptState]:
        return step_in_chart(
            rule,
            state,
            self._layout,
            point,
            here.value,
            here.gradient,
            here.function,
            self.context.step,
        )

    def move(self, point: Chart, step: Array) -> Chart:
        return self.context.move(point, step)


class Minimizing(eqx.Module):
    """A solver of `rbo.minimize` that has a line search or a trust region, on one batch."""

    method: Resumable
    tol: Array | None
    max_steps: Array | None

    def run(
        self,
        context: StepContext,
        walk: LowerWalk,
        start: Chart,
        conclude: Conclusion,
        blank: Result,
    ) -> Result:
        oracles, first = context.oracles, jnp.int32(0)
        here = walk.evaluate(start, first)
        start, layout = walk.faced(start, here), oracles.y_layout
        if isinstance(start, Face):
            layout = dataclasses.replace(layout, kinks=start.kinks)
        objective = Smooth(here.function, layout, oracles.dtype, oracles.precision)
        cap = jnp.where(context.enabled, inner_cap(self.max_steps, context), 0)
        rule = GradientNorm(inner_tolerance(self.tol, context))
        end, _ = run(
            self.method, objective, rule, begin(self.method, objective, start.point, rule, cap)
        )
        report, counts = end.report, end.report.counts
        finished = (report.status == Status.CONVERGED) | (report.status == Status.PRECISION_LIMIT)
        rose = report.status == Status.DIVERGED
        outcome = Descended(
            report.grad_norm, counts.gradients + 1, finished, rose, counts.hessian_products
        )
        return conclude(end.x, walk.evaluate(end.x, first), outcome)


class ClosedForm(eqx.Module):
    """The user's `solution(x, *args)`."""

    solution: Callable[..., Any]

    def run(
        self,
        context: StepContext,
        walk: LowerWalk,
        start: Chart,
        conclude: Conclusion,
        blank: Result,
    ) -> Result:
        oracles = context.oracles
        answer = self.solution(oracles.x_layout.rebuild(context.x.point))
        leaves = variables_of(as_point(answer, "The closed form"))
        if tuple(leaf.shape for leaf in leaves) != oracles.y_layout.packing.shapes:
            raise ValueError("The closed form solution(x, *args) must return arrays shaped like y.")
        pairs = zip(oracles.y_layout.pack(leaves), start.point, strict=True)
        y = start.moved_to([a.astype(b.dtype) for a, b in pairs])
        here, yes = walk.evaluate(y, jnp.int32(0)), jnp.bool_(True)
        return conclude(
            walk.faced(y, here), here, Descended(norm(here.gradient), jnp.int32(1), yes, ~yes)
        )


LowerSolver = Descent | Minimizing | ClosedForm
