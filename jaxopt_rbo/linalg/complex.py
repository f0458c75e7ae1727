"""Complex arrays as real ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_complex(value: Any) -> bool:
    """Whether a number, an array, or any entry of a list of them is."""
    return any(map(np.iscomplexobj, jax.tree.leaves(value)))


@jax.jit(inline=True)
def to_parts(z: Array) -> Array:
    """The real and the imaginary part, along a new last axis."""
    return jnp.stack([jnp.real(z), jnp.imag(z)], -1)


def real_entries(a: Array) -> Array:
    """A real array as it is, and the parts of a complex one."""
    return to_parts(a) if is_complex(a) else a


@jax.jit(inline=True)
def from_parts(parts: Array) -> Array:
    return jax.lax.complex(parts[..., 0], parts[..., 1])


def to_blocks(parts: Array) -> Array:
    """A complex matrix, given by its parts, with `[[a, b], [-b, a]]` in place of each `a + ib`.

    Products, adjoints, functions of Hermitian matrices, and the QR, polar and Cholesky factors of
    the complex matrix are those of this real one.
    """
    *batch, rows, columns, _ = parts.shape
    turned = jnp.stack([-parts[..., 1], parts[..., 0]], -1)
    return jnp.stack([parts, turned], -3).reshape(*batch, 2 * rows, 2 * columns)


def from_blocks(matrix: Array) -> Array:
    """The parts whose `to_blocks` is nearest to this matrix."""
    *batch, rows, columns = matrix.shape
    blocks = matrix.reshape(*batch, rows // 2, 2, columns // 2, 2)
    first, second = blocks[..., 0, :, :], blocks[..., 1, :, :]
    return (first + jnp.stack([second[..., 1], -second[..., 0]], -1)) / 2
