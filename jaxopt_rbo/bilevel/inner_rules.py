"""First-order lower solvers, and the estimators of v that go with them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import CGFlag, Operator, cg
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.manifolds.chart import Chart

_LOOSEST_TOL = 0.01
"""What AdaRHD's authors prescribe for 10,000 outer steps, our default cap."""

_BOUNCES = 20

Point = TypeVar("Point")
Result = TypeVar("Result")


class Evaluated(Protocol):
    @property
    def value(self) -> Array: ...
    @property
    def gradient(self) -> Array: ...


Evaluation = TypeVar("Evaluation", bound=Evaluated)


class _Carry(NamedTuple):
    point: Any
    state: optax.OptState
    first: Array
    """The value and the gradient norm at the start."""
    heading: Array
    """The previous gradient, at unit length."""
    steps: Array
    result: Any
    done: Array


class Descended(NamedTuple):
    grad_norm: Array
    evaluations: Array
    finished: Array
    """Whether the tolerance was met."""
    rose: Array
    """Whether the steps left both the objective and its gradient larger than they began."""


class Descent(eqx.Module):
    """Steps of an optax rule, started afresh each time, until the gradient norm is within `tol`.

    With `tol=None` the tolerance is 0.01, or the context's accuracy once that is less, so the
    inner solves sharpen as the outer one converges.
    """

    rule: optax.GradientTransformationExtraArgs
    tol: Array | None
    min_steps: Array
    max_steps: Array | None
    """None grows the cap with the outer steps t, as `min(50 (1 + t // 5), 500)`."""

    def run(
        self,
        start: Point,
        evaluate: Callable[[Point], Evaluation],
        move: Callable[[Point, Array], Point],
        conclude: Callable[[Point, Evaluation, Descended], Result],
        blank: Result,
        like: Array,
        context: "Context",
    ) -> Result:
        """Descend from `start`, and return what `conclude` makes of the last point.

        `conclude` runs inside the loop so that it can use the last evaluation's linearisation.
        `blank` is shaped like its result, and `like` like a gradient.
        """
        tol = jnp.minimum(_LOOSEST_TOL, context.accuracy) if self.tol is None else self.tol
        cap = self.max_steps
        cap = jnp.minimum(50 * (1 + context.step // 5), 500) if cap is None else cap

        def visit(carry: _Carry) -> _Carry:
            here = evaluate(carry.point)
            grad_norm = norm(here.gradient)
            first = jnp.where(carry.steps == 0, jnp.stack([here.value, grad_norm]), carry.first)
            wanted = (grad_norm > tol) | (carry.steps < self.min_steps)
            done = ~(jnp.isfinite(grad_norm) & wanted & (carry.steps < cap))

            def step(carry: _Carry) -> _Carry:
                update, state = self.rule.update(
                    here.gradient, carry.state, outer_step=context.step
                )
                if self.tol is None:
                    # A step size of exactly 2 / curvature bounces for ever, with gradients too
                    # small to shorten it. Half a step ends that.
                    mirrored = dot(divide(here.gradient, grad_norm), carry.heading) < -0.9
                    bouncing = mirrored & (carry.steps >= _BOUNCES)
                    update = jnp.where(bouncing, 0.5, 1).astype(update.dtype) * update
                    carry = carry._replace(heading=divide(here.gradient, grad_norm))
                return carry._replace(point=move(carry.point, update), state=state)

            def finish(_: Result) -> Result:
                noise = 100 * jnp.finfo(first.dtype).eps * jnp.abs(first[0])
                fell = (here.value <= first[0] + noise) | (grad_norm <= 2 * first[1])
                rose = jnp.all(jnp.isfinite(first)) & ~fell
                end = Descended(grad_norm, carry.steps + 1, grad_norm <= tol, rose)
                return conclude(carry.point, here, end)

            result = when(done & ~carry.done, finish, carry.result)
            carry = jax.lax.cond(done, lambda carry: carry, step, carry)
            return carry._replace(first=first, steps=carry.steps + 1, result=result, done=done)

        first = jnp.zeros(2, like.dtype)
        carry = _Carry(
            start,
            self.rule.init(like),
            first,
            jnp.zeros_like(like),
            jnp.int32(0),
            blank,
            ~context.enabled,
        )
        return jax.lax.while_loop(lambda carry: ~carry.done, visit, carry).result


class Context(NamedTuple):
    """Where the outer loop stands."""

    step: Array
    accuracy: Array
    """The norm of the previous hypergradient, or a fraction of it; 0 at the first step."""
    enabled: Array


class LinearSolution(NamedTuple):
    v: Array
    residual_norm: Array
    products: Array
    flag: Array


class ConjugateGradient(eqx.Module):
    """CG from zero. With `tol=None`, to a tenth of the context's accuracy or 3% of |u|."""

    tol: Array | None
    max_steps: Array

    def solve(
        self, hessian: Operator, u: Array, v: Array, y: Chart, previous_y: Chart, context: Context
    ) -> LinearSolution:
        tol = self.tol
        tol = jnp.minimum(0.1 * context.accuracy, 0.03 * norm(u)) if tol is None else tol
        cap = jnp.where(context.enabled, self.max_steps, 0)
        result = cg(hessian, u, rtol=0.0, atol=tol, max_steps=cap, project=y.project)
        return LinearSolution(result.x, result.residual_norm, result.products, result.flag)


class GradientDescent(eqx.Module):
    """Descent on `<v, H v> / 2 - <v, u>`, from the previous v carried to the new y."""

    descent: Descent

    def solve(
        self, hessian: Operator, u: Array, v: Array, y: Chart, previous_y: Chart, context: Context
    ) -> LinearSolution:
        def evaluate(v: Array) -> _Quadratic:
            residual = y.project(hessian(v) - u)
            return _Quadratic(dot(v, residual - u) / 2, residual)

        def conclude(v: Array, _: _Quadratic, end: Descended) -> LinearSolution:
            flag = jnp.where(end.finished, CGFlag.SOLVED, CGFlag.UNFINISHED).astype(jnp.int32)
            return LinearSolution(v, end.grad_norm, end.evaluations, flag)

        blank = LinearSolution(v, jnp.zeros((), v.dtype), jnp.int32(0), jnp.int32(0))
        start = previous_y.transport(y, v)
        return self.descent.run(start, evaluate, jnp.add, conclude, blank, v, context)


class _Quadratic(NamedTuple):
    value: Array
    gradient: Array
