"""Bases and subspaces that are orthonormal under a metric matrix."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.dense import as_real, matmul, solve_lower
from jaxopt_rbo.manifolds.base import Manifold, Shape, is_false
from jaxopt_rbo.manifolds.grassmann import Grassmann
from jaxopt_rbo.manifolds.isometric import IsometricManifold
from jaxopt_rbo.manifolds.spd import SPD
from jaxopt_rbo.manifolds.stiefel import Stiefel


class GeneralizedStiefel(IsometricManifold):
    """n x p matrices with `X^T B X = I`, under the metric `tr(U^T B V)`.

    With `B = L L^T`, every operation is that of `Stiefel` on `L^T X`.

    Args:
        metric: the symmetric positive-definite n x n matrix B.
    """

    factor: Array

    ndim = 2
    requirement = "x.T @ metric @ x must be the identity"

    def __init__(self, metric: ArrayLike) -> None:
        with jax.ensure_compile_time_eval():
            metric = as_real(metric, "metric")
            SPD().check_shape(metric.shape, "metric")
            if is_false(SPD().contains(metric).all()):
                raise ValueError("metric must be symmetric with positive eigenvalues.")
            self.factor = jnp.linalg.cholesky(metric)

    @property
    def model(self) -> Manifold:
        return Stiefel()

    def check_shape(self, shape: Shape, name: str) -> None:
        self.model.check_shape(shape, name)
        if shape[-2] < shape[-1]:
            raise ValueError(f"{name} has shape {shape}, which is too wide. Transpose it.")
        if shape[-2] != self.factor.shape[-1]:
            raise ValueError(f"{name} has shape {shape}, but the metric is {self.factor.shape}.")

    def nearest(self, x: Array) -> Array:
        return self.from_model(self.model.nearest(self.to_model(x)))

    def to_model(self, point: Array) -> Array:
        return matmul(self.factor.astype(point.dtype).mT, point)

    def from_model(self, image: Array) -> Array:
        return solve_lower(self.factor.astype(image.dtype), image, transposed=True)


class GeneralizedGrassmann(GeneralizedStiefel):
    """Subspaces, each given by a basis with `X^T B X = I`: `Grassmann` on `L^T X`.

    Args:
        metric: the symmetric positive-definite n x n matrix `B = L L^T`.
    """

    @property
    def model(self) -> Manifold:
        return Grassmann()
