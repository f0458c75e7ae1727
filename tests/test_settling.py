"""How runs on batches end, against the closed forms of least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

KEY, SIZE = jax.random.key(0), 8


def regression(seed, dtype, spread=1.0, noise=2.0):
    """Batches to hold out, and fewer to train on."""
    rng, scales = np.random.default_rng(seed), np.geomspace(spread**-0.5, spread**0.5, SIZE)
    truth = rng.normal(size=SIZE)
    inputs = [rng.normal(size=(*shape, SIZE)) for shape in ((20, 20), (4, 10))]
    return [
        (
            (a * scales).astype(dtype),
            (a @ truth + noise * rng.normal(size=a.shape[:2])).astype(dtype),
        )
        for a in inputs
    ]


def error(weights, batch):
    return jnp.mean((batch[0] @ weights - batch[1]) ** 2)


def ridge(batches, penalty=0.0):
    a, b = np.float64(batches[0]).reshape(-1, SIZE), batches[1].ravel()
    return np.linalg.solve(a.T @ a / len(a) + penalty * np.eye(SIZE), a.T @ b / len(a))


RIDGE = rbo.Bilevel(
    lambda x, y, batch: error(y, batch), lambda x, y, batch: error(y, batch) + jnp.exp(x) * y @ y
)


def by_dog(data, **options):
    start = np.zeros(SIZE, data[0].dtype)
    return rbo.minimize(error, start, batches=data, solver=rbo.dog(), key=KEY, **options)


@pytest.mark.parametrize("seed", range(4))
def test_dog_stops_once_it_has_settled_and_says_when_it_has_not(seed, dtype):
    even, uneven = (regression(seed, dtype, spread)[0] for spread in (1, 1e4))
    sol = by_dog(even, max_steps=100_000)
    assert sol.status == rbo.Status.SETTLED
    assert sol.steps < 20_000
    assert not sol.converged
    assert_allclose(sol.value, error(ridge(even), even), rtol=1e-4)
    sol = by_dog(uneven)
    assert sol.value > 1.05 * error(ridge(uneven), uneven)
    assert sol.status == rbo.Status.MAX_STEPS


def test_settling_has_no_units_and_needs_no_noise(dtype):
    inputs, targets = regression(0, dtype)[0]
    steps = {int(by_dog((unit * inputs, unit * targets)).steps) for unit in (2**-20, 1, 2**20)}
    assert len(steps) == 1
    sol = by_dog(exact := regression(0, dtype, noise=0)[0])
    assert sol.status == rbo.Status.SETTLED
    assert sol.steps < 10_000
    assert_allclose(sol.x, ridge(exact), atol=1e-5)


def test_a_tol_or_a_rule_of_the_users_takes_every_step():
    data = regression(0, np.float64)[0]
    assert by_dog(data, tol=0.0, max_steps=40_000).steps == 40_000
    sol = rbo.minimize(error, np.zeros(SIZE), batches=data, solver=optax.sgd(0.01))
    assert (sol.status, sol.steps) == (rbo.Status.MAX_STEPS, 10_000)


@pytest.mark.parametrize("spread", [1, 1e4])
@pytest.mark.parametrize("seed", range(4))
def test_ridge_tuning_settles_at_a_minimum(seed, spread, dtype):
    held_out, train = regression(seed, dtype, spread)
    batches = rbo.LevelBatches(held_out, train)
    sol = rbo.solve(RIDGE, dtype(0), np.zeros(SIZE, dtype), batches=batches, key=KEY)
    nearby = [error(ridge(train, np.exp(x)), held_out) for x in sol.x + np.linspace(-2, 2, 41)]
    assert sol.status == rbo.Status.SETTLED
    assert_allclose([sol.value, nearby[20]], min(nearby), rtol=0.01)


def test_a_short_run_is_still_moving_and_a_slow_y_lags():
    def run(x0, **options):
        batches = rbo.LevelBatches(*regression(0, np.float64, noise=1))
        return rbo.solve(RIDGE, x0, np.zeros(SIZE), batches=batches, key=KEY, **options).status

    assert run(8.0, max_steps=200) == rbo.Status.MAX_STEPS
    assert run(-20.0, solver=rbo.damped_soba(optax.sgd(1e-5))) == rbo.Status.LOWER_LAGGING


def test_a_rare_feature_does_not_throw_y_out():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 5, SIZE))
    inputs[1:, :, -1] = 0
    data = inputs, inputs.sum(-1) + 0.1 * rng.normal(size=(200, 5))

    def draw(key):
        return jax.tree.map(lambda a: jnp.asarray(a)[jax.random.randint(key, (), 0, 200)], data)

    sol = rbo.solve(RIDGE, -20.0, np.zeros(SIZE), batches=draw, key=KEY, history=True)
    assert sol.history.value.max() < 1e3
    assert_allclose(sol.y[:-1], 1, atol=0.05)
    assert 0.5 < sol.y[-1] < 1.2  # Some fifty batches have shown it, so it is not there yet.
