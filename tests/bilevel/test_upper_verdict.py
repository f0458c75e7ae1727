"""The verdict of a bilevel problem: in any units, and with whichever derivatives exist."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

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
