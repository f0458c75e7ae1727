"""The matrix-similarity problem of Han et al. (arXiv:2402.03883), with its closed form.

Find the W on the Stiefel manifold that best aligns two data sets X and Y, under the SPD metric M
that the lower level fits to their covariances.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, DTypeLike, NDArray

import jaxopt_rbo as rbo

RIDGE = 0.01


def upper(w: Array, m: Array, x: Array, y: Array) -> Array:
    return -jnp.vdot(m, w @ (y.T @ x))


def lower(w: Array, m: Array, x: Array, y: Array) -> Array:
    b = w @ (y.T @ y) @ w.T + RIDGE * jnp.eye(len(w), dtype=w.dtype)
    return jnp.vdot(m, x.T @ x) + jnp.vdot(jnp.linalg.inv(m), b)


PROBLEM = rbo.Bilevel(upper, lower, x_manifold=rbo.Stiefel(), y_manifold=rbo.SPD())


def _on_rows(fn: Callable[..., Array]) -> Callable[..., Array]:
    def estimate(w: Array, m: Array, rows: Array, x: Array, y: Array) -> Array:
        scale = (len(x) / len(rows)) ** 0.5
        return fn(w, m, scale * x[rows], scale * y[rows])

    return estimate


BATCHED = rbo.Bilevel(_on_rows(upper), _on_rows(lower), rbo.Stiefel(), rbo.SPD())
"""The same problem, with an array of row numbers as its batch."""


class Instance(NamedTuple):
    w0: NDArray
    m0: NDArray
    x: NDArray
    y: NDArray


def make_instance(n: int, d: int, r: int, seed: int, dtype: DTypeLike = np.float64) -> Instance:
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(n, d)), rng.normal(size=(n, r))
    q, triangle = np.linalg.qr(rng.normal(size=(d, r)))
    w0 = q * np.sign(np.diag(triangle))
    arrays = (w0, np.eye(d), x / np.linalg.norm(x), y / np.linalg.norm(y))
    return Instance(*(a.astype(dtype) for a in arrays))


def true_grad_norm(w: ArrayLike, instance: Instance) -> float:
    return float(np.linalg.norm(true_gradient(w, instance)))


def true_gradient(w: ArrayLike, instance: Instance) -> NDArray:
    """The Riemannian gradient of `F(W) = upper(W, M*(W))`, in float64 NumPy.

    M* solves `M A M = B`, so with `R = A^(1/2)` it is `R^-1 (R B R)^(1/2) R^-1`.
    """
    w, x, y = (np.asarray(a, np.float64) for a in (w, instance.x, instance.y))
    if not np.all(np.isfinite(w)):
        return np.full_like(w, np.inf)
    values, vectors = np.linalg.eigh(x.T @ x)
    root = (vectors * np.sqrt(values)) @ vectors.T
    values, vectors = np.linalg.eigh(root @ (w @ y.T @ y @ w.T + RIDGE * np.eye(len(w))) @ root)
    roots, left, right = np.sqrt(values), np.linalg.solve(root, vectors), root @ vectors
    target = left.T @ (x.T @ y @ w.T + w @ y.T @ x) @ left
    in_b = right @ (target / (roots[:, None] + roots)) @ right.T
    euclidean = -(left * roots) @ left.T @ x.T @ y - in_b @ w @ y.T @ y
    return euclidean - w @ (w.T @ euclidean + euclidean.T @ w) / 2
