"""Rigid motions in two and three dimensions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.dense import as_real, beside, eye_like, matmul, skew
from jaxopt_rbo.manifolds import angles
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape, membership_tolerance
from jaxopt_rbo.manifolds.special_orthogonal import SpecialOrthogonal


class SpecialEuclidean(Manifold):
    """Poses in the plane or in space, as homogeneous matrices `[[R, t], [0, 1]]`.

    The metric is the ambient one, so a geodesic turns R at a steady rate and moves t along a
    straight line. The retraction is `exp`, and `transport` keeps the turn in the body's own axes.
    All operations are smooth at the identity. At a half turn, `log` gives either shortest path.
    """

    ndim = 2
    requirement = "it must be [[R, t], [0, 1]], with R orthogonal and of determinant 1"

    def check_shape(self, shape: Shape, name: str) -> None:
        if tuple(shape[-2:]) not in ((3, 3), (4, 4)):
            raise ValueError(
                f"{name} has shape {shape}, but a point on SpecialEuclidean is 3 x 3 in the plane, "
                "and 4 x 4 in space."
            )

    def frame(self, x: Array) -> Frame:
        return _BodyFrame(x)

    def contains(self, x: Array) -> Array:
        last_row = jnp.abs(x - eye_like(x))[..., -1, :] <= membership_tolerance(x)
        is_finite = jnp.isfinite(_shift(x)).all((-2, -1))
        return SpecialOrthogonal().contains(_turn(x)) & last_row.all(-1) & is_finite

    def nearest(self, x: Array) -> Array:
        return _pose(SpecialOrthogonal().nearest(_turn(x)), _shift(x))

    def project(self, x: Array, u: Array) -> Array:
        return self.transport(x, x, u)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return _velocity(matmul(_turn(y), _spin(x, u)), _shift(u))

    def retract(self, x: Array, u: Array) -> Array:
        return _moved(x, _spin(x, u), _shift(u))

    def exp(self, x: Array, u: Array) -> Array:
        return self.retract(x, u)

    def log(self, x: Array, y: Array) -> Array:
        spin = _cross_matrix(_rotation_vector(matmul(_turn(x).mT, _turn(y))))
        return _velocity(matmul(_turn(x), spin), _shift(y - x))

    def squared_dist(self, x: Array, y: Array) -> Array:
        angle = _rotation_vector(matmul(_turn(x).mT, _turn(y)))
        return 2 * jnp.sum(angle**2, -1) + self._sum(_shift(y - x) ** 2)

    def relative(self, x: Array, y: Array) -> Array:
        """`inv(x) @ y`: the pose y as seen from x."""
        back = _turn(x).mT
        return _pose(matmul(back, _turn(y)), matmul(back, _shift(y - x)))

    def to_vector(self, x: Array) -> Array:
        """The translation, then the angle in the plane or the rotation vector in space."""
        return jnp.concatenate([_shift(x)[..., 0], _rotation_vector(_turn(x))], -1)

    def from_vector(self, vector: ArrayLike) -> Array:
        """The inverse of `to_vector`, for 3 or 6 entries along the last axis."""
        vector = as_real(vector, "vector")
        if vector.shape[-1:] not in ((3,), (6,)):
            raise ValueError(f"vector must end in an axis of 3 or 6, got shape {vector.shape}.")
        shift, angle = jnp.split(vector, [vector.shape[-1] // 3 + 1], -1)
        return _pose(_rodrigues(_cross_matrix(angle)), shift[..., None])

    def dimension(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * (shape[-1] - 1) // 2

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        (*batch, size, _), keys = shape, jax.random.split(key)
        turn = SpecialOrthogonal().random_point(keys[0], (*batch, size - 1, size - 1), dtype)
        return _pose(turn, jax.random.normal(keys[1], (*batch, size - 1, 1), dtype))


class _BodyFrame(Frame):
    """The turn about the body's own axes lies below the diagonal, and the shift in the last column.

    All other coordinates are zero, so projecting takes no product.
    """

    def project(self, m: Array) -> Array:
        return _velocity(jnp.tril(_turn(m), -1), _shift(m))

    def tangent(self, m: Array) -> Array:
        return _velocity(matmul(_turn(self.point), self._spin(m)), _shift(m))

    def coordinates(self, u: Array) -> Array:
        return _velocity(2**0.5 * jnp.tril(_spin(self.point, u), -1), _shift(u))

    def pull(self, euclidean: Array) -> Array:
        return self.coordinates(euclidean)

    def bend(self, m: Array) -> Array:
        turn = matmul(_turn(self.tangent(m)), self._spin(m)) / 2
        return _velocity(turn, jnp.zeros_like(_shift(m)))

    def retract(self, m: Array) -> Array:
        return _moved(self.point, self._spin(m), _shift(m))

    def extent(self) -> Array:
        return _velocity(jnp.tril(jnp.ones_like(_turn(self.point)), -1), _shift(self.point))

    def _spin(self, m: Array) -> Array:
        return 2**0.5 * skew(jnp.tril(_turn(m), -1))


def _turn(a: Array) -> Array:
    return a[..., :-1, :-1]


def _shift(a: Array) -> Array:
    return a[..., :-1, -1:]


def _velocity(turn: Array, shift: Array) -> Array:
    """`[[turn, shift], [0, 0]]`."""
    top = jnp.concatenate([turn, jnp.broadcast_to(shift, (*turn.shape[:-1], 1))], -1)
    return jnp.concatenate([top, jnp.zeros_like(top[..., :1, :])], -2)


def _pose(turn: Array, shift: Array) -> Array:
    matrix = _velocity(turn, shift)
    corner = np.diag(np.arange(matrix.shape[-1]) == turn.shape[-1]).astype(matrix.dtype)
    return matrix + beside(jnp.asarray(corner), matrix)


def _spin(x: Array, u: Array) -> Array:
    return skew(matmul(_turn(x).mT, _turn(u)))


def _moved(x: Array, spin: Array, shift: Array) -> Array:
    turn = matmul(_turn(x), _rodrigues(spin))
    # A Newton step towards the polar factor keeps rounding from adding up.
    turn = matmul(turn, 3 * eye_like(turn) - matmul(turn.mT, turn)) / 2
    return _pose(turn, _shift(x) + shift)


def _rodrigues(spin: Array) -> Array:
    """The exponential of a skew matrix of size 2 or 3."""
    squared = jnp.sum(spin**2, (-2, -1), keepdims=True) / 2
    second = angles.sin_ratio(squared / 4) ** 2 / 2 * matmul(spin, spin)
    return eye_like(spin) + angles.sin_ratio(squared) * spin + second


def _cross_matrix(angle: Array) -> Array:
    """The skew matrix of an angle or of a rotation vector."""
    zero = jnp.zeros_like(angle[..., 0])
    if angle.shape[-1] == 1:
        rows = [[zero, -angle[..., 0]], [angle[..., 0], zero]]
    else:
        a, b, c = jnp.unstack(angle, axis=-1)
        rows = [[zero, -c, b], [c, zero, -a], [-b, a, zero]]
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2)


def _rotation_vector(turn: Array) -> Array:
    """By Shepperd's quaternion (1978), which keeps its digits at every angle."""
    if turn.shape[-1] == 2:
        sine, cosine = turn[..., 1, 0] - turn[..., 0, 1], turn[..., 0, 0] + turn[..., 1, 1]
        return jnp.arctan2(sine, cosine)[..., None]
    trace = jnp.trace(turn, axis1=-2, axis2=-1)[..., None]
    axis = jnp.stack([turn[..., j, i] - turn[..., i, j] for i, j in ((1, 2), (2, 0), (0, 1))], -1)
    # Each row is a multiple of the quaternion. The one with the greatest pivot is the sharpest.
    block = turn + turn.mT + (1 - trace[..., None]) * eye_like(turn)
    best, pivot = jnp.concatenate([1 + trace, axis], -1), 1 + trace
    for k in range(3):
        row = jnp.concatenate([axis[..., k, None], block[..., k, :]], -1)
        is_better = row[..., k + 1, None] > pivot
        best, pivot = jnp.where(is_better, row, best), jnp.maximum(row[..., k + 1, None], pivot)
    length = jnp.sqrt(jnp.sum(best**2, -1, keepdims=True))
    cosine, sine = jnp.split(best / jnp.where(best[..., :1] < 0, -length, length), [1], -1)
    return 2 * angles.arcsin_ratio(jnp.sum(sine**2, -1, keepdims=True), cosine) * sine
