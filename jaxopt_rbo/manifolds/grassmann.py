"""Subspaces."""

import math

from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import matmul, sym, unfused
from jaxopt_rbo.linalg.factorisations import polar
from jaxopt_rbo.manifolds.angles import angle_over_sine
from jaxopt_rbo.manifolds.base import Shape
from jaxopt_rbo.manifolds.realified import parts_in
from jaxopt_rbo.manifolds.stiefel import Stiefel, by_columns


class Grassmann(Stiefel):
    """p-dimensional subspaces of n-space, each given by an orthonormal basis: n x p, or p x n.

    An objective must depend on the subspace alone: `f(x @ q) == f(x)` for any orthogonal or
    unitary q. The distance is the norm of the principal angles. Where one is a right angle, several
    shortest paths exist and `log` gives one of them. The retraction is the Q factor and `transport`
    projects.
    """

    @by_columns
    def project(self, x: Array, u: Array) -> Array:
        u = unfused(u)
        return u - unfused(matmul(x, matmul(x.mT, u)))

    @by_columns
    def log(self, x: Array, y: Array) -> Array:
        overlap = matmul(y.mT, x)
        alignment = polar(overlap)
        cosine = sym(matmul(overlap.mT, alignment))
        sine = self.project(x, matmul(y, alignment) - x)
        return matmul(sine, angle_over_sine(cosine))

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self._sum(self.log(x, y) ** 2)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        p, n = sorted(shape[-2:])
        return math.prod(shape[:-2]) * parts_in(dtype) * (n - p) * p
