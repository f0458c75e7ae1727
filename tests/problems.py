"""Bilevel problems, each with its exact hypergradient written in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special

import jaxopt_rbo as rbo


class Case(NamedTuple):
    problem: rbo.Bilevel
    x0: np.ndarray
    y0: np.ndarray
    data: tuple
    exact: Callable
    """(x, *data) -> the Riemannian hypergradient."""

    def arguments(self, dtype=np.float64, f_scale=1.0, g_scale=1.0):
        cast = [np.asarray(a, dtype) for a in (self.x0, self.y0, f_scale, g_scale, *self.data)]
        return self.problem, cast[0], cast[1], tuple(cast[2:])

    def true_gradient(self, x, dtype=np.float64):
        data = (np.asarray(a, dtype).astype(float) for a in self.data)
        return self.exact(np.asarray(x, float), *data)

    def true_norm(self, x, dtype=np.float64):
        return np.linalg.norm(self.true_gradient(x, dtype))


def scalable(upper, lower, x_manifold=None, y_manifold=None):
    """The problem with two leading args that multiply f and g."""
    return rbo.Bilevel(
        lambda x, y, a, b, *data: a * upper(x, y, *data),
        lambda x, y, a, b, *data: b * lower(x, y, *data),
        x_manifold,
        y_manifold,
    )


def sym(a):
    return (a + a.T) / 2


def power(a, p):
    w, u = np.linalg.eigh(a)
    return (u * w**p) @ u.T


def _similarity_lower(w, m, x, y):
    b = w @ (y.T @ y) @ w.T + 0.01 * jnp.eye(len(w), dtype=w.dtype)
    return jnp.vdot(m, x.T @ x) + jnp.vdot(jnp.linalg.inv(m), b)


SIMILARITY = scalable(
    lambda w, m, x, y: -jnp.trace(m @ (x.T @ y) @ w.T), _similarity_lower, rbo.Stiefel(), rbo.SPD()
)


def similarity_solution(w, x, y):
    root = power(x.T @ x, 0.5)
    b = w @ y.T @ y @ w.T + 0.01 * np.eye(len(w))
    inverse = np.linalg.inv(root)
    return inverse @ power(root @ b @ root, 0.5) @ inverse


def similarity(n=100, d=10, r=4, seed=0):
    def exact(w, x, y):
        m, c = similarity_solution(w, x, y), x.T @ y
        # M A M = B, so the adjoint Z solves A M Z + Z M A = df/dM.
        z = scipy.linalg.solve_continuous_lyapunov(x.T @ x @ m, -sym(c @ w.T))
        euclidean = -m @ c + 2 * z @ w @ y.T @ y
        return euclidean - w @ sym(w.T @ euclidean)

    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(n, d)), rng.normal(size=(n, r))
    q, triangle = np.linalg.qr(rng.normal(size=(d, r)))
    w = q * np.sign(np.diag(triangle))
    return Case(SIMILARITY, w, np.eye(d), (x / np.linalg.norm(x), y / np.linalg.norm(y)), exact)


RIDGE = scalable(
    lambda x, y, a, b, c, d: jnp.mean((c @ y - d) ** 2) / 2,
    lambda x, y, a, b, c, d: jnp.mean((a @ y - b) ** 2) / 2 + jnp.sum(jnp.exp(x) * y**2) / 2,
)


def ridge(features=20, condition=1e6, rotated=True, seed=0):
    """One log-penalty a feature; the lower Hessian starts with about this condition number."""

    def exact(x, a, b, c, d):
        factor = scipy.linalg.cho_factor(a.T @ a / len(a) + np.diag(np.exp(x)))
        x, a, b, c, d = (z.astype(np.longdouble) for z in (x, a, b, c, d))

        def solve(rhs):
            """Refined in extended precision, so that the judge is more exact than the judged."""
            z = np.zeros_like(rhs)
            for _ in range(3):
                residual = rhs - a.T @ (a @ z) / len(a) - np.exp(x) * z
                z += scipy.linalg.cho_solve(factor, residual.astype(float))
            return z

        y = solve(a.T @ b / len(a))
        return (-np.exp(x) * y * solve(c.T @ (c @ y - d) / len(c))).astype(float)

    rng = np.random.default_rng(seed)
    mixing = np.diag(np.geomspace(condition**0.5, 1, features))
    if rotated:
        mixing = mixing @ np.linalg.qr(rng.normal(size=(features, features)))[0]
    truth = np.linalg.solve(mixing, rng.normal(size=features) * (rng.random(features) < 0.6))
    a, c = rng.normal(size=(2, 3 * features, features)) @ mixing
    b, d = (z @ truth + rng.normal(size=len(z)) for z in (a, c))
    return Case(RIDGE, np.full(features, -1.0), np.zeros(features), (a, b, c, d), exact)


def _logistic(y, a, b):
    return jax.nn.softplus(-b * (a @ y))


REWEIGHTING = scalable(
    lambda x, y, a, b, c, d: jnp.mean(_logistic(y, c, d)),
    lambda x, y, a, b, c, d: jnp.mean(jax.nn.sigmoid(x) * _logistic(y, a, b)) + 0.005 * y @ y,
)


def reweighting(rows=100, features=10, seed=0):
    """One weight for each training row; three labels in ten are flipped."""

    def exact(x, a, b, c, d):
        weight, y = scipy.special.expit(x), np.zeros(a.shape[1])
        for damping in [0.5] * 20 + [1.0] * 10:
            miss = scipy.special.expit(-b * (a @ y))
            hessian = (a.T * weight * miss * (1 - miss)) @ a / len(a) + 0.01 * np.eye(len(y))
            y -= damping * np.linalg.solve(hessian, 0.01 * y - a.T @ (weight * miss * b) / len(a))
        v = np.linalg.solve(hessian, -c.T @ (scipy.special.expit(-d * (c @ y)) * d) / len(c))
        return weight * (1 - weight) * miss * b * (a @ v) / len(a)

    rng = np.random.default_rng(seed)
    truth, (a, c) = rng.normal(size=features), rng.normal(size=(2, rows, features))
    b, d = (np.sign(z @ truth + rng.normal(size=rows)) for z in (a, c))
    b = b * np.where(rng.random(rows) < 0.3, -1, 1)
    return Case(REWEIGHTING, np.zeros(rows), np.zeros(features), (a, b, c, d), exact)


EIGENVECTOR = scalable(
    lambda x, y, a, t: -((y @ t) ** 2) + 0.05 * x @ x,
    lambda x, y, a, t: y @ (a @ y + x * y),
    y_manifold=rbo.Sphere(),
)


def eigenvector(size=8, seed=0):
    """y is the lowest eigenvector of A + diag(x)."""

    def exact(x, a, t):
        w, u = np.linalg.eigh(a + np.diag(x))
        y, rest = u[:, 0], u[:, 1:]
        return 2 * (y @ t) * y * (rest @ (rest.T @ t / (w[1:] - w[0]))) + 0.1 * x

    rng = np.random.default_rng(seed)
    t, y0 = (z / np.linalg.norm(z) for z in rng.normal(size=(2, size)))
    return Case(EIGENVECTOR, np.zeros(size), y0, (sym(rng.normal(size=(size, size))), t), exact)


PROCRUSTES = scalable(
    lambda x, y, a, t: jnp.sum((y - t) ** 2) / 2 + 0.1 * jnp.sum(x**2),
    lambda x, y, a, t: -jnp.vdot(y, a + x),
    y_manifold=rbo.Stiefel(),
)


def procrustes(n=7, p=3, seed=0):
    """y is the polar factor of A + x."""

    def exact(x, a, t):
        y, stretch = scipy.linalg.polar(a + x)
        spin = scipy.linalg.solve_sylvester(stretch, stretch, y.T @ t - t.T @ y)
        return -y @ spin - (t - y @ y.T @ t) @ np.linalg.inv(stretch) + 0.2 * x

    rng = np.random.default_rng(seed)
    t, y0 = (np.linalg.qr(z)[0] for z in rng.normal(size=(2, n, p)))
    return Case(PROCRUSTES, np.zeros((n, p)), y0, (2 * rng.normal(size=(n, p)), t), exact)
