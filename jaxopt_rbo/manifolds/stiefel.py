"""Matrices with orthonormal columns."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import eye_like, matmul, sym, unfused
from jaxopt_rbo.linalg.factorisations import q_factor
from jaxopt_rbo.manifolds.base import Shape, membership_tolerance
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold


class Stiefel(EmbeddedManifold):
    """n x p matrices with orthonormal columns, under the embedded metric.

    The retraction is the Q factor and `transport` projects. `log` and `dist` have no closed form,
    and raise.
    """

    ndim = 2
    requirement = "its columns must be orthonormal (take jnp.linalg.qr(x)[0])"

    def check_shape(self, shape: Shape, name: str) -> None:
        super().check_shape(shape, name)
        if shape[-2] < shape[-1]:
            raise ValueError(
                f"{name} has shape {shape}, but a point on {type(self).__name__} has at least as "
                "many rows as columns. Transpose it."
            )

    def contains(self, x: Array) -> Array:
        error = jnp.abs(matmul(x.mT, x) - eye_like(x))
        return jnp.all(error <= membership_tolerance(x), axis=(-2, -1))

    def project(self, x: Array, u: Array) -> Array:
        u = unfused(u)
        return u - unfused(matmul(x, sym(unfused(matmul(x.mT, u)))))

    def bend(self, x: Array, u: Array) -> Array:
        return -matmul(x, matmul(u.mT, u)) / 2

    def retract(self, x: Array, u: Array) -> Array:
        return q_factor(x + u)

    def exp(self, x: Array, u: Array) -> Array:
        # Edelman, Arias and Smith (1998), section 2.2.2; the Q factor only removes rounding.
        x, u = jnp.broadcast_arrays(x, u)
        spin = matmul(x.mT, u)
        generator = jnp.block([[spin, -matmul(u.mT, u)], [eye_like(spin), spin]])
        with jax.default_matmul_precision("highest"):
            flow, unspin = jax.scipy.linalg.expm(generator), jax.scipy.linalg.expm(-spin)
        return q_factor(matmul(jnp.concatenate([x, u], -1), flow[..., : x.shape[-1]], unspin))

    def dimension(self, shape: Shape) -> int:
        *batch, n, p = shape
        return math.prod(batch) * (n * p - p * (p + 1) // 2)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        return q_factor(jax.random.normal(key, shape, dtype))
