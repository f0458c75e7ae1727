"""Singular lower Hessians, against the same problems with their symmetry taken out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo


def softmax(dtype, pin=0.0, upper_pin=0.0):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2, 60, 6))
    labels = (inputs[..., :3] + rng.normal(size=(2, 60, 3))).argmax(-1)
    inputs = (inputs * np.geomspace(0.1, 10, 6)).astype(dtype)

    def loss(y, part):
        outputs = inputs[part] @ y[0] + y[1]
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels[part]).mean()

    problem = rbo.Bilevel(
        lambda x, y: loss(y, 1) + upper_pin * y[1].sum(),
        lambda x, y: loss(y, 0) + jnp.exp(x) * jnp.sum(y[0] ** 2) + pin * y[1].sum() ** 2,
    )
    return problem, dtype(-2), (np.zeros((6, 3), dtype), np.zeros(3, dtype))


def subspace(dtype, manifold):
    rng = np.random.default_rng(0)
    a, b = (np.cov(m * np.c_[[4, 3, 1, 1, 1]]).astype(dtype) for m in rng.normal(size=(2, 5, 40)))
    problem = rbo.Bilevel(
        lambda x, y: 0.1 * x @ x - jnp.sum(y * (b @ y)),
        lambda x, y: -jnp.sum(y * (a @ y)) - jnp.sum(x @ y @ y.T),
        y_manifold=manifold,
    )
    return problem, np.full(5, 0.3, dtype), np.linalg.qr(rng.normal(size=(5, 2)))[0].astype(dtype)


PAIRS = {
    "a free bias": lambda dtype: (softmax(dtype), softmax(dtype, pin=0.1)),
    "a basis": lambda dtype: (subspace(dtype, rbo.Stiefel()), subspace(dtype, rbo.Grassmann())),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_shared_symmetry_has_a_hypergradient(name, dtype):
    ours, truth = (rbo.hypergradient(*case) for case in PAIRS[name](dtype))
    assert_allclose(ours, truth, atol=1e3 * np.finfo(dtype).eps * np.abs(truth).max())


@pytest.mark.parametrize("name", PAIRS)
def test_a_shared_symmetry_is_certified(name, dtype):
    symmetric, plain = PAIRS[name](dtype)
    tol = 1e-4 if dtype == np.float32 else 1e-8
    sol = rbo.solve(*symmetric, tol=tol)
    assert sol.converged
    assert np.linalg.norm(rbo.hypergradient(plain[0], sol.x, plain[2])) <= tol


def test_an_upper_objective_that_reads_the_free_direction_is_refused(dtype):
    with pytest.raises(RuntimeError, match="SINGULAR_HESSIAN"):
        rbo.hypergradient(*softmax(dtype, upper_pin=0.01))


def test_a_flat_direction_that_x_would_tilt_is_refused(dtype):
    # y[1] is the cube root of x, so F has a cusp here.
    problem = rbo.Bilevel(
        lambda x, y: y[0] + y[1] ** 2, lambda x, y: (y[0] - x) ** 2 + y[1] ** 4 - x * y[1]
    )
    with pytest.raises(RuntimeError, match="SINGULAR_HESSIAN"):
        rbo.hypergradient(problem, dtype(0), np.zeros(2, dtype))


def test_the_derivative_of_a_symmetric_solution():
    def solution(target):
        problem = rbo.Bilevel(
            lambda x, y: (y.sum() - target) ** 2 + x**2, lambda x, y: (y.sum() - 2 * x) ** 2
        )
        return rbo.solve(problem, 1.0, np.zeros(2)).x

    assert_allclose(jax.value_and_grad(solution)(1.0), [0.4, 0.4], rtol=1e-6)


def test_elsewhere_the_default_goes_on_damped_also_under_jit_and_vmap():
    def run(penalty):
        # Without the penalty nothing determines y[0] - y[1], which stays as it starts.
        problem = rbo.Bilevel(
            lambda x, y: (y[0] - 1) ** 2,
            lambda x, y: (y.sum() - x) ** 2 + penalty * (y[0] - y[1]) ** 2,
        )
        return rbo.solve(problem, 0.0, np.zeros(2))

    both = jax.jit(jax.vmap(run))(np.array([0.0, 1]))
    assert list(both.status) == [rbo.Status.DAMPED, rbo.Status.CONVERGED]
    assert_allclose(both.x, 2, rtol=0.01)
    assert run(0.0).status == rbo.Status.DAMPED
