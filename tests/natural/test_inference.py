import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import stats

import jaxopt_rbo as rbo
from experiments import landscapes, numpyro_models, posteriors
from jaxopt_rbo.natural.groups.deflated import Deflated, Deflation
from jaxopt_rbo.natural.importance import pareto_k

RNG = np.random.default_rng(0)
ROOT = RNG.normal(size=(5, 5)) + 2 * np.eye(5)
KEY = jax.random.key(0)


def gaussian(w, root, mean):
    return norm.logpdf(root @ (w - mean)).sum()


def test_a_gaussian_with_scales_over_eight_decades_is_recovered(dtype):
    scales = np.logspace(-4, 4, 5)
    args = (ROOT / scales).astype(dtype), (3 * scales).astype(dtype)
    sol = rbo.infer(gaussian, np.zeros(5, dtype), args, history=True, max_steps=300)
    assert (sol.status, sol.x.dtype) == (rbo.Status.CONVERGED, dtype)
    assert_allclose(sol.x / scales, 3, atol=0.02)
    assert_allclose(
        sol.distribution.variance / scales**2, np.diag(np.linalg.inv(ROOT.T @ ROOT)), 0.05
    )
    assert_allclose(sol.value, -np.linalg.slogdet(ROOT / scales)[1], atol=0.02)
    assert sol.history.value[sol.steps] == sol.value


def test_a_diagonal_fit_has_the_conditional_variances():
    sol = rbo.infer(
        gaussian, np.zeros(5), (ROOT, np.ones(5)), structure=rbo.natural.Diagonal(), tol=0.005
    )
    assert sol.converged
    assert_allclose(sol.distribution.variance, 1 / np.diag(ROOT.T @ ROOT), rtol=0.15)
    assert_allclose(sol.x, 1, atol=0.05)


def test_a_small_structure_finds_the_mean_of_a_badly_conditioned_posterior():
    root, mean = landscapes.ellipsoid_root(20, 1e8, 0), np.full(20, 10.0)
    sol = rbo.infer(gaussian, np.zeros(20), (root, mean), structure=rbo.natural.Diagonal())
    assert sol.converged
    assert landscapes.ellipsoid(sol.x - mean, root) / 2 < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("structure", "best"), [(None, -55.47), (rbo.natural.Lower(5), -62.83)])
def test_logistic_regression_reaches_the_optimum_found_by_quadrature(structure, best):
    posterior = posteriors.real_posteriors()["breast cancer"]
    sol = rbo.infer(posterior.log_density, np.zeros(31), posterior.args, structure=structure)
    assert sol.converged
    assert best - 0.4 < posterior.elbo(sol.distribution) < best + 0.1


def test_a_funnel_is_not_entered_by_its_neck():
    def funnel(w):
        return norm.logpdf(w[0], 0, 3) + norm.logpdf(w[1:], 0, jnp.exp(w[0] / 2)).sum()

    sol = rbo.infer(funnel, np.ones(10))
    assert sol.converged
    # The best Gaussian has variance 18 / 83 in the first entry.
    assert posteriors.Posterior(funnel, 10, ()).elbo(sol.distribution) > np.log(2 / 83) / 2 - 0.4


def test_a_mixture_finds_both_modes_and_their_weights():
    def density(x):
        return jnp.logaddexp(
            *(jnp.log(w) + norm.logpdf(x["w"], m, 0.5).sum() for w, m in ((0.2, -2), (0.8, 2)))
        )

    sol = rbo.infer(density, {"w": np.zeros(2), "name": "a"}, components=6, scale=3.0, tol=0.005)
    assert sol.converged
    assert_allclose(sol.value, 0, atol=0.02)
    assert_allclose(np.mean(sol.distribution.sample(KEY, 5000)["w"][:, 0] > 0), 0.8, atol=0.03)


