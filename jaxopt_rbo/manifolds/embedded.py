"""Manifolds whose metric is the ambient dot product, or that product with weights."""

import abc

from jax import Array

from jaxopt_rbo.manifolds.base import Frame, Manifold


class EmbeddedManifold(Manifold):
    """A submanifold of a Euclidean space. Its tangent vectors are their own coordinates.

    Override `scale` for the metric `sum(u v / scale(x)^2)`, in which `project` is orthogonal.
    """

    @abc.abstractmethod
    def bend(self, x: Array, u: Array) -> Array:
        """The quadratic term of the geodesic `x + u + bend(x, u) + O(u^3)`, for Hessians."""

    def scale(self, x: Array) -> Array | None:
        """How much each entry changes over a unit length; None for 1."""
        return None

    def extent(self, x: Array) -> Array:
        """Coordinates as large as the point itself."""
        return x

    def frame(self, x: Array) -> Frame:
        return _ProjectingFrame(x, self, self.scale(x))


class _ProjectingFrame(Frame):
    manifold: EmbeddedManifold
    scale: Array | None

    def project(self, m: Array) -> Array:
        return self.coordinates(self.manifold.project(self.point, self.tangent(m)))

    def tangent(self, m: Array) -> Array:
        return m if self.scale is None else self.scale * m

    def coordinates(self, u: Array) -> Array:
        return u if self.scale is None else u / self.scale

    def pull(self, euclidean: Array) -> Array:
        return self.tangent(euclidean)

    def bend(self, m: Array) -> Array:
        return self.manifold.bend(self.point, self.tangent(m))

    def retract(self, m: Array) -> Array:
        return self.manifold.retract(self.point, self.tangent(m))

    def extent(self) -> Array:
        return self.manifold.extent(self.point)
