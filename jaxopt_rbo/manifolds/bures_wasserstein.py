"""Symmetric positive-definite matrices as the covariances of Gaussians under optimal transport."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import eye_like, matmul, solve_lower, sym
from jaxopt_rbo.linalg.factorisations import lyapunov, polar
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.manifolds.base import Frame
from jaxopt_rbo.manifolds.spd import PositiveDefinite


class SPDBuresWasserstein(PositiveDefinite):
    """Symmetric positive-definite matrices with the 2-Wasserstein distance of centred Gaussians.

    A tangent vector is `S X + X S` for a symmetric S, and has the squared length `tr(S X S)`. Its
    geodesic `(I + S) X (I + S)` ends where `I + S` turns singular; beyond that `exp` is NaN. The
    retraction puts `I + S + S^2 / 2` in its place, and never ends. `transport` keeps the vector.
    """

    def frame(self, x: Array) -> _HorizontalFrame:
        return _HorizontalFrame(x, jnp.linalg.cholesky(x), Spectrum.of(x))

    def retract(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.retract(frame.coordinates(u))

    def exp(self, x: Array, u: Array) -> Array:
        stretch = eye_like(x) + sym(lyapunov(Spectrum.of(x), sym(u)))
        inside = jnp.all(jnp.isfinite(jnp.linalg.cholesky(stretch)), (-2, -1), keepdims=True)
        return jnp.where(inside, sym(matmul(stretch, x, stretch)), jnp.nan)

    def log(self, x: Array, y: Array) -> Array:
        return self.frame(x).tangent(_offset(x, y))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self._sum(_offset(x, y) ** 2)


class _HorizontalFrame(Frame):
    """Coordinates are changes `S L` of the point's Cholesky factor L, with S symmetric."""

    factor: Array
    spectrum: Spectrum

    def project(self, m: Array) -> Array:
        return self.coordinates(self.tangent(m))

    def tangent(self, m: Array) -> Array:
        return 2 * sym(matmul(m, self.factor.mT))

    def coordinates(self, u: Array) -> Array:
        return matmul(lyapunov(self.spectrum, sym(u)), self.factor)

    def pull(self, euclidean: Array) -> Array:
        return 2 * matmul(sym(euclidean), self.factor)

    def bend(self, m: Array) -> Array:
        return matmul(m, m.mT)

    def retract(self, m: Array) -> Array:
        stretch = sym(solve_lower(self.factor, m.mT, transposed=True))
        moved = self.factor + m + matmul(stretch, m) / 2
        return sym(matmul(moved, moved.mT))

    def extent(self) -> Array:
        return self.factor


def _offset(x: Array, y: Array) -> Array:
    """From the factor of x to the nearest factor of y. The trace formula would cancel."""
    start, end = jnp.linalg.cholesky(x), jnp.linalg.cholesky(y)
    return matmul(end, polar(matmul(end.mT, start))) - start
