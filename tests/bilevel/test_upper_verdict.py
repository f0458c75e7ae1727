"""The verdict of a bilevel problem: in any units, and with whichever derivatives exist."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes

import jaxopt_rbo as rbo
from tests.objectives import decayed, opaque


def bowl(z):
    return jnp.sum(jnp.sqrt(1 + z**2) + z**2 / 4)


IN_UNITS = rbo.Bilevel(
    lambda x, y, a, b, scales, centre, mixing: scales[0] * bowl(mixing @ (y * b - centre)),
    lambda x, y, a, b, scales, centre, mixing: scales[1] * bowl(mixing.T @ (y * b - x * a)),
)


@pytest.mark.parametrize(("size", "dtype"), [(3, np.float32), (3, np.float64), (40, np.float32)])
def test_units_at_both_levels(size, dtype):
    for seed in range(10):
        rng = np.random.default_rng(100 + seed)
        (a, b), scales = 10 ** rng.uniform(-6, 6, (2, size)), 10 ** rng.uniform(-3, 3, 2)
        centre, x0, y0 = rng.normal(size=(3, size)) * [[1], [seed % 2], [seed % 2]]
        mixing = np.eye(size) + rng.normal(size=(size, size)) / (3 * size**0.5)
        args = tuple(map(dtype, (a, b, scales, centre, mixing)))
        sol = rbo.solve(IN_UNITS, dtype(x0 / a), dtype(y0 / b), args)
        assert sol.converged, (seed, sol.status)
        error = 3e-2 if dtype is np.float32 else 2e-5
        assert_allclose([sol.x * a, sol.y * b], [centre] * 2, atol=error)


def test_the_upper_level_leaves_a_maximum():
    problem = rbo.Bilevel(lambda x, y: jnp.cos(y), lambda x, y: (y - x) ** 2)
    solutions = [rbo.solve(problem, 0.0, 0.0, solver=solver) for solver in (None, rbo.adarhd())]
    solutions.append(rbo.minimax(lambda x, y: jnp.cos(x) - (y - x) ** 2, 0.0, 0.0))
    for sol in solutions:
        assert sol.converged
        assert_allclose(abs(sol.x), np.pi, rtol=1e-5)


def test_a_penalty_comes_back_from_the_shoulder_of_its_plateau():
    # The first penalty should be 1 and the second 0, whose logarithm is on a plateau for good.
    problem = rbo.Bilevel(
        lambda x, y: 1 + jnp.sum((y - jnp.array([0.5, 2])) ** 2),
        lambda x, y: jnp.sum((y - 1) ** 2 + jnp.exp(x) * y**2),
    )
    for start in [-30.0, -30.0], [-20.0, -35.0], [30.0, -30.0]:
        sol = rbo.solve(problem, start, np.zeros(2))
        assert sol.converged
        assert_allclose(sol.y, [0.5, 1], atol=1e-5)


RIDGE = rbo.Bilevel(
    lambda x, y, a, b: jnp.mean((a[1] @ y - b[1]) ** 2),
    lambda x, y, a, b: jnp.mean((a[0] @ y - b[0]) ** 2) + jnp.exp(x) @ y**2,
)


def ridge_validation(x, a, b):
    y = np.linalg.solve(a[0].T @ a[0] + len(a[0]) * np.diag(np.exp(x)), a[0].T @ b[0])
    return np.mean((a[1] @ y - b[1]) ** 2)


@pytest.mark.parametrize(("size", "dtype"), [(10, np.float32), (10, np.float64), (45, np.float32)])
def test_no_penalty_is_left_where_its_way_back_only_falls(size, dtype):
    table, targets = load_diabetes(return_X_y=True, scaled=False)
    standard, (i, j) = (table - table.mean(0)) / table.std(0), np.triu_indices(10, 1)
    table = np.c_[table, standard[:, i] * standard[:, j]][:, :size]
    for seed in range(6):
        rows = np.random.default_rng(seed).permutation(len(table))[:170].reshape(2, -1)
        data = (table - table.mean(0))[rows], (targets - targets.mean())[rows]
        sol = rbo.solve(RIDGE, *np.zeros((2, size), dtype), tuple(map(dtype, data)))
        assert sol.converged, (seed, sol.status)
        x = np.clip(np.float64(sol.x), -40, 40)
        for back in -np.diag(np.sign(x)):
            values = np.array([ridge_validation(x + k * back, *data) for k in range(60)])
            falling = np.logical_and.accumulate(np.diff(values, prepend=np.inf) < 1e-9 * values)
            assert values[falling].min() > (1 - 2e-4) * values[0], seed


def test_minimax_is_not_misled_by_weights_that_have_saturated():
    table, targets = load_diabetes(return_X_y=True, scaled=False)
    a, b = np.c_[table, np.ones(442)][:440].reshape(4, 110, 11), targets[:440].reshape(4, 110)
    whitener = np.linalg.inv(np.linalg.qr(a.reshape(440, 11))[1]) * targets.std()

    def losses(x):
        return ((a @ x - b) ** 2).mean(1)

    def fn(x, y, temperature):
        logs = jax.nn.log_softmax(jnp.append(y, 0))
        return jnp.exp(logs) @ (losses(x) - temperature * logs)

    def worst(u, temperature):
        return temperature * scipy.special.logsumexp(losses(whitener @ u) / temperature)

    for temperature in 100.0, 30.0, 10.0:
        sol = rbo.minimax(fn, np.zeros(11), np.zeros(3), (temperature,))
        truth = scipy.optimize.minimize(worst, np.zeros(11), (temperature,), jac="3-point")
        assert sol.converged
        assert_allclose(sol.value, truth.fun, rtol=1e-6)


def test_only_forward_derivatives():
    problem = rbo.Bilevel(
        lambda x, y: (decayed(y) - 0.3) ** 2, lambda x, y: (decayed(y) - decayed(x / 2)) ** 2
    )
    sol = rbo.solve(problem, 0.0, 0.0, tol=1e-9)
    assert sol.converged
    assert_allclose([sol.x / 2, sol.y], 100 * (1 - 0.3**0.01), rtol=1e-6)


def test_only_first_derivatives():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2, 12, 5))
    b = a.sum(2) + 2 * rng.normal(size=(2, 12))

    def validation(x):
        y = np.linalg.solve(a[1].T @ a[1] + np.exp(x) * np.eye(5), a[1].T @ b[1])
        return np.sum((a[0] @ y - b[0]) ** 2)

    problem = rbo.Bilevel(
        lambda x, y: opaque(y, a[0], b[0]), lambda x, y: opaque(y, a[1], b[1]) + jnp.exp(x) * y @ y
    )
    sol = rbo.solve(problem, 0.0, np.zeros(5))
    assert sol.converged
    assert_allclose(sol.x, scipy.optimize.minimize_scalar(validation, (0, 1)).x, rtol=1e-5)
