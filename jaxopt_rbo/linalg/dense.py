"""Array operations that geometry code shares, at full precision on every device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.meshes import may_be_sharded


def matmul(*factors: Array) -> Array:
    """Multiply left to right. Accelerators would round float32 to ten bits by default."""

    def multiply(a: Array, b: Array) -> Array:
        exact = functools.partial(jnp.matmul, precision="highest")
        if a.ndim == 1 or (b.ndim > 1 and b.shape[-1] > 1):
            return exact(a, b)
        return quick_on_cpu(exact, a, b)

    return functools.reduce(multiply, factors)


def quick_on_cpu(product: Callable[..., Array], a: Array, b: Array) -> Array:
    """A matrix-vector `product`, without its `precision` on a CPU.

    That is exact at any setting, but ten times slower at all but the default.
    """
    quick = functools.partial(product, precision=jax.lax.Precision.DEFAULT)
    return jax.lax.platform_dependent(a, b, cpu=quick, default=product)


def unfused(a: Array) -> Array:
    """`a`, computed by a kernel of its own.

    XLA on CPU compiles each distinct fusion anew, and repeats a fused transpose in each consumer.
    Cutting fusions at sums and projections leaves a few simple kernels that it compiles once.
    """
    return jax.lax.optimization_barrier(a)


def dot(a: Array, b: Array) -> Array:
    """The sum of the entrywise products."""
    if a.ndim > 1 and may_be_sharded():
        return jnp.sum(a * b)  # Flattening a matrix whose columns are sharded would gather it.
    return unfused(jnp.vdot(unfused(a), unfused(b), precision="highest"))


def row_dot(a: Array, b: Array) -> Array:
    """Dot products along the last axis, which is kept."""
    return unfused(jnp.sum(unfused(a) * unfused(b), axis=-1, keepdims=True))


def norm(a: Array) -> Array:
    """The Euclidean norm of all entries. A tiny float32 gradient must not square to zero."""
    if a.dtype == jnp.float64:
        return jnp.sqrt(dot(a, a))
    a = unfused(a)  # Else XLA may merge the division below with an earlier one, and underflow.
    total = jnp.maximum(jnp.sum(jnp.abs(a)), jnp.finfo(a.dtype).tiny)
    scaled = a / unfused(total)
    return total * jnp.sqrt(dot(scaled, scaled))


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is zero."""
    return numerator / jnp.where(denominator == 0, jnp.inf, denominator)


def beside(a: Array, other: Array) -> Array:
    """`a` with as many axes as `other`, for users who have turned implicit rank promotion off."""
    return jax.lax.broadcast_to_rank(a, other.ndim)


def safe_sqrt(squared: Array) -> Array:
    """The square root, with derivative zero in place of NaN at zero."""
    zero = squared == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


def sym(a: Array) -> Array:
    """The symmetric part of each matrix."""
    return (a + a.mT) / 2


def skew(a: Array) -> Array:
    """The skew-symmetric part of each matrix."""
    return (a - a.mT) / 2


def diagonal(a: Array) -> Array:
    """The diagonal of each matrix."""
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def eye_like(a: Array) -> Array:
    """An identity matrix for each matrix of `a`, as wide as that matrix."""
    size = a.shape[-1]
    return jnp.broadcast_to(jnp.eye(size, dtype=a.dtype), (*a.shape[:-2], size, size))


def solve_lower(factor: Array, b: Array, transposed: bool = False) -> Array:
    """Solve `factor @ x = b`, or with its transpose, for lower-triangular factors."""
    batch = jnp.broadcast_shapes(factor.shape[:-2], b.shape[:-2])
    dtype = jnp.result_type(factor, b)
    factor, b = (jnp.broadcast_to(a, (*batch, *a.shape[-2:])).astype(dtype) for a in (factor, b))
    return jax.lax.linalg.triangular_solve(
        factor, b, left_side=True, lower=True, transpose_a=transposed
    )


def noise(size: int, dtype: DTypeLike, seed: ArrayLike = 0) -> Array:
    """A fixed pseudo-random vector whose entries have magnitudes in [0.5, 1.5].

    An integer hash compiles to one small kernel, where `jax.random` takes a loop of them.
    """
    counter = jnp.arange(1, size + 1, dtype=jnp.uint32)
    bits = scramble(counter + jnp.uint32(seed) * jnp.uint32(0x9E3779B9), finish=False)
    uniform = bits.astype(dtype) * 2.0**-31 - 1
    return uniform + jnp.copysign(0.5, uniform)


def scramble(bits: Array, finish: bool = True) -> Array:
    """A hash of unsigned 32-bit integers. Without the `finish`, only its high bits are good."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16) if finish else bits


def as_real(value: ArrayLike, name: str) -> Array:
    """`as_inexact`, for what cannot be complex."""
    if jnp.iscomplexobj(array := as_inexact(value, name)):
        raise TypeError(f"{name} has dtype {array.dtype}, but must be real. Take .real or abs.")
    return array


def as_inexact(value: ArrayLike, name: str) -> Array:
    """`value` as an array of single or double precision. Lists and integers are converted."""
    on_host = not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    if on_host and isinstance(value, np.ndarray | np.generic | list | int):
        # JAX's own conversion wraps large integers, and can miss a change made in place.
        given = np.asarray(value)
        dtype = float if given.dtype.kind in "biu" else given.dtype
        value = given.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    array = inner = jnp.asarray(value)
    while isinstance(inner, jax.core.Tracer) and hasattr(inner, "batch_dim"):
        inner = inner.val
    if isinstance(inner, np.ndarray):
        array = jnp.copy(array)  # JAX 0.12 cannot hand a NumPy array under `vmap` to a custom rule.
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array.astype(float)
    if jnp.finfo(array.dtype).bits < 32:
        raise TypeError(
            f"{name} has dtype {array.dtype}; only single and double precision work. Cast it to "
            "float32; on a curved manifold M, take M.nearest(x)."
        )
    return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array


def is_half(value: Any) -> bool:
    return getattr(value, "dtype", None) in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


def widened(value: Any, name: str) -> Array:
    """`as_inexact`, which also takes half precision, to float32."""
    return as_inexact(value.astype(jnp.float32) if is_half(value) else value, name)
