"""When a gradient is small enough, and when a run has stopped making progress."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import divide, dot, norm, unfused

_CALM_STEPS, _SUSPECT_CALM_STEPS = 3, 12


class Precision(NamedTuple):
    """The relative accuracies that suit a dtype."""

    eps: float
    gradient: float
    """How far the gradient must fall by default."""
    step: float
    """A step this small, relative to the point, leaves the point as good as unchanged."""

    @classmethod
    def of(cls, dtype: DTypeLike) -> "Precision":
        eps = float(jnp.finfo(dtype).eps)
        return cls(eps, 1e-7, 1e-6) if eps < 1e-10 else cls(eps, 1e-4, 1e-3)

    def size(self, extent: Array) -> Array:
        """The length that steps are relative to. The floor serves a solution at zero."""
        return jnp.maximum(norm(extent), self.eps ** (1 / 3))

    def units(self, extent: Array) -> Array:
        """What each entry of a step is relative to."""
        return jnp.abs(extent) + jnp.minimum(self.size(extent), 1)

    def relative(self, step: Array, extent: Array) -> Array:
        """The largest entry of a step beside that of the point, so no large one hides the rest."""
        return jnp.max(unfused(jnp.abs(step) / self.units(extent)))

    def suspects(self, value: Array, gradient: Array, extent: Array) -> Array:
        """Whether a move as large as the point could still change the value much."""
        return jnp.max(jnp.abs(gradient) * self.units(extent)) > self.step**0.5 * jnp.abs(value)

    def noise(self, value: Array) -> Array:
        """Values within this of `value` may differ by rounding alone."""
        return 100 * self.eps * jnp.abs(value)

    def search_noise(self, value: Array, relative: Array) -> Array:
        """The change of value that says nothing about a step of this relative size.

        Cancellation can make a value noisier than its size says, so slopes judge all tiny steps.
        """
        return jnp.where(relative <= self.step / 10, jnp.inf, self.eps ** (2 / 3) * jnp.abs(value))


class Progress(NamedTuple):
    """What a run has seen so far, from which it takes its scale."""

    first_value: Array
    first_norm: Array
    best_value: Array
    best_norm: Array
    idle: Array
    """Steps since the value or the gradient norm last set a record."""
    calm: Array
    """Steps in a row after which little of the way seemed to remain."""
    curvature: Array
    """The gradient's change per unit of length, over a step long enough to outweigh rounding."""
    softest: Array
    """The least curvature along recent steps."""

    @classmethod
    def start(cls, dtype: DTypeLike) -> "Progress":
        unknown = jnp.full((), jnp.inf, dtype)
        none, zero = jnp.int32(0), jnp.zeros((), dtype)
        return cls(unknown, unknown, unknown, unknown, none, none, zero, unknown)

    def visit(self, value: Array, grad_norm: Array, precision: Precision) -> "Progress":
        """Note a new point."""
        is_first = self.first_norm == jnp.inf
        lower = value + precision.noise(value) < self.best_value
        flatter = grad_norm < 0.99 * self.best_norm
        return self._replace(
            first_value=jnp.where(is_first, value, self.first_value),
            first_norm=jnp.where(is_first, grad_norm, self.first_norm),
            best_value=jnp.where(lower, value, self.best_value),
            best_norm=jnp.where(flatter, grad_norm, self.best_norm),
            idle=jnp.where(lower | flatter, 0, self.idle + 1),
        )

    def forget_records(self) -> "Progress":
        unknown = jnp.full_like(self.best_value, jnp.inf)
        return self._replace(best_value=unknown, best_norm=unknown, idle=jnp.zeros_like(self.idle))

    def ran_away(self, value: Array, size: Array, precision: Precision) -> Array:
        """Whether the value has fallen so far that the objective seems to have no minimum."""
        scale = jnp.abs(self.first_value) + self.first_norm
        return (value < -scale / precision.eps**2) | (size > precision.eps**-2)

    def slides_off(self, grad_norm: Array, precision: Precision) -> Array:
        """Whether the gradient is about to underflow while the steps stay long, as on `exp(-x)`."""
        # In float64, `norm` squares the entries.
        least = 1e-138 if precision.eps < 1e-10 else 1e-31
        faded = grad_norm < jnp.minimum(least, precision.eps**2 * self.first_norm)
        return faded & (grad_norm > 0) & (self.calm == 0)

    def climbed(self, value: Array, grad_norm: Array) -> Array:
        """Whether the run is far worse off than at its start."""
        return (value > self.first_value) & (grad_norm > 1e3 * self.first_norm)

    def is_steep(self, value: Array, grad_norm: Array, precision: Precision) -> Array:
        """Whether the value has fallen and the gradient has not: a kink, rather than rounding."""
        fell = self.first_value - value > precision.step * jnp.abs(self.first_value)
        return fell & (grad_norm > precision.step**0.5 * self.first_norm)

    def bend(
        self, step: Array, relative: Array, change: Array, wanted: Array, precision: Precision
    ) -> "Progress":
        """Note the change of the gradient over a step of this relative size."""
        length = norm(step)
        secant = divide(norm(change), length)
        along = jnp.abs(divide(dot(divide(step, length), change), length))
        keep = wanted & (length > 0) & (secant < jnp.inf)
        # Over a very short step the change may be all rounding, which looks like high curvature.
        telling = (relative >= precision.step / 10) | (self.curvature == 0)
        least = jnp.where(
            telling, jnp.minimum(2 * self.softest, along), jnp.minimum(1.1 * self.softest, secant)
        )
        # A step that rounding swallowed changes nothing, which looks like no curvature.
        registered = (least > 0) & (relative > 4 * precision.eps)
        return self._replace(
            curvature=jnp.where(keep & telling, secant, self.curvature),
            softest=jnp.where(keep & registered, least, self.softest),
        )

    def tried(
        self,
        step: Array,
        relative: Array,
        change: Array,
        moved: Array,
        usable: Array,
        precision: Precision,
    ) -> "Progress":
        """`bend` for a trial. One that was rejected counts only if it is `usable` and short."""
        local = moved | (usable & (relative <= 10 * precision.step))
        return self.bend(step, relative, change, local, precision)

    def default_tol(
        self,
        value: Array,
        gradient: Array,
        remaining: Array,
        extent: Array,
        moved: Array,
        stuck: Array,
        precision: Precision,
    ) -> tuple["Progress", Array]:
        """The gradient norm that counts as converged. Scaling the objective scales it alike.

        The gradient must have fallen, relative to the first. A start that is already a solution
        leaves it no room to, so it is enough that rounding the point explains it; and once a run
        is `stuck`, that a slight relative change of the point does.

        A start with a huge gradient makes any fall easy. So the way `remaining` must also be short
        in every entry, even at the least curvature lately seen; or, where the minimum lies at
        infinity, the value must barely change along it. A stiff variable makes that way look short
        until steps have tried the others, so this must hold several steps in a row.

        While the gradient is suspect, a run that can go on needs the fall squared, and more steps.
        """
        slight = jnp.where(stuck, precision.eps ** (2 / 3), 4 * precision.eps)
        explained = slight * self.curvature * precision.size(extent)
        suspect = precision.suspects(value, gradient, extent)
        fall = jnp.where(suspect & ~stuck, precision.gradient**2, precision.gradient)
        grad_norm, at_worst = norm(gradient), jnp.abs(remaining) + jnp.abs(gradient) / self.softest
        near = divide(grad_norm, precision.relative(at_worst, extent))
        gained, largest = self.first_value - value, jnp.max(jnp.abs(extent))
        # Near a pole the curvature would explain any gradient.
        at_pole = (
            (grad_norm > 100 * self.first_norm)
            & (grad_norm * precision.size(extent) > gained)
            & (gained > precision.step * jnp.abs(value))
        )
        fallen = jnp.maximum(
            fall.astype(value.dtype) * self.first_norm, jnp.where(at_pole, 0, explained)
        )
        # A log-penalty never gets this far. Any other entry may yet move by many times its size,
        # and a constant in the objective must not hide what that would gain.
        is_far = ~stuck & (largest > 100)
        level = jnp.where(is_far, jnp.clip(gained, 0, jnp.abs(value)), jnp.abs(value))
        way = jnp.where(is_far, 10 * largest, jnp.where(stuck, 1, 100))
        flat = level / jnp.maximum(norm(remaining), way)
        local = precision.step * jnp.maximum(near, flat)
        calm = jnp.where(moved, jnp.where(grad_norm <= local, self.calm + 1, 0), self.calm)
        needed = jnp.where(suspect, _SUSPECT_CALM_STEPS, _CALM_STEPS)
        tol = jnp.where(stuck | (calm >= needed), jnp.minimum(fallen, local), 0)
        return self._replace(calm=calm), tol

    def rounding(self, size: Array, entries: int, precision: Precision) -> Array:
        """The change of gradient from rounding one typical entry: no smaller norm is credible."""
        return precision.eps * self.curvature * size / entries**0.5
