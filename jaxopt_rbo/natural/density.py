"""A user's log density, as a function of many flat points at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo.descent.autodiff import Function
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.branching import in_groups
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.natural.groups.deflated import Deflation

_DIFFERENCE = 0.1
"""In standard deviations: short enough for a skewed density, and far above rounding."""


class Density(NamedTuple):
    values: Callable[[Array], Array]
    """The log density at each row."""

    def values_and_gradients(self, points: Array) -> tuple[Array, Array]:
        def total(points: Array) -> tuple[Array, Array]:
            values = self.values(points)
            return values.sum(), values

        def group(points: Array) -> tuple[Array, Array]:
            return with_quick_products(jax.grad(total, has_aux=True), points)[::-1]

        return in_groups(group, points)

    def smoothed_gradient(self, point: Array, offsets: Array) -> Array:
        """The mean gradient of `-log p` over these offsets from a point."""
        return -self.values_and_gradients(point[None] + offsets)[1].mean(0)

    def hessian(
        self, point: Array, offsets: Array, gradient: Array, whiten: Callable[[Array], Array]
    ) -> Operator:
        """Products by differences of `smoothed_gradient`, given its value at the point.

        `whiten` takes a direction to coordinates in which a standard deviation is about 1.
        """

        def product(v: Array) -> Array:
            length = norm(whiten(v)) / _DIFFERENCE
            return (self.smoothed_gradient(point + divide(v, length), offsets) - gradient) * length

        return product


class Target(NamedTuple):
    """An objective over flat points; with a deflation, in its coordinates around a centre."""

    objective: Objective
    chart: Chart
    centre: Array | None = None
    deflation: Deflation | None = None

    def at_step(self, number: Array) -> Density:
        """On the batch of this number, if there are batches."""
        return self._density(self.objective.at_step(number))

    def whole(self, number: Array) -> Density:
        """On all the data. Where batches are sampled, one of them must do."""
        return self._density(self.objective) if self.objective.whole else self.at_step(number)

    def _density(self, function: Function) -> Density:
        at_rows = jax.vmap(lambda w: function(self.chart.parts(w))[0])
        if (centre := self.centre) is None or (fixed := self.deflation) is None:
            return Density(at_rows)
        return Density(lambda u: at_rows(centre[None] + fixed.colour(u)) + fixed.log_det())


def mirrored(draws: Array) -> Array:
    """The rows, and then their negatives."""
    return jnp.concatenate([draws, -draws], -2)
