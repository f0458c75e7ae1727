"""Matrices with orthonormal columns or rows."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import eye_like, matmul, sym, unfused
from jaxopt_rbo.linalg.factorisations import polar, q_factor, qr
from jaxopt_rbo.manifolds.base import Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.realified import Realified, parts_in


def by_columns(method: Callable[..., Array]) -> Callable[..., Array]:
    """Extend a method that is written for orthonormal columns to orthonormal rows."""

    @functools.wraps(method)
    def extended(self: Stiefel, x: Array, *others: Array, **named: Array) -> Array:
        if x.shape[-2] >= x.shape[-1]:
            return method(self, x, *others, **named)
        others, named = jax.tree.map(jnp.matrix_transpose, (others, named))
        return method(self, x.mT, *others, **named).mT

    return extended


class Stiefel(EmbeddedManifold):
    """Matrices with orthonormal columns, or if they are wide, rows; under the embedded metric.

    The retraction is the Q factor and `transport` projects. `log` and `dist` have no closed form,
    and raise. Square complex points are the unitary matrices. Square real ones have two components,
    of determinant 1 and -1, and a run stays in that of its start.
    """

    ndim = 2
    requirement = "its columns must be orthonormal, or its rows if it is wider than it is tall"

    def contains(self, x: Array) -> Array:
        x = x.mT if x.shape[-2] < x.shape[-1] else x
        error = jnp.abs(matmul(x.mT, x) - eye_like(x))
        return jnp.all(error <= membership_tolerance(x), axis=(-2, -1))

    @by_columns
    def nearest(self, x: Array) -> Array:
        q, r = qr(x)
        return matmul(q, polar(r))

    @by_columns
    def project(self, x: Array, u: Array) -> Array:
        u = unfused(u)
        return u - unfused(matmul(x, sym(unfused(matmul(x.mT, u)))))

    @by_columns
    def bend(self, x: Array, u: Array) -> Array:
        return -matmul(x, matmul(u.mT, u)) / 2

    @by_columns
    def retract(self, x: Array, u: Array) -> Array:
        return q_factor(x + u, full_rank=True)

    @by_columns
    def exp(self, x: Array, u: Array) -> Array:
        # Edelman, Arias and Smith (1998), section 2.2.2; the Q factor only removes rounding.
        x, u = jnp.broadcast_arrays(x, u)
        spin = matmul(x.mT, u)
        generator = jnp.block([[spin, -matmul(u.mT, u)], [eye_like(spin), spin]])
        with jax.default_matmul_precision("highest"):
            flow, unspin = jax.scipy.linalg.expm(generator), jax.scipy.linalg.expm(-spin)
        return q_factor(matmul(jnp.concatenate([x, u], -1), flow[..., : x.shape[-1]], unspin))

    def in_parts(self) -> Manifold:
        return Realified(self)

    def dimension(self, shape: Shape, dtype: DTypeLike = float) -> int:
        p, n = sorted(shape[-2:])
        return math.prod(shape[:-2]) * (parts_in(dtype) * (n * p - p * (p - 1) // 2) - p)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        return self._from_normal(jax.random.normal(key, shape, dtype))

    @by_columns
    def _from_normal(self, draws: Array) -> Array:
        return q_factor(draws)