def test_minibatches_give_the_conjugate_posterior():
    data = RNG.normal(size=(20, 50, 2)) + np.array([3, -1])

    def density(w, batch):
        return 20 * norm.logpdf(batch, w).sum() + norm.logpdf(w).sum()

    for batches in (data, lambda key: jax.random.choice(key, data)):
        sol = rbo.infer(density, np.zeros(2), batches=batches, key=KEY)
        assert sol.converged
        assert_allclose(sol.x, data.sum((0, 1)) / 1001, atol=0.6 / 1001**0.5)
        assert_allclose(sol.distribution.variance, 1 / 1001, rtol=0.1)


@pytest.mark.usefixtures("lanes_together")
def test_each_lane_fails_by_name():
    def density(w, kind):
        return jax.lax.switch(
            kind,
            [
                lambda: -(w**2).sum(),
                lambda: -(w[0] ** 2),
                w.sum,
                lambda: jnp.log(w).sum() - 30 * w.sum(),
                lambda: w[0] * jnp.nan,
            ],
        )

    lanes = jax.vmap(lambda kind: rbo.infer(density, np.ones(2), (kind,)))(jnp.arange(5))
    names = [rbo.Status(int(code)).name for code in lanes.status]
    assert np.isfinite(lanes.x).all()
    # A linear log density runs off until rounding takes over, which can end in several ways.
    assert names.pop(2) != "CONVERGED"
    assert names == ["CONVERGED", "DIVERGED", "NON_FINITE", "NON_FINITE"]


def test_the_default_scales_to_thousands_of_unknowns_with_a_shared_effect():
    scales = jnp.logspace(-2, 2, 3000)

    def density(w):
        z = (w - 1) / scales
        return norm.logpdf(z[500]) + norm.logpdf(z - z[500]).at[500].set(0).sum()

    sol = rbo.infer(density, np.zeros(3000))
    assert sol.converged
    # A diagonal fit is 4 nats lower, and has half the variance.
    assert_allclose(sol.value, 0, atol=1)
    assert_allclose(np.median(sol.distribution.variance / scales**2), 2, rtol=0.15)


@pytest.mark.parametrize("size", [257, pytest.param(2100, marks=pytest.mark.slow)])
def test_a_ridge_regression_keeps_its_error_bars_at_any_size(size):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(300, size)), 10 * rng.normal(size=300)
    covariance = np.linalg.inv(rows.T @ rows + np.eye(size))

    def density(w, rows, targets):
        return norm.logpdf(targets, rows @ w).sum() + norm.logpdf(w).sum()

    sol = rbo.infer(density, np.zeros(size), (rows, targets))
    spreads = np.sqrt(np.diag(covariance))
    assert sol.converged
    assert_allclose(np.sqrt(sol.distribution.variance), spreads, rtol=0.06)
    assert_allclose(sol.x / spreads, covariance @ rows.T @ targets / spreads, atol=0.1)
    evidence = stats.multivariate_normal.logpdf(targets, cov=rows @ rows.T + np.eye(300))
    assert evidence - size / 300 < sol.value < evidence + 0.01


def test_a_deflated_gaussian_is_the_one_that_its_matrix_describes():
    rng = np.random.default_rng(1)
    inner = rbo.natural.Heisenberg(2, 1).identity(7, float)
    inner = inner.moved(inner.outer(*rng.normal(size=(2, 3, 7))) * 0.2)
    directions = np.vstack([np.linalg.qr(rng.normal(size=(7, 2)))[0].T, np.zeros(7)])
    scales, stretches = rng.uniform(0.5, 2, 7), np.array([0.1, 0.4, 1])
    q = rbo.natural.Gaussian(np.zeros(7), Deflated(inner, Deflation(scales, directions, stretches)))
    root = inner.matrix() @ (np.eye(7) + directions.T * (stretches - 1) @ directions) * scales
    covariance, x = root.T @ root, rng.normal(size=7)
    assert_allclose(q.variance, np.diag(covariance))
    assert_allclose(q.log_prob(x), stats.multivariate_normal.logpdf(x, cov=covariance))
    assert_allclose(q.precision_product(x), np.linalg.solve(covariance, x))
    stepped = q.step(np.zeros(7), lambda v: 2 * q.precision_product(v), 0.1, map="expm")
    assert_allclose(stepped.variance, np.exp(-0.1) * q.variance)


