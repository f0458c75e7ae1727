"""Symmetric positive-definite matrices, flat in their logarithms."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import eye_like, sym
from jaxopt_rbo.linalg.spectral import expm, logm
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.isometric import IsometricManifold
from jaxopt_rbo.manifolds.spd import PositiveDefinite


class SPDLogEuclidean(PositiveDefinite, IsometricManifold):
    """Symmetric positive-definite matrices with the distance `|logm(X) - logm(Y)|`.

    The retraction is `exp`, and `transport` is parallel transport.
    """

    @property
    def model(self) -> Manifold:
        return _Logarithms(axes=2)

    def to_model(self, point: Array) -> Array:
        return logm(point)

    def from_model(self, image: Array) -> Array:
        return expm(image)


class _Logarithms(Euclidean):
    def project(self, x: Array, u: Array) -> Array:
        return sym(jnp.broadcast_arrays(x, u)[1])

    def extent(self, x: Array) -> Array:
        return eye_like(x)
