"""The directions that a line search can follow. Each is made from recent steps, as `Pairs`."""

import abc
import functools
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.active_set import step_among_kinks
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face

LONGEST = 4.0**8
_UNSEEN_ERROR = 100
"""The distance to a minimum, in gradient steps. A low guess is far worse than a high one."""


class Direction[AnyOracle: Oracle](eqx.Module):
    """A rule for the search direction. Write `direction`; the rest is optional."""

    window: ClassVar[int] = 1
    """A step must improve on the worst of this many recent values."""
    uses_model: ClassVar[bool] = False

    @abc.abstractmethod
    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        """The direction from `state.gradient`, scaled so that a step size of 1 is worth trying.

        Args:
            state: the run.
            pairs: recent steps and changes of gradient.
            length: how long to make it while no curvature is known.
        """

    def memory_size(self, size: int) -> int:
        # A pair costs passes over the point, which a cheap objective of large size notices.
        return min(30, 3 * size + 2) if size <= 256 else 10 if size <= 4096 else 5

    def init(self, size: int, dtype: jnp.dtype) -> PyTree:
        """What it learns besides pairs, which is `state.memory.learned`, before any step."""
        return None

    def update(
        self,
        oracle: AnyOracle,
        state: State,
        step: Array,
        change: Array,
        moved: Array,
        taken: Array,
    ) -> State:
        """Learn from an evaluation, given the step to it and the change of gradient."""
        pairs = state.memory.pairs.push(step, change, moved)
        return state._replace(memory=state.memory._replace(pairs=pairs))

    def longest(self, state: State) -> Array | float:
        """The step size from which on a steep slope is no reason to go further."""
        return LONGEST


class LBFGS(Direction):
    """The limited-memory BFGS direction. Its first guess is the termination's curvature model.

    Args:
        pairs: how many to keep; by default that depends on the size of the point.
    """

    pairs: int | None = eqx.field(static=True, default=None)

    uses_model = True

    def memory_size(self, size: int) -> int:
        return self.pairs or super().memory_size(size)

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        if (model := state.model) is None:
            if not (isinstance(state.x, Face) or state.x.tempers):
                return pairs.direction(state.gradient, length)
            model = Curvature(jnp.ones_like(state.gradient), jnp.bool_(False))
        # A dense model has the right scale; a diagonal one takes it from the newest pair.
        scale = jnp.ones_like(length)
        if not model.is_dense:
            scale = jnp.where(pairs.pushed > 0, (1 / model.length(pairs.newest()[1])) ** 2, 1)
        scale = jnp.where(model.built, scale, _or_length(pairs.scale, state.gradient, length))
        guesses = (pairs.pushed > 0) & ~(model.built & model.is_dense)
        error = jnp.where(guesses, _UNSEEN_ERROR * pairs.scale * state.grad_norm, 0)
        tempered = functools.partial(state.x.tempered, error=error)
        if state.x.tempers:
            change = tempered(pairs.newest()[1])
            scale = jnp.where(guesses, 1 / dot(change, model.apply(change)), scale)

        def first_guess(v: Array) -> Array:
            if not model.leaves:
                return scale * tempered(model.apply(tempered(v)))
            # Old pairs have normal parts, which such a model would turn into the tangent space.
            return scale * tempered(state.x.project(model.apply(state.x.project(tempered(v)))))

        newton = functools.partial(pairs.direction_from, first_guess)
        if isinstance(state.x, Face):
            follows = model.is_dense or state.gradient.size <= DENSE_LIMIT
            direction = step_among_kinks(
                state.x, state.gradient, newton, scale * model.units() ** 2, follows
            )
        else:
            direction = newton(state.gradient)
        return state.x.shortened(direction)


class SteepestDescent(Direction):
    """Down the gradient, scaled by the last curvature seen."""

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        return -_or_length(pairs.scale, state.gradient, length) * state.gradient


class BarzilaiBorwein(Direction):
    """See `rbo.barzilai_borwein`."""

    window = 10

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        long, short = _inverse_curvature(pairs), pairs.scale
        rate = jnp.where((pairs.pushed == 0) | (short < long / 2), short, long)
        return -_or_length(rate, state.gradient, length) * state.gradient


class HestenesStiefel(Direction):
    """Nonlinear conjugate gradients. They need a strong Wolfe search."""

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        # A pair's step and change have a dot product of 1, so this is Hestenes and Stiefel's beta.
        (step, change), gradient = pairs.newest(), state.gradient
        beta = jnp.where(pairs.pushed > 0, jnp.maximum(dot(gradient, change), 0), 0)
        conjugate = beta * step - gradient
        unit = divide(conjugate, norm(conjugate))
        descends = dot(unit, gradient) < -1e-3 * state.grad_norm
        unit = jnp.where(descends, unit, -divide(gradient, state.grad_norm))
        rate = jnp.where(pairs.pushed > 0, _inverse_curvature(pairs), pairs.scale)
        return -_or_length(rate, gradient, length) * dot(unit, gradient) * unit


def first_length(x: Chart) -> Array:
    """A guess at the length of a first step. The line search corrects it."""
    return jnp.maximum(norm(x.extent()), 1)


def _inverse_curvature(pairs: Pairs) -> Array:
    step, _ = pairs.newest()
    return dot(step, step)


def _or_length(rate: Array, gradient: Array, length: Array) -> Array:
    return jnp.where(rate > 0, rate, divide(length, norm(gradient)))
