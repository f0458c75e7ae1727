"""An objective that is a sum of squares, or of a robust loss of them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.complex import is_complex, real_entries

LOSSES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda z: z,
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.where(z <= 1, 1, z)) - 1),
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}
"""Functions of a squared residual, under SciPy's names."""


class Loss(eqx.Module):
    """`scale^2 rho(|r / scale|^2) / 2` for each residual r."""

    name: str = eqx.field(static=True)
    scale: Array

    def total(self, residuals: Array) -> Array:
        if self.name == "linear":
            return jnp.sum(_squared(residuals)) / 2
        squared = self.scale.astype(jnp.finfo(residuals.dtype).dtype) ** 2
        return squared * jnp.sum(LOSSES[self.name](_squared(residuals) / squared)) / 2

    def weights(self, residuals: Array) -> Array:
        """Factors under which a plain sum of squares has the gradient of the total here.

        The curvature that this leaves out is negative, so a model with them stays convex.
        """
        slope, squared = jax.grad(lambda z: jnp.sum(LOSSES[self.name](z))), _squared(residuals)
        weights = jnp.sqrt(slope(squared / self.scale.astype(squared.dtype) ** 2))
        return jnp.repeat(weights, 2) if is_complex(residuals) else weights


class SumOfSquares(eqx.Module):
    """An objective, from a function that gives vectors of residuals and an aux."""

    residuals: Callable[..., tuple[list[Array], PyTree]]
    loss: Loss

    def __call__(self, *inputs: Any) -> tuple[Array, PyTree]:
        vectors, aux = self.residuals(*inputs)
        return jnp.stack([self.loss.total(vector) for vector in vectors]).sum(), aux

    def vectors(self, *inputs: Any) -> tuple[Array, Array | None]:
        """All residuals as one real vector, and their weights if the loss is robust."""
        vectors, _ = self.residuals(*inputs)
        joined = jnp.concatenate([real_entries(vector).ravel() for vector in vectors])
        if self.loss.name == "linear":
            return joined, None
        return joined, jnp.concatenate([self.loss.weights(vector) for vector in vectors])


def _squared(residuals: Array) -> Array:
    return (
        jnp.real(residuals) ** 2 + jnp.imag(residuals) ** 2
        if is_complex(residuals)
        else residuals**2
    )
