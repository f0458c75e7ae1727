"""The inner descent of the published methods, which serves for y and for v."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.bilevel.step_context import StepContext
from jaxopt_rbo.linalg.branching import cond, when, while_loop
from jaxopt_rbo.linalg.dense import divide, dot, norm

_LOOSEST_TOL = 0.01
"""What AdaRHD's authors prescribe for 10,000 outer steps, our default cap."""

_BOUNCES = 20

Result = TypeVar("Result")


class Walk(Protocol):
    """A function and the space to descend it in. Evaluations have a `value` and a `gradient`."""

    def zero(self, point: Any) -> Array: ...
    def evaluate(self, point: Any, index: Array) -> Any: ...
    def faced(self, point: Any, here: Any) -> Any: ...
    def start_rule(self, rule: optax.GradientTransformation, point: Any) -> optax.OptState: ...
    def ask(
        self, rule: optax.GradientTransformation, state: optax.OptState, point: Any, here: Any
    ) -> tuple[Array, optax.OptState]: ...
    def move(self, point: Any, step: Array) -> Any: ...


class Descended(NamedTuple):
    grad_norm: Array
    gradients: Array
    finished: Array
    """Whether the tolerance was met."""
    rose: Array
    """Whether the steps left both the objective and its gradient larger than they began."""
    products: Array | int = 0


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


def inner_tolerance(tol: Array | None, context: StepContext) -> Array:
    """By default 0.01, or the context's accuracy once that is less."""
    return (
        jnp.minimum(_LOOSEST_TOL, context.accuracy)
        if tol is None
        else tol.astype(context.oracles.dtype)
    )


def inner_cap(max_steps: Array | None, context: StepContext) -> Array:
    """By default it grows with the outer steps."""
    return jnp.minimum(50 * (1 + context.step // 5), 500) if max_steps is None else max_steps


class Descent(eqx.Module):
    """Steps of an optax rule, started afresh each time, until the gradient norm is within `tol`."""

    rule: optax.GradientTransformation
    tol: Array | None
    min_steps: Array
    max_steps: Array | None

    def run(
        self,
        context: StepContext,
        walk: Walk,
        start: Any,
        conclude: Callable[[Any, Any, Descended], Result],
        blank: Result,
    ) -> Result:
        """Descend from `start`, and return what `conclude` makes of the last point.

        `conclude` runs inside the loop so that it can use the last evaluation's linearisation.
        `blank` is shaped like its result.
        """
        tol, cap = inner_tolerance(self.tol, context), inner_cap(self.max_steps, context)

        def visit(carry: _Carry) -> _Carry:
            here = walk.evaluate(carry.point, carry.steps)
            carry = carry._replace(point=walk.faced(carry.point, here))
            grad_norm = norm(here.gradient)
            first = jnp.where(carry.steps == 0, jnp.stack([here.value, grad_norm]), carry.first)
            wanted = (grad_norm > tol) | (carry.steps < self.min_steps)
            done = ~(jnp.isfinite(grad_norm) & wanted & (carry.steps < cap))

            def step(carry: _Carry) -> _Carry:
                update, state = walk.ask(self.rule, carry.state, carry.point, here)
                if self.tol is None:
                    # A step size of exactly 2 / curvature bounces for ever, with gradients too
                    # small to shorten it. Half a step ends that.
                    mirrored = dot(divide(here.gradient, grad_norm), carry.heading) < -0.9
                    bouncing = mirrored & (carry.steps >= _BOUNCES)
                    update = jnp.where(bouncing, 0.5, 1).astype(update.dtype) * update
                    carry = carry._replace(heading=divide(here.gradient, grad_norm))
                return carry._replace(point=walk.move(carry.point, update), state=state)

            def finish(_: Result) -> Result:
                rose = has_risen(first[0], first[1], here.value, grad_norm, context.is_noisy)
                end = Descended(grad_norm, carry.steps + 1, grad_norm <= tol, rose)
                return conclude(carry.point, here, end)

            result = when(done & ~carry.done, finish, carry.result)
            carry = cond(done, lambda carry: carry, step, carry)
            return carry._replace(first=first, steps=carry.steps + 1, result=result, done=done)

        zero, state = walk.zero(start), walk.start_rule(self.rule, start)
        first = jnp.zeros(2, zero.dtype)
        carry = _Carry(start, state, first, zero, jnp.int32(0), blank, ~context.enabled)
        return while_loop(lambda carry: ~carry.done, visit, carry).result


def has_risen(
    first_value: Array, first_norm: Array, value: Array, grad_norm: Array, is_noisy: bool
) -> Array:
    """Whether steps from a finite start made things worse, by more than batches can differ."""
    noise = 100 * jnp.finfo(value.dtype).eps * jnp.abs(first_value)
    fell = (value <= first_value + noise) | (grad_norm <= (1e3 if is_noisy else 2) * first_norm)
    return jnp.isfinite(first_value + first_norm) & ~fell
