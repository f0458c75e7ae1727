"""Sparse regressions, with scikit-learn's solutions and the closed forms of their derivatives."""

import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import ElasticNet


def regression(rows, columns, seed=0, correlation=0.7):
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    inputs = rng.normal(size=(rows, columns)) @ np.linalg.cholesky(correlation**lags).T
    truth = np.zeros(columns)
    truth[rng.choice(columns, 5, replace=False)] = rng.normal(size=5) + 0.5
    return inputs, inputs @ truth + 0.5 * rng.normal(size=rows)


def halves(rows, columns, seed=0):
    """Training inputs and targets, then validation ones."""
    inputs, targets = regression(2 * rows, columns, seed)
    return inputs[:rows], targets[:rows], inputs[rows:], targets[rows:]


def squares(w, inputs, targets):
    return jnp.mean((inputs @ w.ravel() - targets) ** 2) / 2


def elastic_net(inputs, targets, l1, l2=0.0, positive=False):
    """The minimiser of `squares + l1 |w|_1 + l2 |w|^2 / 2`."""
    settings = {"fit_intercept": False, "tol": 1e-14, "max_iter": 10**6, "positive": positive}
    return ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), **settings).fit(inputs, targets).coef_


def on_support(inputs, w, right_side, l2=0.0):
    """The solution of the normal equations on the support of w, and zero elsewhere."""
    support, solution = w != 0, np.zeros_like(w)
    gram = inputs[:, support].T @ inputs[:, support] / len(inputs) + l2 * np.eye(support.sum())
    solution[support] = np.linalg.solve(gram, right_side[support])
    return solution


def assert_same_sparse(found, expected, atol=1e-8):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)
    np.testing.assert_array_equal(np.asarray(found) == 0, expected == 0)
