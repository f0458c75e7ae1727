"""What the two models of hyperbolic space share."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.manifolds.angles import arcsinh_ratio
from jaxopt_rbo.manifolds.base import Manifold


class Hyperbolic(Manifold):
    """A space of constant curvature -c."""

    curvature: ArrayLike = eqx.field(default=-1.0, kw_only=True)

    ndim = 1

    def __check_init__(self) -> None:
        if np.ndim(self.curvature):
            raise TypeError(f"curvature must be one number, got {self.curvature!r}.")
        traced = isinstance(self.curvature, jax.core.Tracer)
        if not traced and not 0 < np.abs(self.curvature) < np.inf:
            raise ValueError(f"curvature must be finite and not zero, got {self.curvature}.")

    def squared_dist(self, x: Array, y: Array) -> Array:
        separation = self._separation(x, y)
        return (4 * separation * arcsinh_ratio(separation) ** 2 / self._c(x))[..., 0]

    @abc.abstractmethod
    def _separation(self, x: Array, y: Array) -> Array:
        """`sinh(sqrt(c) dist / 2)^2`, with the last axis kept."""

    def _c(self, like: Array) -> Array:
        return jnp.abs(jnp.asarray(self.curvature, like.dtype))

    def _unit_extent(self, like: Array) -> Array:
        """Coordinates as long as the radius of curvature, wherever the point is."""
        return jnp.ones_like(like) / jnp.sqrt(self._c(like) * like.shape[-1])
