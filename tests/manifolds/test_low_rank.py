"""Factors as users hold them, against the singular value decomposition."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from examples import large_completion

RNG, SPACE, KEY = np.random.default_rng(0), rbo.LowRank(), jax.random.key(0)
MATRIX, CHANGE = RNG.normal(size=(2, 6, 5))
START = RNG.normal(size=(6, 2)), RNG.normal(size=(5, 2))


def truncated(matrix, shrink=0.0):
    left, values, right = np.linalg.svd(matrix)
    return left[:, :2] * (values[:2] - shrink) @ right[:2]


def product(factors):
    return factors[0] @ factors[-1].T


def misfit(factors, matrix=MATRIX):
    return jnp.sum((product(factors) - matrix) ** 2) / 2


def test_operations_on_a_pair_follow_the_scaled_metric():
    x = left, right = SPACE.random_point(KEY, ((6, 2), (5, 2)))
    u, v = START
    squared = np.trace(right.T @ right @ u.T @ u) + np.trace(left.T @ left @ v.T @ v)
    assert_allclose(SPACE.norm(x, START) ** 2, squared)
    assert_allclose(
        rbo.Product({"w": SPACE}).norm({"w": x, "b": 1.0}, {"w": START, "b": 0.0}) ** 2, squared
    )
    euclidean = jax.grad(misfit)(x)
    assert_allclose(SPACE.gradient(x, euclidean)[0], euclidean[0] @ np.linalg.inv(right.T @ right))
    assert SPACE.norm(x, SPACE.project(x, (left, -right))) < 1e-12
    assert SPACE.dimension(((6, 2), (5, 2))) == 18
    assert rbo.check_manifold(SPACE, ((6, 2), (5, 2))) < 1e-5


@pytest.mark.parametrize("factors", [2, 1])
def test_the_best_approximation_and_its_derivative(factors):
    matrix, change = (MATRIX, CHANGE) if factors == 2 else (MATRIX @ MATRIX.T, CHANGE @ CHANGE.T)

    def best(matrix):
        return product(rbo.minimize(misfit, START[:factors], (matrix,), manifold=SPACE).x)

    found, slope = jax.jvp(best, (matrix,), (change,))
    before, after = (truncated(matrix + t * change) for t in (-1e-6, 1e-6))
    assert_allclose(found, truncated(matrix), atol=1e-5)
    assert_allclose(slope, (after - before) / 2e-6, atol=1e-4)


def test_a_ridge_on_the_factors_shrinks_the_singular_values(dtype):
    def penalised(x):
        ridge = sum(jnp.sum(factor**2) for factor in x.values()) / 4
        return misfit((x["L"], x["R"]), MATRIX.astype(dtype)) + ridge

    start = {"L": 30 * START[0].astype(dtype), "R": START[1].astype(dtype)}
    sol = rbo.minimize(penalised, start, manifold=SPACE)
    assert sol.converged
    assert_allclose(
        sol.x["L"] @ sol.x["R"].T, truncated(MATRIX, 0.5), atol=10 * np.finfo(dtype).eps ** 0.4
    )


def test_the_steps_hardly_depend_on_the_condition():
    left, right = RNG.normal(size=(2, 80, 3))
    seen, start = RNG.random((80, 80)) < 0.7, (left + RNG.normal(size=(80, 3)) / 3, right)
    for scales in (np.ones(3), np.array([1, 0.1, 0.01])):
        matrix = left * scales @ right.T
        sol = rbo.least_squares(
            lambda x, matrix: (product(x) - matrix)[seen],
            (start[0] * scales, right),
            (matrix,),
            manifold=SPACE,
        )
        assert sol.converged
        assert sol.steps < 15
        assert_allclose(product(sol.x), matrix, atol=1e-8)


def test_a_pair_in_an_optax_loop():
    tx = rbo.riemannian(optax.sgd(0.3), {"w": SPACE})
    start = {"b": jnp.ones(2), "w": jax.device_put(START)}

    def step(carry, _):
        updates, state = tx.update(jax.grad(lambda x: misfit(x["w"]))(carry[0]), *carry[::-1])
        return (optax.apply_updates(carry[0], updates), state), None

    end = jax.lax.scan(step, (start, tx.init(start)), length=500)[0][0]
    assert_allclose(product(end["w"]), truncated(MATRIX), atol=1e-6)


def test_a_pair_at_the_lower_level():
    problem = rbo.Bilevel(
        lambda x, y: jnp.sum(product(y) * CHANGE),
        lambda x, y: misfit(y, MATRIX + x * CHANGE),
        y_manifold=SPACE,
    )
    before, after = (np.sum(truncated(MATRIX + t * CHANGE) * CHANGE) for t in (-1e-6, 1e-6))
    assert_allclose(rbo.hypergradient(problem, 0.0, START), (after - before) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ((START[0], START[1].T), "factor on LowRank is tall"),
        ((START[0], np.eye(5, 3)), "stands for L @ R.T"),
        ((*START, START[1]), "one factor or two"),
        ((START[0], 0 * START[1]), "x0.1 is not on LowRank"),
    ],
)
def test_mistakes_are_named(start, message):
    with pytest.raises(ValueError, match=message):
        rbo.minimize(misfit, start, manifold=SPACE, tol=1e-3)


def test_a_term_that_only_a_rotation_shows_is_seen_from_a_tiny_start():
    factor = np.eye(4, 2)

    def varimax(y):
        return misfit((y,), factor @ factor.T) - jnp.sum(y**4) / 100

    sol = rbo.minimize(varimax, 1e-5 * START[0][:4], manifold=SPACE, tol=1e-9)
    assert np.linalg.norm(jax.grad(varimax)(sol.x)) < 1e-7
    assert_allclose(np.sort(abs(sol.x[:2]), axis=None), [0, 0, 1.01, 1.01], atol=1e-3)


def test_ill_conditioned_completion_from_random_starts():
    for seed in range(3):
        start, truth, data = large_completion.make_problem(300, 5, 30_000, 100, seed)
        sol = rbo.minimize(large_completion.misfit, start, data, manifold=SPACE, max_steps=300)
        assert sol.converged
        assert_allclose(product(sol.x), product(truth), atol=1e-6)
