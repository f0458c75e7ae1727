"""Test functions for the natural-gradient and homotopy methods. Their data are arguments."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.datasets import load_breast_cancer


def rosenbrock(w: Array) -> Array:
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (w[:-1] - 1) ** 2) / len(w)


def dixon_price(w: Array) -> Array:
    chain = jnp.arange(2, len(w) + 1) * (2 * w[1:] ** 2 - w[:-1]) ** 2
    return ((w[0] - 1) ** 2 + chain.sum()) / len(w)


def spiked(w: Array, scales: Array, basis: Array, extra: Array) -> Array:
    """A diagonal quadratic with `extra` curvature in a few directions. It works on NumPy too."""
    return ((scales * w) ** 2).sum() + extra * (((scales * w) @ basis) ** 2).sum()


def troughed(w: Array, basis: Array, steepness: Array) -> Array:
    """A steep bowl that is flat in a few directions."""
    along = w @ basis
    return (along**2).sum() + steepness * ((w - basis @ along) ** 2).sum()


def ellipsoid(w: Array, root: Array) -> Array:
    return ((root @ w) ** 2).sum()


def logistic(w: Array, signed: Array) -> Array:
    """The negative log posterior of logistic regression with a standard normal prior."""
    return jnp.sum(jnp.logaddexp(0, -signed @ w)) + (w @ w + len(w) * jnp.log(2 * jnp.pi)) / 2


def orthonormal(size: int, columns: int, seed: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(size, columns)))[0]


def stiff_quadratic(size: int, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Arguments of `spiked`: scales over three decades, and three stiff directions."""
    scales = 10 ** np.random.default_rng(seed).uniform(-1.5, 1.5, size)
    return scales / 2**0.5, orthonormal(size, 3, seed), 1e4


def ellipsoid_root(size: int, condition: float, seed: int | None) -> np.ndarray:
    """The argument of `ellipsoid`; without a seed, its axes are the coordinates."""
    axes = np.eye(size) if seed is None else orthonormal(size, size, seed)
    return np.geomspace(1, condition**0.5, size)[:, None] * axes


def breast_cancer(standardised: bool) -> np.ndarray:
    """Wolberg, Street and Mangasarian's data (CC BY 4.0), with an intercept, times the labels."""
    features, labels = load_breast_cancer(return_X_y=True)
    if standardised:
        features = (features - features.mean(0)) / features.std(0)
    return np.column_stack([features, np.ones(len(labels))]) * (2 * labels[:, None] - 1)


def ackley(z: Array) -> Array:
    xp = z.__array_namespace__()
    ripples = xp.exp(xp.mean(xp.cos(2 * np.pi * z)))
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt(xp.mean(z**2))) - ripples


def rastrigin(z: Array, t: Array | float = 0.0) -> Array:
    """With t, its Gaussian smoothing."""
    xp = z.__array_namespace__()
    return xp.sum(z**2 + t**2 + 10 - 10 * xp.exp(-2 * np.pi**2 * t**2) * xp.cos(2 * np.pi * z))


def griewank(z: Array, t: Array | float = 0.0) -> Array:
    """With t, its Gaussian smoothing."""
    xp = z.__array_namespace__()
    i = xp.arange(1, len(z) + 1, dtype=z.dtype)
    ripples = xp.prod(xp.exp(-(t**2) / (2 * i)) * xp.cos(z / xp.sqrt(i)))
    return 1 + (z @ z + len(z) * t**2) / 4000 - ripples


def smooth_rosenbrock(w: Array, t: Array | float = 0.0) -> Array:
    x, y = w
    return 2 * rosenbrock(w) + t**2 * (600 * x**2 - 200 * y + 101) + 300 * t**4


def himmelblau(w: Array, t: Array | float = 0.0) -> Array:
    x, y = w
    plain = (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2
    return plain + t**2 * (6 * x**2 + 6 * y**2 + 2 * x + 2 * y - 34) + 6 * t**4


def narrow_well(w: Array) -> Array:
    x, y = w
    return jnp.where(x >= 0, x**2, x**2 / 50) - 150 * 1.1 ** -((x - 10) ** 2 + y**2)


RUGGED = {"Ackley": (ackley, 32.768), "Rastrigin": (rastrigin, 5.12), "Griewank": (griewank, 600.0)}
"""Each with the half-width of its usual box."""


def placed(x: Array, fn: Callable[[Array], Array], rotation: Array, shift: Array) -> Array:
    return fn(rotation @ (x - shift))


def rugged_instance(name: str, size: int, seed: int) -> tuple[np.ndarray, tuple[Any, ...], float]:
    """A start in the box, the arguments of `placed`, and the box's half-width."""
    (fn, half), rng = RUGGED[name], np.random.default_rng([size, seed])
    shift, start = rng.uniform(-half / 2, half / 2, size), rng.uniform(-half, half, size)
    return start, (fn, orthonormal(size, size, seed), shift), half
