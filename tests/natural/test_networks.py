import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import networks

KEY = jax.random.key(0)


@pytest.mark.slow
def test_it_trains_in_fewer_steps_than_tuned_adam():
    train, _ = networks.load_pictures("digits")
    start = networks.initial(train, [8], [200], 1)

    def loss(name, rate, steps):
        return networks.loss(networks.train(name, rate, steps, start, train), train)

    assert loss("kronecker_ngd", 0.01, 120) < min(loss("Adam", r, 200) for r in (0.003, 0.01, 0.03))


def test_the_factors_learn_the_inverse_covariance_of_the_gradients():
    left, right = np.diag([1.0, 1.5, 2]) + 0.3, np.array([[1.0, 0.5], [0, 1]])
    gradients = left @ jax.random.normal(KEY, (4000, 3, 2)) @ right.T
    tx = rbo.kronecker_ngd(1.0, update_every=1)

    def step(state, gradient):
        state = tx.update(gradient, state)[1]
        return state, jnp.kron(*(side.T @ side for side in state.factors[0]))

    learned = jax.lax.scan(step, tx.init(gradients[0]), gradients)[1].mean(0)
    whitened = np.linalg.eigvals(learned @ np.kron(left @ left.T, right @ right.T)).real
    assert np.linalg.cond(np.kron(left, right)) ** 2 > 12
    assert whitened.max() / whitened.min() < 1.5


def test_an_equinox_model_with_schedules_decay_and_any_scale_of_loss():
    layers = (
        eqx.nn.Conv2d(2, 5, 3, key=KEY, dtype=np.float32),
        jnp.float32(1),
        jnp.ones(4, jnp.bfloat16),
    )
    params = eqx.filter((*layers, jax.nn.relu), eqx.is_inexact_array)
    gradients = optax.tree.random_like(KEY, params)
    plain = rbo.kronecker_ngd(optax.linear_schedule(0.1, 0, 10))
    state, update = plain.init(params), jax.jit(plain.update)
    moves, after = update(gradients, state, params)
    assert jax.eval_shape(lambda: after) == jax.eval_shape(lambda: state)
    assert jax.eval_shape(lambda: moves) == jax.eval_shape(lambda: params)
    assert_allclose(jnp.mean(moves[0].weight ** 2) ** 0.5, 0.1, rtol=1e-5)
    for scale in (2.0**-60, 2.0**60):
        scaled, _ = update(optax.tree.scale(scale, gradients), state, params)
        assert_allclose(scaled[0].weight, moves[0].weight, atol=1e-6)
    still, _ = update(optax.tree.zeros_like(gradients), state, params)
    assert optax.tree.norm(still) == 0
    decayed, _ = rbo.kronecker_ngd(0.1, weight_decay=0.5).update(gradients, state, params)
    assert_allclose(decayed[0].weight, moves[0].weight - 0.05 * params[0].weight, atol=1e-6)
    with pytest.raises(TypeError, match="needs the point"):
        rbo.kronecker_ngd(0.1, weight_decay=0.5).update(gradients, state)


def test_gradients_that_fade_to_nothing_and_empty_leaves_stay_finite():
    params, tx = (
        [jnp.ones((40, 30), jnp.float32), jnp.ones((0, 3), jnp.float32)],
        rbo.kronecker_ngd(0.1),
    )

    def step(state, scale):
        moves, state = tx.update(optax.tree.scale(scale, params), state)
        return state, moves[0]

    scales = jnp.append(jnp.logspace(-30, -40, 500, dtype=jnp.float32), jnp.zeros(500, jnp.float32))
    assert np.isfinite(jax.lax.scan(step, tx.init(params), scales)[1]).all()


def test_it_works_on_a_manifold():
    solver = rbo.kronecker_ngd(optax.cosine_decay_schedule(0.05, 400), weight_decay=0.1)
    matrix, start = np.diag(np.arange(5.0)), np.linalg.qr(np.vander(np.arange(5.0), 2))[0]
    sol = rbo.minimize(
        lambda x: jnp.sum(x * (matrix @ x)),
        start,
        manifold=rbo.Stiefel(),
        solver=solver,
        max_steps=400,
    )
    assert_allclose(sol.value, 1, atol=1e-4)
