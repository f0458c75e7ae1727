"""Likelihoods whose minimum is far from the start, along a path that is nearly straight."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo


def gaussian(covariance, scatter):
    return jnp.linalg.slogdet(covariance)[1] + jnp.trace(jnp.linalg.solve(covariance, scatter))


def variances(v, scatter):
    return jnp.sum(jnp.log(v) + scatter / v)


@pytest.mark.parametrize(
    "solver",
    [rbo.lbfgs(), rbo.conjugate_gradient(), rbo.barzilai_borwein()],
    ids=["lbfgs", "cg", "bb"],
)
def test_a_retraction_that_folds_back(solver, dtype):
    shape = np.array([[2, 1, 0], [1, 2, 0], [0, 0, 1]])
    for size in (0.03, 1e-2, 1e-4, 1e-6, 1e4):
        cases = (gaussian, np.eye(3), size * shape, rbo.SPD()), (variances, 1, size, rbo.Positive())
        for fn, start, truth, manifold in cases:
            sol = rbo.minimize(fn, dtype(start), (dtype(truth),), manifold=manifold, solver=solver)
            assert sol.converged, (size, manifold, sol.status)
            assert_allclose(sol.x, truth, atol=2e-3 * size)


def test_the_same_above_a_lower_problem():
    problem = rbo.Bilevel(
        lambda x, y: variances(y, 1e-3), lambda x, y: (y - x) ** 2, rbo.Positive(), rbo.Positive()
    )
    sol = rbo.solve(problem, 1.0, 1.0)
    assert sol.converged
    assert_allclose(sol.x, 1e-3, rtol=1e-5)


def test_a_large_value_does_not_end_a_run_early(dtype):
    sol = rbo.minimize(lambda rate: rate - 1000 * jnp.log(rate), dtype(1))
    assert sol.converged
    assert_allclose(sol.x, 1000, rtol=1e-3 if dtype is np.float32 else 1e-6)
