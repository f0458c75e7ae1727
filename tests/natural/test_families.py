"""The distributions against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import digamma, multigammaln
from numpy.testing import assert_allclose
from scipy import stats

import jaxopt_rbo as rbo
from jaxopt_rbo.natural import Gaussian, Heisenberg, Mixture, Wishart

KEY = jax.random.key(0)
ROOT = np.random.default_rng(0).normal(size=(3, 3))
Z = ROOT @ ROOT.T + np.eye(3)


@jax.jit
def gaussian(shift):
    q = Gaussian({"a": shift, "b": jnp.ones((2, 1), shift.dtype)}, Heisenberg(1, 1), scale=0.7)
    tree = jax.flatten_util.ravel_pytree(q.mean)[1]
    return q.step(q.mean, lambda v: tree(Z.astype(shift.dtype) @ flat(v)), 0.3)


def flat(tree):
    return jnp.concatenate([tree["a"][..., None], tree["b"][..., 0]], -1)


def twin(q):
    k = np.asarray(q.factor.matrix(), float)
    return stats.multivariate_normal(flat(q.mean), k.T @ k)


def test_a_gaussian_over_a_pytree(dtype):
    q, point = gaussian(dtype(2)), {"a": 1, "b": [[0.0], [3.0]]}
    truth, vector, tol = twin(q), [1, 0, 3], 100 * np.finfo(dtype).eps
    assert_allclose(q.log_prob(point), truth.logpdf(vector), rtol=tol)
    assert_allclose(q.entropy(), truth.entropy(), rtol=tol)
    assert_allclose(flat(q.variance), np.diag(truth.cov), rtol=tol)
    assert_allclose(flat(q.covariance_product(point)), truth.cov @ vector, rtol=tol)
    assert_allclose(flat(q.precision_product(point)), np.linalg.solve(truth.cov, vector), rtol=tol)
    samples = flat(q.sample(KEY, 40_000))
    assert samples.dtype == dtype
    assert_allclose(samples.mean(0), truth.mean, atol=0.015)
    assert_allclose(np.cov(samples.T), truth.cov, atol=0.015)
    with pytest.raises(ValueError, match="must be one point"):
        q.log_prob(q.sample(KEY, 5))


def test_a_mixture():
    parts = [gaussian(np.float64(shift)) for shift in (-2, 3)]
    q, weights, truths = Mixture.of(parts, [1, 3]), np.array([0.25, 0.75]), list(map(twin, parts))
    density = weights @ [truth.pdf([0, 1, 1]) for truth in truths]
    assert_allclose(q.log_prob({"a": 0.0, "b": np.ones((2, 1))}), np.log(density), rtol=1e-12)
    samples = flat(q.sample(KEY, 40_000))
    assert_allclose(flat(q.mean), weights @ [truth.mean for truth in truths])
    assert_allclose(samples.mean(0), flat(q.mean), atol=0.03)
    assert_allclose(samples.var(0), flat(q.variance), rtol=0.03)
    assert_allclose(q[-1].entropy(), truths[1].entropy())
    with pytest.raises(ValueError, match="one size, dtype and structure"):
        Mixture.of([Gaussian(np.zeros(3)), Gaussian(np.zeros(3), Heisenberg(1, 1))])


def test_a_wishart(dtype):
    q, truth, tol = (
        Wishart.of(Z.astype(dtype), 5.5),
        stats.wishart(5.5, Z / 5.5),
        100 * np.finfo(dtype).eps,
    )
    assert_allclose(q.log_prob(np.eye(3, dtype=dtype)), truth.logpdf(np.eye(3)), rtol=tol)
    assert q.log_prob(-np.eye(3, dtype=dtype)) == -np.inf
    assert_allclose(q.entropy(), truth.entropy(), rtol=tol)
    samples = q.sample(KEY, 40_000)
    assert samples.dtype == dtype
    assert_allclose(samples.mean(0), Z, atol=0.03)
    assert_allclose(samples.var(0), truth.var(), rtol=0.06)


@pytest.mark.parametrize("degrees", [3.8260305048, 200.0])
def test_the_wishart_step_is_the_natural_gradient(degrees):
    q, (rows, columns) = Wishart.of(Z, degrees), np.triu_indices(3)
    root = np.linalg.inv(q.factor.array)

    def member(eta):
        m = jnp.zeros((3, 3)).at[rows, columns].set(eta[1:]).at[columns, rows].set(eta[1:])
        factor = root @ (jnp.eye(3) + m + m @ m / 2)
        return jnp.linalg.inv(factor @ factor.T), 2 + 2 * jax.nn.softplus(q.shift + eta[0])

    def cross_entropy(eta):
        mean, n = member(eta)
        log_det = (
            digamma((degrees - np.arange(3)) / 2).sum() + np.linalg.slogdet(2 * Z / degrees)[1]
        )
        total = n / 2 * jnp.linalg.slogdet(2 * mean / n)[1] + multigammaln(n / 2, 3)
        return total - (n - 4) / 2 * log_det + n / 2 * jnp.trace(jnp.linalg.solve(mean, Z))

    def loss(eta):
        mean, n = member(eta)
        return jnp.sum(ROOT * mean) + 1e-4 * n

    fisher, slope = jax.jit(lambda e: (jax.hessian(cross_entropy)(e), jax.grad(loss)(e)))(
        np.zeros(7)
    )
    mean, n = member(-0.1 * np.linalg.solve(fisher, slope))
    new = q.step(ROOT, 1e-4, 0.1)
    assert_allclose(new.mean, mean, rtol=1e-10)
    assert_allclose(new.degrees, n, rtol=1e-10)


def test_wishart_descent_inverts_a_matrix_and_stays_positive_at_any_rate():
    def misfit(z):
        return jnp.sum((z @ Z - jnp.eye(3)) ** 2) / 2

    sol = rbo.minimize(misfit, np.eye(3), solver=rbo.natural.wishart_descent(0.2))
    assert sol.converged
    assert_allclose(sol.x, np.linalg.inv(Z), atol=1e-6)
    wild = rbo.minimize(misfit, np.eye(3), solver=rbo.natural.wishart_descent(1e3))
    assert not wild.converged
    assert np.linalg.eigvalsh(wild.x).min() > 0
