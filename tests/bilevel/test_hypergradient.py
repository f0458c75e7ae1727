import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests import problems

LOGARITHM = rbo.Bilevel(lambda x, y: y, lambda x, y: jnp.exp(y) - x * y)
DOUBLE_WELL = rbo.Bilevel(lambda x, y: y, lambda x, y: (y**2 - 1) ** 2 / 4 - x * y / 2)
QUADRATIC = rbo.Bilevel(
    lambda x, y, h, u, c: u @ y, lambda x, y, h, u, c: y @ h @ y / 2 - x * c @ y
)


@pytest.mark.parametrize(
    "make", [problems.similarity, problems.reweighting, problems.eigenvector, problems.procrustes]
)
def test_equals_the_closed_form_at_any_scale(make, dtype):
    case = make()
    expected = case.true_gradient(case.x0, dtype)
    tol = (1e-4 if dtype is np.float32 else 1e-10) * np.linalg.norm(expected)
    for f_scale, g_scale in [(1, 1), (1e12, 1e-12), (1e-12, 1e12)]:
        gradient = rbo.hypergradient(*case.arguments(dtype, f_scale, g_scale))
        assert gradient.dtype == dtype
        assert_allclose(gradient / f_scale, expected, atol=tol)


def test_the_reference_problem_has_its_known_gradient_norm():
    gradient = rbo.hypergradient(*problems.similarity().arguments())
    assert_allclose(np.sum(gradient**2), 0.0101920654, atol=1e-10)


@pytest.mark.parametrize(("features", "rotated"), [(20, True), (1100, False)])
def test_a_lower_hessian_of_condition_1e6(features, rotated):
    case = problems.ridge(features, rotated=rotated)
    expected = case.true_gradient(case.x0)
    assert_allclose(
        rbo.hypergradient(*case.arguments()), expected, atol=1e-8 * np.abs(expected).max()
    )


@pytest.mark.parametrize("start", [0.0, -200.0, 100.0])
def test_a_far_lower_start(start):
    assert_allclose(rbo.hypergradient(LOGARITHM, 4.0, start), 0.25, rtol=1e-12)


def test_an_unfinished_lower_solve_is_refused():
    with pytest.raises(RuntimeError, match="LOWER_NOT_CONVERGED"):
        rbo.hypergradient(LOGARITHM, 4.0, 0.0, max_steps=3)
    sol = rbo.solve(LOGARITHM, 4.0, 0.0, solver=rbo.rhgd(0.05, lower_steps=3), max_steps=0)
    assert sol.status == rbo.Status.LOWER_NOT_CONVERGED
    assert_allclose(sol.grad_norm, 0.25, rtol=1e-6)


def test_a_lower_start_on_a_maximum_is_left():
    assert_allclose(rbo.hypergradient(DOUBLE_WELL, 0.0, 0.0), 0.25)


@pytest.mark.parametrize(
    ("hessian", "u", "c", "status"),
    [
        ([[1, 1], [1, 1]], [1, 0], [1, 1], "SINGULAR_HESSIAN"),
        ([[0.1, 0.3], [0.3, 0.9]], [1, 0], [1, 3], "SINGULAR_HESSIAN"),
        ([[1, 0], [0, 0]], [1, 1], [1, 0], "SINGULAR_HESSIAN"),
        ([[0, 0], [0, 0]], [1, 0], [0, 0], "SINGULAR_HESSIAN"),
        ([[1, 0], [0, -1]], [1, 0], [1, 0], "LOWER_NOT_MINIMUM"),
        ([[1, 0], [0, 0]], [1, 0], [1, 1], "SINGULAR_HESSIAN"),
        ([[1, 0], [0, np.nan]], [1, 0], [1, 1], "NON_FINITE"),
    ],
)
def test_no_lower_solution_means_no_number(hessian, u, c, status, dtype):
    x, y0, *args = (np.array(a, dtype) for a in (1, [0, 0], hessian, u, c))
    with pytest.raises(RuntimeError, match=status):
        rbo.hypergradient(QUADRATIC, x, y0, args)


@pytest.mark.usefixtures("lanes_together")
def test_a_traced_failure_is_nan_in_its_own_lane():
    hessians = np.array([np.eye(2), np.ones((2, 2))])
    run = lambda h: rbo.hypergradient(QUADRATIC, 1.0, [0, 0], (h, [1.0, 0], [1.0, 1]))  # noqa: E731
    assert_allclose(jax.vmap(run)(hessians), [1, np.nan])


def test_a_tiny_eigenvalue_is_not_ignored(dtype):
    weights = np.array([1, 1e-6], dtype)
    args = (np.diag(weights), np.ones(2, dtype), weights)
    assert_allclose(rbo.hypergradient(QUADRATIC, dtype(1), np.ones(2, dtype), args), 2, rtol=1e-5)


def test_a_hessian_that_is_all_curvature():
    problem = rbo.Bilevel(lambda x, y: y[1], lambda x, y: -3 * y[0] - x * y[1], None, rbo.Sphere())
    for start in ([1, 0], [-0.6, -0.8]):
        assert_allclose(rbo.hypergradient(problem, 4, start), 9 / 125)


def test_a_karcher_mean_that_starts_at_repeated_eigenvalues():
    spd, r = rbo.SPD(), np.ones((3, 3)) + 2 * np.eye(3)

    def lower(x, y):
        return (1 - x) * spd.squared_dist(y, np.eye(3)) / 2 + x * spd.squared_dist(y, r) / 2

    problem = rbo.Bilevel(lambda x, y: jnp.trace(y), lower, y_manifold=spd)
    assert_allclose(rbo.hypergradient(problem, 0.0, np.eye(3)), np.log(20))
    assert_allclose(rbo.hypergradient(problem, 0.5, np.eye(3)), 5.559328865)


def test_the_result_is_riemannian_on_spd():
    c, x = np.array([[1.0, 2], [2, -1]]), np.array([[2.0, 1], [1, 3]])
    problem = rbo.Bilevel(
        lambda x, y: jnp.vdot(c, y), lambda x, y: jnp.sum((y - x) ** 2), rbo.SPD()
    )
    assert_allclose(rbo.hypergradient(problem, x, np.zeros((2, 2))), x @ c @ x)


def test_a_lower_objective_with_a_custom_vjp():
    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(lambda y: (exp(y),) * 2, lambda saved, ct: (saved * ct,))
    problem = rbo.Bilevel(LOGARITHM.upper, lambda x, y: exp(y) - x * y)
    assert_allclose(rbo.hypergradient(problem, 4.0, 0.0), 0.25)
