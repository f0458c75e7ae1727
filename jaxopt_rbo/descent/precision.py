"""The relative accuracies that suit a dtype."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import divide, dot, norm


class Precision(NamedTuple):
    eps: float
    gradient: float
    """A gradient that has fallen by this factor suggests that a run is done."""
    step: float
    """A step this small, relative to the point, leaves the point as good as unchanged."""
    newton: float
    """A Newton step this small, relative to the point, shows that a minimum has been reached."""

    @classmethod
    def of(cls, dtype: DTypeLike) -> Precision:
        eps = float(jnp.finfo(dtype).eps)
        return cls(eps, 1e-7, 1e-6, 1e-6) if eps < 1e-10 else cls(eps, 1e-4, 1e-3, 1e-3)

    def among_kinks(self) -> Precision:
        """For a run that must also tell which entries are zero, however slight their margin."""
        return self._replace(gradient=1e-10, newton=1e-9) if self.eps < 1e-10 else self

    @property
    def last_digits(self) -> float:
        """A relative change of the point that the rounding of a computation can explain."""
        return self.eps**0.8

    def noise(self, value: Array) -> Array:
        """Values within this of `value` may differ by rounding alone."""
        return 100 * self.eps * jnp.abs(value)

    def cancellation(self, value: Array) -> Array:
        """The same for a value whose terms largely cancel, as those of residuals do."""
        return self.eps ** (2 / 3) * jnp.abs(value)

    def is_short(self, step: Array, point: Array, start: Array, units: Array) -> Array:
        """Whether a step is negligible beside the point, in the units of a curvature model.

        A minimum at zero has no size of its own, so the start lends it a little.
        """
        length, size, first_size = (norm(vector / units) for vector in (step, point, start))
        return length <= self.newton * (size + self.step * first_size)


def relative_size(step: Array, point: Array, gradient: Array) -> Array:
    """A step beside the point. Weighing each entry by a gradient's makes its unit drop out."""
    weights = jnp.abs(gradient)
    moved = dot(weights, jnp.abs(step))
    return divide(moved, moved + dot(weights, jnp.abs(point)))
