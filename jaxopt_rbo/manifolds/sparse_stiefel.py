"""Matrices with orthonormal columns in which some entries are held at zero.

Normal vectors are `x S`, for a symmetric S. Unlike a sphere's, they are not zero where x is, so S
comes from a linear system on the free entries (Chen, Ma, So and Zhang, arXiv:1811.00980). Columns
without a common entry are orthogonal whatever S is, which makes that system singular.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.linalg.curvature import inverse_factor
from jaxopt_rbo.linalg.dense import eye_like, matmul

MAX_COLUMNS = 32
"""The system has an unknown for each pair of columns."""


def normal_factor(x: Array, free: Array) -> Array:
    """W, with `W^T W` the inverse of the map from S to the symmetric part of `x^T (free * x S)`."""
    x, free = _tall(x), _tall(free).astype(x.dtype)
    grams = jnp.einsum("...ni,...nj,...nk->...jik", x, free, x, precision="highest")

    def image(s: Array) -> Array:
        return _packed(jnp.einsum("...jik,kj->...ij", grams, _symmetric(s), precision="highest"))

    size = x.shape[-1] * (x.shape[-1] + 1) // 2
    matrix = jax.vmap(image, out_axes=-1)(jnp.eye(size, dtype=x.dtype))
    matrix += 16 * float(jnp.finfo(x.dtype).eps) * eye_like(matrix)
    return jnp.vectorize(inverse_factor, signature="(n,n)->(n,n)")(matrix)


def normal_part(x: Array, free: Array, factor: Array, m: Array) -> Array:
    """The normal vector that is nearest to m on the free entries."""

    def nearest(m: Array) -> Array:
        return _normal(x, factor, matmul(_tall(x).mT, _tall(jnp.where(free, m, 0))))

    # A second round removes what the shift of the system has left.
    first = nearest(m)
    return first + nearest(m - first)


def defect(x: Array) -> Array:
    """How far the columns are from orthonormal."""
    return matmul(_tall(x).mT, _tall(x)) - eye_like(_tall(x))


def correction(x: Array) -> Array:
    """A Gauss-Newton step towards orthonormal columns, on the entries that are not zero."""
    return jnp.where(x != 0, _normal(x, normal_factor(x, x != 0), -defect(x) / 2), 0)


def _normal(x: Array, factor: Array, target: Array) -> Array:
    s = matmul(factor.mT, matmul(factor, _packed(target)[..., None]))[..., 0]
    normal = matmul(_tall(x), _symmetric(s))
    return normal.mT if x.shape[-2] < x.shape[-1] else normal


def _tall(a: Array) -> Array:
    return a.mT if a.shape[-2] < a.shape[-1] else a


def _packed(a: Array) -> Array:
    """The symmetric part of each matrix, in an orthonormal basis."""
    rows, columns = np.triu_indices(a.shape[-1])
    both = a[..., rows, columns] + a[..., columns, rows]
    return both * np.broadcast_to(np.where(rows == columns, 0.5, 0.5**0.5), both.shape).astype(
        a.dtype
    )


def _symmetric(s: Array) -> Array:
    """The transpose of `_packed`."""
    size = int((2 * s.shape[-1]) ** 0.5)
    like = jnp.zeros_like(s, shape=(*s.shape[:-1], size, size))
    return jax.linear_transpose(_packed, like)(s)[0]
