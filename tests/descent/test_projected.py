"""Bounds and penalties with optax's rules: in a user's loop, and on batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_rbo as rbo
from tests.regressions import assert_same_sparse, elastic_net, regression, squares


def train(tx, loss, params, steps, **extra):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[1]


@pytest.mark.parametrize("rule", [optax.sgd(0.1, 0.8), rbo.lbfgs(), rbo.dog()])
def test_a_loop_finds_the_lasso(rule):
    data = regression(60, 12)

    def loss(w):
        return squares(w, *data)

    path = train(rbo.riemannian(rule, penalty=rbo.L1(0.1)), loss, jnp.ones(12), 1500, value_fn=loss)
    assert_same_sparse(path[-1], elastic_net(*data, 0.1), 1e-7)


@pytest.mark.parametrize("rule", [optax.sgd(1.0), optax.adam(0.7), rbo.lbfgs()])
def test_rounding_never_takes_an_update_past_a_bound(rule, dtype):
    high = np.random.default_rng(0).uniform(0.01, 1, 200).astype(dtype)
    start = jnp.asarray(np.linspace(-3, 0, 200), dtype)

    def loss(x):
        return jnp.sum((x - 5) ** 2)

    path = train(rbo.riemannian(rule, bounds=(None, high)), loss, start, 12, value_fn=loss)
    assert np.all(path <= high)
    np.testing.assert_array_equal(path[-1], high)


def test_sparse_components_beside_leaves_without_kinks():
    covariance = np.cov(regression(100, 12)[0].T)
    start = {"basis": jnp.asarray(np.linalg.eigh(covariance)[1][:, -2:]), "other": jnp.zeros(2)}

    def loss(x):
        return jnp.sum((x["other"] - 1) ** 2) - jnp.sum(x["basis"] * (covariance @ x["basis"]))

    tx = rbo.riemannian(optax.sgd(0.03), {"basis": rbo.Stiefel()}, penalty={"basis": rbo.L1(0.5)})
    path, sol = train(tx, loss, start, 1500), rbo.minimize(loss, start, solver=tx, tol=1e-9)
    assert sol.converged
    assert (sol.x["basis"] == 0).any()
    assert_same_sparse(path["basis"][-1], np.asarray(sol.x["basis"]), 1e-6)
    np.testing.assert_allclose(path["other"][-1], 1)


@pytest.mark.parametrize("positive", [False, True])
def test_batches_leave_the_zeros_exact(positive):
    inputs, targets = regression(4096, 30, correlation=0.3)
    sol = rbo.minimize(
        lambda w, batch: squares(w, *batch),
        np.zeros(30),
        batches=lambda key: (
            jnp.asarray(inputs)[rows := jax.random.choice(key, 4096, (16,))],
            jnp.asarray(targets)[rows],
        ),
        key=jax.random.key(0),
        bounds=(0 if positive else None, None),
        penalty=rbo.L1(0.05),
    )
    assert sol.status == rbo.Status.SETTLED
    assert_same_sparse(sol.x, elastic_net(inputs, targets, 0.05, positive=positive), 0.02)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"params = .* lies outside the bounds"):
        rbo.riemannian(optax.sgd(0.1), bounds=(0, 1)).init(jnp.full(2, 2.0))
    with pytest.raises(TypeError, match="line searches do not see bounds"):
        rbo.minimize(jnp.sum, np.zeros(2), bounds=(0, 1), solver=optax.lbfgs())
