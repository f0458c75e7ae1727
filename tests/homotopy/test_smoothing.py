import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import landscapes
from jaxopt_rbo.homotopy import smooth
from jaxopt_rbo.homotopy.estimators import Differences

X, KEYS = np.array([0.5, -1]), jax.random.split(jax.random.key(0), 400)
CLOSED_FORMS = [
    (landscapes.smooth_rosenbrock, 288, (399, -300), 1202),
    (landscapes.himmelblau, 161.8125, (-32.5, -4), -49),
    (landscapes.rastrigin, 21.75, (1, -2), 4),
    (landscapes.griewank, 0.44732801, (0.30241509, -0.33470542), 0.83066424),
]


def numbers(found):
    return jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(found)])


@pytest.mark.parametrize(("fn", "value", "gradient", "trace"), CLOSED_FORMS)
def test_closed_forms_match_quadrature(fn, value, gradient, trace):
    found = smooth(fn, X, 0.5, estimator="exact")
    assert_allclose(numbers(found), [value, *gradient, trace / 2, trace], rtol=1e-7)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    grid = X + 0.5 * np.stack(np.meshgrid(nodes, nodes), -1)
    heights = jnp.vectorize(fn, signature="(2)->()")(grid)
    assert_allclose(weights @ heights @ weights / (2 * np.pi), found.value, rtol=1e-10)
    assert_allclose(smooth(fn, X, 0, estimator="exact").trace, np.trace(jax.hessian(fn)(X)))


@pytest.mark.parametrize("estimator", ["forward", "antithetic", "gradients"])
def test_estimators_have_no_bias_on_a_pytree(estimator, dtype):
    def fn(x):
        return jnp.cos(x["a"]) + x["b"].sum() ** 2

    def sample(key):
        x = {"a": dtype(1), "b": np.ones(1, dtype)}
        return numbers(smooth(fn, x, 0.5, estimator=estimator, samples=200, key=key))

    samples = jax.vmap(sample)(KEYS)
    truth = np.array([0.476815111 + 1.25, -0.742595538, 2, -0.238407556 + 1, -0.476815111 + 2])
    errors = samples.std(0) / len(KEYS) ** 0.5
    assert samples.dtype == dtype
    assert errors.max() < 0.1
    assert np.all(np.abs(samples.mean(0) - truth) <= 4 * errors + 1e-5)


@pytest.mark.parametrize(
    ("antithetic", "second", "gradient", "trace"),
    [
        (False, [[1, -1], [2, 0]], (-0.5, 0.5), 12),
        (True, [[1, -1], [-1, 1]], (-1, 1), 0),
        (True, [[2, 0], [-2, 0]], (4, 0), 4),
    ],
)
def test_single_draws(antithetic, second, gradient, trace):
    directions = jnp.array([[0.0, 0], *second])
    values = jnp.sum((jnp.array([1, 2]) + 0.5 * directions) ** 2, 1) / 2
    found = Differences(1, antithetic, True).estimate(directions, values, jnp.array(0.5), 2)
    assert_allclose([*found.gradient, found.trace], [*gradient, trace], atol=1e-12)


def test_on_a_sphere_the_trace_is_the_laplacian():
    found = smooth(lambda x: x[2], [0.6, 0, 0.8], 0.05, manifold=rbo.Sphere(), samples=100_000)
    assert_allclose(found.gradient, [-0.48, 0, 0.36], atol=0.01)
    assert_allclose(found.trace, -2 * 0.8, atol=0.06)


@pytest.mark.parametrize("t", [1e-6, 0.0])
def test_differences_that_round_to_zero_give_no_gradient_and_no_convergence(t):
    def fn(x):
        return 1000 + jnp.sum(x**2)

    x = np.ones(2, np.float32)
    assert np.isnan(smooth(fn, x, t).gradient).all()
    sol = rbo.search(fn, x, solver=rbo.zo_slgh(0.1, scale=1e-6, decay=0.5, t_min=t))
    assert sol.status == rbo.Status.PRECISION_LIMIT
    assert_allclose(sol.x, 1, atol=0.1)
