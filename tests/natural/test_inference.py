import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import landscapes, posteriors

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


def test_the_default_scales_to_a_thousand_unknowns_with_a_shared_effect():
    scales = jnp.logspace(-2, 2, 1000)

    def density(w):
        z = (w - 1) / scales
        return norm.logpdf(z[500]) + norm.logpdf(z - z[500]).at[500].set(0).sum()

    sol = rbo.infer(density, np.zeros(1000))
    assert sol.converged
    # A diagonal fit is 3.5 nats lower, and has half the variance.
    assert_allclose(sol.value, 0, atol=1)
    assert_allclose(np.median(sol.distribution.variance / scales**2), 2, rtol=0.15)
