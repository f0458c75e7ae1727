"""Derivatives of solutions that rest on bounds and on the zeros of penalties."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rbo as rbo
from tests.regressions import elastic_net, on_support, regression, squares


@pytest.mark.parametrize(
    ("shape", "jacobian"), [((60, 24), jax.jacfwd), ((40, 150), jax.jacrev)], ids=["tall", "wide"]
)
def test_the_lasso_in_its_weight_and_its_data_under_vmap(shape, jacobian):
    (inputs, targets), weights = regression(*shape), jnp.array([0.05, 0.3, 100])

    def fit(weight, targets):
        sol = rbo.minimize(squares, np.zeros(shape[1]), (inputs, targets), penalty=rbo.L1(weight))
        return sol.x, sol.value

    (by_weight, by_targets), (value_slopes, _) = jax.jit(
        jax.vmap(jacobian(fit, (0, 1)), (0, None))
    )(weights, targets)
    for k, weight in enumerate(weights.tolist()):
        w = elastic_net(inputs, targets, weight)
        np.testing.assert_allclose(by_weight[k], -on_support(inputs, w, np.sign(w)), atol=1e-7)
        expected = on_support(inputs, w, inputs[0] / len(inputs))
        np.testing.assert_allclose(by_targets[k, :, 0], expected, atol=1e-7)
        assert value_slopes[k] == pytest.approx(np.abs(w).sum(), abs=1e-7)


def test_second_derivatives_in_bounds_and_weights_match_a_closed_form():
    def solved(high, weight):
        def fn(x):
            return jnp.exp(x[1]) - x[0] * x[1] - 9 * x[0] + (x[2] - 0.01) ** 2

        options = {"bounds": (None, [high, None, None]), "penalty": rbo.L1([0, weight, weight])}
        sol = rbo.minimize(fn, np.zeros(3), tol=1e-12, **options)
        return jnp.append(sol.x, sol.value)

    def exact(high, weight):
        free = jnp.log(high - weight)
        return jnp.array([high, free, 0, (high - weight) * (1 - free) - 9 * high + 1e-4])

    def derivatives(fn):
        first = jax.jacrev(lambda both: fn(*both))
        return jax.jit(lambda both: (first(both), jax.jacfwd(first)(both)))(jnp.array([3.0, 0.5]))

    for found, expected in zip(derivatives(solved), derivatives(exact), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_of_equal_bounds_the_one_that_holds_has_the_derivative():
    def least(bounds):
        return rbo.minimize(lambda x: x[0] - 2 * x[1], np.ones(2), bounds=bounds, tol=1e-9).value

    np.testing.assert_allclose(jax.grad(least)(jnp.ones((2, 2))), [[1, 0], [0, -2]])


class Rows(rbo.Penalty):
    weight: float

    def value(self, x):
        return self.weight * jnp.sum(jnp.linalg.norm(x, axis=-1))

    def group_sum(self, a):
        return a.sum(-1, keepdims=True)


def test_a_users_norm_of_a_zero_group_spoils_no_gradient(dtype):
    targets = np.array([[3, 4], [0.1, 0.2]], dtype)

    def total(weight):
        options = {"penalty": Rows(weight), "tol": 1e-5}
        return rbo.minimize(
            lambda x: jnp.sum((x - targets) ** 2) / 2, 0 * targets, **options
        ).x.sum()

    assert jax.grad(total)(dtype(0.8)) == pytest.approx(-7 / 5, rel=1e-4)


DATA = regression(60, 24)
COVARIANCE = np.cov(DATA[0].T)[:12, :12]


def groups(weight):
    return rbo.minimize(squares, np.zeros((8, 3)), DATA, penalty=rbo.GroupL1(weight), tol=1e-12).x


def components(weight):
    start = np.linalg.eigh(COVARIANCE)[1][:, -2:]
    options = {"manifold": rbo.Stiefel(), "penalty": rbo.L1(weight), "tol": 1e-11}
    return rbo.minimize(lambda x: -jnp.sum(x * (COVARIANCE @ x)), start, **options).x


@pytest.mark.parametrize("fn", [groups, components])
def test_two_orders_against_differences_where_faces_are_curved(fn):
    def first(weight):
        return jax.jvp(fn, (weight,), (jnp.ones(()),))

    both = jax.jit(lambda weight: jax.jvp(first, (weight,), (jnp.ones(()),)))
    (x, _), derivatives = both(0.3)
    assert (x == 0).any()
    for found, above, below in zip(derivatives, both(0.3001)[0], both(0.2999)[0], strict=True):
        np.testing.assert_allclose(found, (above - below) / 2e-4, rtol=1e-4, atol=1e-5)
