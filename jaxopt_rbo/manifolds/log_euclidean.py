"""Symmetric positive-definite matrices, flat in their logarithms."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import eye_like, sym
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.linalg.scalar_functions import Exp, Log
from jaxopt_rbo.linalg.spectral import expm, logm
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.isometric import ImageFrame, IsometricManifold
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

    def frame(self, x: Array) -> ImageFrame:
        logarithm = Spectrum.of(x).map(Log())
        return _SpectralFrame(x, self, self.model.frame(logarithm.matrix), *logarithm[1:])


class _SpectralFrame(ImageFrame):
    """A point and its logarithm share their eigenvectors."""

    values: Array
    vectors: Array

    def from_model_here(self, image: Array) -> Array:
        return Spectrum(sym(image), self.values, self.vectors).map(Exp()).matrix


class _Logarithms(Euclidean):
    def project(self, x: Array, u: Array) -> Array:
        return sym(jnp.broadcast_arrays(x, u)[1])

    def extent(self, x: Array) -> Array:
        return eye_like(x)