def test_the_elbo_and_its_error_are_honest_and_a_poor_fit_says_so():
    def fit(key):
        return rbo.infer(gaussian, np.zeros(2), (root, 0), structure=diagonal, key=key)

    root, diagonal = np.array([[1, -1], [0.1, 0.1]]), rbo.natural.Diagonal()
    fits, precision = jax.vmap(fit)(jax.random.split(KEY, 40)), root.T @ root
    variances = np.asarray(fits.distribution.factor.middle) ** 2
    squares = np.sum((fits.x @ root.T) ** 2, 1) + variances @ np.diag(precision)
    scores = (fits.value - (1 + np.log(variances).sum(1) / 2 - squares / 2)) / fits.value_error
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 1.4
    assert np.median(fits.pareto_k) > 0.7
    assert "The fit is poor" in fits.message


def test_pareto_k_is_that_of_arviz(dtype):
    for spread in (0.1, 1, 3, 10):
        logs = spread * np.random.default_rng(0).normal(size=1024) - 50
        theirs = array_stats.psislw(-logs, r_eff=1)[1]
        assert_allclose(pareto_k(jnp.asarray(logs, dtype)), theirs, atol=0.01)
    assert pareto_k(jnp.full(1024, -50, dtype)) < 0


def test_a_density_with_only_first_derivatives_and_a_kink():
    def value(w):
        return jax.pure_callback(lambda w: -abs(w - 3), w, w, vmap_method="expand_dims")

    density = jax.custom_vjp(value)
    density.defvjp(lambda w: (value(w), w), lambda w, g: (g * jnp.sign(3 - w),))
    sol = rbo.infer(lambda w: density(w).sum(), np.zeros(3), tol=0.005)
    assert sol.converged
    assert_allclose(sol.x, 3, atol=0.15)
    assert_allclose(sol.distribution.variance, np.pi / 2, rtol=0.2)


def test_a_start_far_too_wide_for_a_poisson_regression_narrows(dtype):
    rng = np.random.default_rng(0)
    rows, truth = rng.normal(size=(500, 20)), rng.normal(size=20) / 5
    data = rows.astype(dtype), rng.poisson(np.exp(rows @ truth)).astype(dtype)

    def density(w, rows, counts):
        return jnp.sum(counts * (rows @ w) - jnp.exp(rows @ w))

    # A mixture has no Laplace fit, so the steps must do all the work.
    sol = rbo.infer(density, np.zeros(20, dtype), data, components=1, scale=3.0)
    assert sol.converged
    information = rows.T * np.exp(rows @ sol.x) @ rows
    assert_allclose(sol.distribution.variance, np.diag(np.linalg.inv(information)), rtol=0.15)
    assert_allclose(sol.x, truth, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "guides_elbo"), [("eight schools, centred", -32.61), ("Poisson mixed", -1249.38)]
)
def test_hierarchical_models_reach_numpyros_elbo_from_every_start(name, guides_elbo, dtype):
    with jax.enable_x64(dtype == np.float64):
        posterior = numpyro_models.posterior_of(numpyro_models.MODELS[name])
        for seed in range(10):
            start, key = numpyro_models.start_of(posterior, seed), jax.random.key(seed)
            sol = rbo.infer(posterior.log_density, start, key=key)
            assert sol.converged
            elbo = posterior.elbo(sol.distribution)
            assert guides_elbo - 0.5 < elbo < guides_elbo + 1
            assert abs(sol.value - elbo) < 5 * sol.value_error


def test_a_nearly_gaussian_posterior_is_not_called_a_poor_fit():
    def fit(key):
        return rbo.infer(lambda r: 50 * jnp.log(r) - r / 6, 1.0, key=key)

    fits = jax.vmap(fit)(jax.random.split(KEY, 8))
    assert_allclose(fits.x, 306, atol=5)
    assert "poor" not in fits.message
