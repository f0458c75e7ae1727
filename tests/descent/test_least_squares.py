"""Levenberg-Marquardt against closed forms, SciPy and NIST's certified values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from examples import pose_graph
from experiments.benchmarks import cutest
from tests.test_contract import traced_strictly

RNG, TIMES = np.random.default_rng(0), np.linspace(0, 4, 30)
DATA = 3 * np.exp(-1.3 * TIMES) + 0.5 + 0.02 * RNG.normal(size=30)
DESIGN, OBSERVED = RNG.normal(size=(12, 3)), RNG.normal(size=12)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(x, data=DATA, units=1.0):
    x = x * units
    return x[0] * jnp.exp(-x[1] * TIMES.astype(x.dtype)) + x[2] - data


def test_the_fit_is_scipys_in_any_units(dtype):
    expected = scipy.optimize.least_squares(decay, np.ones(3), **TIGHT)
    for units in np.array([[1, 1, 1], [1e-9, 1e6, 1], [1e7, 1e-5, 1e3]], dtype):
        sol = rbo.least_squares(decay, 1 / units, (DATA.astype(dtype), units))
        assert sol.converged
        assert sol.steps < 12
        assert sol.x.dtype == dtype
        assert_allclose(sol.x * units, expected.x, rtol=np.finfo(dtype).eps ** 0.4)
    assert (
        rbo.least_squares(decay, units, (np.nan * DATA.astype(dtype), units)).status
        == rbo.Status.NON_FINITE
    )


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_losses_within_bounds_match_scipy(loss):
    data, bounds = DATA + 3 * (np.arange(30) % 7 == 3), ([0, 0, 0], [9, 1.2, 9])
    options = {"loss": loss, "bounds": bounds, "args": (data,)}
    expected = scipy.optimize.least_squares(decay, [3, 1, 0.4], f_scale=0.2, **options, **TIGHT)
    sol = rbo.least_squares(decay, [3, 1, 0.4], loss_scale=0.2, tol=1e-9, **options)
    assert sol.converged
    assert sol.x[1] == 1.2
    assert_allclose(sol.x, expected.x, rtol=1e-6)
    assert_allclose(sol.value, expected.cost, rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "certified"),
    [("MGH10", 87.945855171), ("BOXBOD", 1168.0088766), ("RAT43", 8786.4049080)],
)
def test_nists_hardest_reach_their_certified_sums_of_squares(name, certified):
    residuals, starts = cutest.regression(name, "float64")
    for start in starts:
        sol = rbo.least_squares(residuals, start)
        assert sol.converged
        assert_allclose(2 * sol.value, certified, rtol=1e-8)


def test_it_leaves_a_saddle_where_the_jacobian_is_zero():
    sol = rbo.least_squares(
        lambda x: {"product": x[0] * x[1] - 4, "gap": (x[0] - x[1]) ** 3}, [0, 0]
    )
    assert_allclose(sol.x[0] * sol.x[1], 4)


def ridge(weight, observed=OBSERVED):
    def residuals(x):
        return DESIGN @ x - observed, jnp.exp(weight) * x

    return rbo.least_squares(residuals, np.zeros(3)).x


def exact_ridge(weight):
    return jnp.linalg.solve(
        DESIGN.T @ DESIGN + jnp.exp(2 * weight) * np.eye(3), DESIGN.T @ OBSERVED
    )


def test_it_serves_as_a_lower_level():
    target = exact_ridge(0.7)
    sol = rbo.minimize(lambda weight: jnp.sum((ridge(weight) - target) ** 2), 0.0, tol=1e-12)
    assert_allclose(sol.x, 0.7, atol=1e-7)


def test_many_lanes_run_in_groups_and_a_bad_one_spoils_no_other():
    observed = RNG.normal(size=(70, 12))
    observed[5] = np.nan

    def fit(observed):
        return rbo.least_squares(lambda x: DESIGN @ x - observed, np.zeros(3), tol=1e-10)

    lanes, good = jax.vmap(fit)(observed), np.arange(70) != 5
    assert lanes.converged.tolist() == good.tolist()
    assert_allclose(lanes.x[good], np.linalg.lstsq(DESIGN, observed[good].T)[0].T, atol=1e-9)


@jax.custom_vjp
def reverse_only(x):
    return jnp.sinh(x)


reverse_only.defvjp(lambda x: (jnp.sinh(x), x), lambda x, g: (g * jnp.cosh(x),))


@pytest.mark.parametrize("size", [3, 600], ids=["dense", "matrix-free"])
def test_complex_residuals_through_a_custom_rule(size):
    truth, units = np.linspace(-2, 2, size), np.geomspace(1e-3, 1e3, size)

    def residuals(x):
        bent = reverse_only(x * units) - np.sinh(truth)
        return bent + 1j * jnp.roll(bent, 1), x

    sol = rbo.least_squares(residuals, np.zeros(size), has_aux=True, bounds=(None, 1e4))
    assert sol.converged
    assert sol.steps < 30
    assert_allclose(sol.aux * units, truth, atol=1e-7)


def test_an_exact_pose_graph_gives_back_its_path():
    start, truth, (first, second, _) = pose_graph.make_problem(100)
    edges = first, second, np.linalg.solve(truth[first], truth[second])
    sol = rbo.least_squares(pose_graph.errors, start, edges, manifold=rbo.SpecialEuclidean())
    assert sol.converged
    assert sol.steps < 40
    assert_allclose(sol.x, truth, atol=1e-7)


@pytest.mark.parametrize("size", [3, 600])
def test_it_traces_strictly(size):
    def run(x):
        options = {"loss": "huber", "bounds": (0, 2), "penalty": rbo.L1(0.1), "history": True}
        return rbo.least_squares(lambda a: jnp.sin(a) - x, x, max_steps=3, **options).x

    traced = traced_strictly(jax.jacrev(run), np.ones(size, np.float32))
    assert traced.out_info.dtype == np.float32


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss": "l1"}, "loss must be one of"),
        ({"loss_scale": 0}, "loss_scale must be finite and positive"),
        ({"residuals": lambda x: x[:0]}, "array that is not empty"),
        ({"residuals": lambda x: DATA}, "residuals has no gradient"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rbo.least_squares(**({"residuals": decay, "x0": np.ones(3)} | keywords))
