"""Test functions for the natural-gradient and homotopy methods. Their data are arguments."""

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
