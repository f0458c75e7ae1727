"""Even functions of a length, taken from its square so that they are smooth at zero."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.linalg.dense import eye_like, matmul

_TERMS = 8
_COSH = [1 / math.factorial(2 * k) for k in range(_TERMS)]
_SINH = [1 / math.factorial(2 * k + 1) for k in range(_TERMS)]
_ARCSIN = [math.comb(2 * k, k) / (4**k * (2 * k + 1)) for k in range(_TERMS)]


def cos(squared: Array) -> Array:
    return _even(_COSH, -1, squared, jnp.cos)


def cosh(squared: Array) -> Array:
    return _even(_COSH, 1, squared, jnp.cosh)


def sin_ratio(squared: Array) -> Array:
    """sin(t) / t."""
    return _even(_SINH, -1, squared, lambda t: jnp.sin(t) / t)


def sinh_ratio(squared: Array) -> Array:
    """sinh(t) / t."""
    return _even(_SINH, 1, squared, lambda t: jnp.sinh(t) / t)


def tanh_ratio(squared: Array) -> Array:
    """tanh(t) / t."""
    small = jnp.minimum(squared, 0.1)
    near = _series(_SINH, small) / _series(_COSH, small)
    root = jnp.sqrt(jnp.maximum(squared, 0.01))
    return jnp.where(squared < 0.05, near, jnp.tanh(root) / root)


def arcsinh_ratio(squared: Array) -> Array:
    """arcsinh(t) / t."""
    return _even(_ARCSIN, -1, squared, lambda t: jnp.arcsinh(t) / t)


def arcsin_ratio(squared: Array, cosine: Array) -> Array:
    """arcsin(t) / t. The cosine keeps the digits that t loses near 1."""
    return _even(_ARCSIN, 1, squared, lambda t: jnp.arctan2(t, cosine) / t)


def angle_over_sine(cosine: Array) -> Array:
    """The matrix function `theta / sin(theta)` of a symmetric `cos(theta)` with no negative part.

    A Chebyshev series needs no eigenvectors, so it has all derivatives where angles repeat.
    """
    degree = 24 if cosine.dtype == jnp.float64 else 12
    series = np.polynomial.Chebyshev.interpolate(
        lambda c: 1 / np.sinc(np.arccos(c) / np.pi), degree, domain=[0, 1]
    )
    identity = eye_like(cosine)
    argument = 2 * cosine - identity

    def clenshaw(terms: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
        return (weight * identity + 2 * matmul(argument, terms[0]) - terms[1], terms[0]), None

    weights = jnp.asarray(series.coef[::-1], cosine.dtype)
    (last, previous), _ = jax.lax.scan(clenshaw, (0 * identity, 0 * identity), weights)
    return last - matmul(argument, previous)


def _even(
    series: list[float], sign: int, squared: Array, formula: Callable[[Array], Array]
) -> Array:
    small = squared < 0.0075
    near = _series(series, sign * jnp.where(small, squared, 0))
    return jnp.where(small, near, formula(jnp.sqrt(jnp.where(small, 0.25, squared))))


def _series(coefficients: list[float], argument: Array) -> Array:
    total = jnp.zeros_like(argument)
    for coefficient in reversed(coefficients):
        total = total * argument + coefficient
    return total
