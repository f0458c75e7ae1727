"""Functions of symmetric and Hermitian matrices.

All act on the last two axes, use the Hermitian part of their input, and have right derivatives of
every order, in forward and reverse mode, also where eigenvalues repeat. A matrix outside a
function's domain gives NaN.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.complex import from_blocks, from_parts, is_complex, to_blocks, to_parts
from jaxopt_rbo.linalg.dense import as_inexact, eye_like, sym
from jaxopt_rbo.linalg.frechet import Spectrum
from jaxopt_rbo.linalg.scalar_functions import Exp, Floor, InverseSqrt, Log, ScalarFunction, Sqrt


def logm(a: ArrayLike) -> Array:
    """The logarithm of a positive-definite matrix."""
    return _as_if_real(functools.partial(_apply, Log()), a)


def expm(a: ArrayLike) -> Array:
    """The exponential of a symmetric matrix."""
    return _as_if_real(functools.partial(_apply, Exp()), a)


def sqrtm(a: ArrayLike) -> Array:
    """The positive-definite square root of a positive-definite matrix."""
    return _as_if_real(functools.partial(_apply, Sqrt()), a)


def invsqrtm(a: ArrayLike) -> Array:
    """The inverse of `sqrtm(a)`."""
    return _as_if_real(functools.partial(_apply, InverseSqrt()), a)


def powm(a: ArrayLike, power: ArrayLike) -> Array:
    """A real power of a positive-definite matrix, differentiable in `power` too.

    A Python integer as `power` works for any symmetric matrix.
    """

    def raised(a: Array) -> Array:
        if isinstance(power, int):
            with jax.default_matmul_precision("highest"):
                return jnp.linalg.matrix_power(sym(a), power)
        return _power(a, _scalar(power, "power", a))

    return _as_if_real(raised, a)


def clip_eigenvalues(
    a: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None
) -> Array:
    """The nearest symmetric matrix with eigenvalues in [min, max]; differentiable in the bounds."""

    def clipped(a: Array) -> Array:
        low = None if min is None else _scalar(min, "min", a)
        return _clip(a, low, None if max is None else _scalar(max, "max", a))

    return _as_if_real(clipped, a)


@jax.jit
def _apply(fn: ScalarFunction, a: Array) -> Array:
    return Spectrum.of(a).map(fn).matrix


@jax.jit
def _power(a: Array, power: Array) -> Array:
    return Spectrum.of(a).map(Log()).scale(power).map(Exp()).matrix


@jax.jit
def _clip(a: Array, low: Array | None, high: Array | None) -> Array:
    spectrum = Spectrum.of(a)
    if low is not None:
        spectrum = _floor(spectrum, low)
    if high is not None:
        spectrum = _floor(spectrum.scale(-1.0), -high).scale(-1.0)
    return spectrum.matrix


def _floor(spectrum: Spectrum, threshold: Array) -> Spectrum:
    # Moving the threshold equals moving the matrix the other way and then moving the result back.
    frozen = jax.lax.stop_gradient(threshold)
    shift = jnp.where(jnp.isinf(frozen), 0, threshold - frozen) * eye_like(spectrum.matrix)
    floored = spectrum._replace(matrix=spectrum.matrix - shift).map(Floor(frozen))
    return floored._replace(matrix=floored.matrix + shift)


def _as_if_real(fn: Callable[[Array], Array], a: ArrayLike) -> Array:
    a = as_inexact(a, "a")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must hold square matrices on its last two axes, got shape {a.shape}.")
    return from_parts(from_blocks(fn(to_blocks(to_parts(a))))) if is_complex(a) else fn(a)


def _scalar(value: ArrayLike, name: str, like: Array) -> Array:
    value = jnp.asarray(value, like.dtype)
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}. Use jax.vmap.")
    return value
