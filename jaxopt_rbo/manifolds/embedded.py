"""Manifolds whose metric is the ambient dot product."""

import abc

from jax import Array

from jaxopt_rbo.manifolds.base import Frame, Manifold


class EmbeddedManifold(Manifold):
    """A submanifold of a Euclidean space. Its tangent vectors are their own coordinates."""

    @abc.abstractmethod
    def bend(self, x: Array, u: Array) -> Array:
        """The quadratic term of the geodesic `x + u + bend(x, u) + O(u^3)`, for Hessians."""

    def frame(self, x: Array) -> Frame:
        return _ProjectingFrame(x, self)


class _ProjectingFrame(Frame):
    manifold: EmbeddedManifold

    def project(self, m: Array) -> Array:
        return self.manifold.project(self.point, m)

    def tangent(self, m: Array) -> Array:
        return m

    def coordinates(self, u: Array) -> Array:
        return u

    def pull(self, euclidean: Array) -> Array:
        return euclidean

    def bend(self, m: Array) -> Array:
        return self.manifold.bend(self.point, m)

    def retract(self, m: Array) -> Array:
        return self.manifold.retract(self.point, m)

    def extent(self) -> Array:
        return self.point
