import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests import problems

FAMILIES = {
    "similarity": problems.similarity,
    "rotated ridge": problems.ridge,
    "scaled ridge": lambda seed: problems.ridge(rotated=False, seed=seed),
    "reweighting": problems.reweighting,
    "sphere": problems.eigenvector,
    "stiefel": problems.procrustes,
}
SCALES = [(1, 1), (1e6, 1), (1e-6, 1), (1, 1e6), (1, 1e-6), (1e12, 1e-12), (1e-12, 1e12)]
OUT_OF_PRECISION = (rbo.Status.PRECISION_LIMIT, rbo.Status.SINGULAR_HESSIAN)


@pytest.mark.parametrize("family", FAMILIES)
def test_converges_untouched_by_the_exact_hypergradient(family, dtype):
    fall = 1e-7 if dtype is np.float64 else 1e-4
    for seed in range(3):
        case = FAMILIES[family](seed=seed)
        first = case.true_norm(case.x0, dtype)
        for scales in SCALES:
            sol = rbo.solve(*case.arguments(dtype, *scales))
            assert sol.x.dtype == sol.y.dtype == sol.value.dtype == dtype
            if sol.converged:
                assert case.true_norm(sol.x, dtype) <= 1.5 * fall * first
            else:
                assert dtype is np.float32
                assert "ridge" in family
                assert sol.status in OUT_OF_PRECISION
                assert case.true_norm(sol.x, dtype) <= 0.01 * first


@pytest.mark.parametrize("family", ["similarity", "rotated ridge"])
def test_no_tolerance_is_falsely_certified(family, dtype):
    verdicts = set()
    for seed in range(3):
        case = FAMILIES[family](seed=seed)
        for tol in np.geomspace(1e-2, 1e-18, 17):
            sol = rbo.solve(*case.arguments(dtype), tol=tol)
            verdicts.add(sol.status)
            assert not sol.converged or case.true_norm(sol.x, dtype) <= tol
    assert rbo.Status.CONVERGED in verdicts
    assert verdicts - {rbo.Status.CONVERGED} <= set(OUT_OF_PRECISION)
    assert sol.status in OUT_OF_PRECISION


def test_the_reference_problem_and_a_restart_from_its_solution(dtype):
    case = problems.similarity()
    problem, _, _, args = case.arguments(dtype)
    sol, tol = rbo.solve(*case.arguments(dtype)), 1e-8 if dtype is np.float64 else 1e-6
    for _ in range(4):
        assert sol.converged
        assert_allclose(sol.value, -0.21003978, atol=tol)
        expected = problems.similarity_solution(np.asarray(sol.x, float), *case.data)
        assert_allclose(sol.y, expected, atol=100 * tol)
        sol = rbo.solve(problem, sol.x, sol.y, args)


def _mixture(x, y, a, b, c, d, centre, offset):
    z = y - centre
    # Masking the argument keeps an unused term from overflowing.
    wall, root = jnp.cosh(jnp.where(b == 0, 0, z)), jnp.sqrt(jnp.where(d == 0, 1, z))
    return offset + a * z**2 + b * wall + c * z + d * root


SCALAR = rbo.Bilevel(_mixture, lambda x, y, *_: (y - x) ** 2)


def solve_scalar(dtype, x0, a=0, b=0, c=0, d=0, centre=0, offset=0):
    x0, *args = (np.array(value, dtype) for value in (x0, a, b, c, d, centre, offset))
    return rbo.solve(SCALAR, x0, np.zeros((), dtype), args)


@pytest.mark.parametrize(
    "settings",
    [
        {"x0": 40, "b": 1, "centre": 1},
        {"x0": 40, "b": 1, "centre": 1, "offset": 100},
        {"x0": 0, "a": 1, "centre": 1e6},
        {"x0": 1e6, "a": 1, "centre": 1},
        {"x0": 0, "a": 1, "centre": 1e-6},
        {"x0": 3, "a": 1},
        {"x0": 0, "a": 1},
        {"x0": 2, "a": 1, "centre": 2},
        {"x0": 0, "a": 1, "centre": 2, "offset": 1e9},
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_the_default_tolerance_finds_the_minimum_at_any_scale(settings, dtype):
    sol = solve_scalar(dtype, **settings)
    assert sol.converged
    rtol = 1e-2 if dtype is np.float32 else 1e-5
    assert_allclose(sol.x, settings.get("centre", 0), rtol=rtol, atol=rtol * 1e-6)


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({"c": 1}, {"DIVERGED"}),
        ({"a": -1}, {"DIVERGED"}),
        ({"d": -1}, {"DIVERGED"}),
        ({"d": 1}, {"NON_FINITE", "STALLED"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_an_objective_without_a_smooth_minimum_is_not_converged(settings, statuses, dtype):
    sol = solve_scalar(dtype, 1, **settings)
    assert str(sol.status) in statuses
    assert np.isfinite([sol.x, sol.y, sol.value]).all()


def _beside_a_valley(x, y, centre, stiffness):
    return stiffness * (y[0] - centre) ** 2 + 100 * (y[2] - y[1] ** 2) ** 2 + (1 - y[1]) ** 2


LOPSIDED = rbo.Bilevel(_beside_a_valley, lambda x, y, *_: jnp.sum((y - x) ** 2))


@pytest.mark.parametrize("args", [(1e2, 1), (1e3, 1), (1, 1e4), (1, 1e6), (1, 1e9)], ids=str)
def test_one_large_or_stiff_variable_does_not_hide_the_others(args, dtype):
    x0 = np.array([0, -1.2, 1], dtype)
    sol = rbo.solve(LOPSIDED, x0, 0 * x0, tuple(map(dtype, args)))
    assert sol.converged
    assert_allclose(sol.x, [args[0], 1, 1], rtol=1e-2 if dtype is np.float32 else 1e-5)


def test_a_large_intercept_does_not_hide_a_point_on_the_sphere(dtype):
    problem = rbo.Bilevel(
        lambda x, y, intercept: (y[0] - intercept) ** 2 - y[1],
        lambda x, y, _: (y[0] - x[0]) ** 2 + (y[1] - x[1][0]) ** 2,
        x_manifold=(None, rbo.Sphere()),
    )
    starts = (dtype(0), np.array([0, 1], dtype)), np.zeros(2, dtype)
    for intercept in np.geomspace(1e5, 1e8, 40, dtype=dtype):
        sol = rbo.solve(problem, *starts, (intercept,))
        assert sol.converged
        assert_allclose(sol.x[1], [1, 0], atol=1e-3)


def test_a_lasso_lower_level_fails_with_the_true_value_of_its_pair():
    problem = rbo.Bilevel(
        lambda x, y: jnp.sum((y - np.array([1, 0, 0])) ** 2),
        lambda x, y: jnp.sum((y - np.array([2, 0.1, -0.1])) ** 2 + jnp.exp(x) * jnp.abs(y)),
    )
    sol = rbo.solve(problem, 0.0, np.zeros(3))
    assert sol.status == rbo.Status.LOWER_NOT_CONVERGED
    assert_allclose(sol.value, problem.upper(sol.x, sol.y))


def test_a_kink_stalls():
    problem = rbo.Bilevel(lambda x, y: jnp.abs(y - 0.3), lambda x, y: (y - x) ** 2)
    sol = rbo.solve(problem, 2.0, 0.0)
    assert sol.status == rbo.Status.STALLED
    assert_allclose(sol.x, 0.3)


def test_an_unknown_that_neither_level_reads_does_no_harm():
    problem = rbo.Bilevel(lambda x, y: (y[0] - 1) ** 2, lambda x, y: (y[0] - x) ** 2)
    for solver in (None, rbo.adarhd()):
        sol = rbo.solve(problem, 0.0, [0, 0], solver=solver)
        assert sol.converged
        assert_allclose(sol.x, 1, rtol=1e-5)


def test_a_user_preconditioner_replaces_the_built_in_one():
    def inverse(x, y, r, f_scale, g_scale, a, *_):
        return jnp.linalg.solve(a.T @ a / len(a) + jnp.diag(jnp.exp(x)), r)

    case = problems.ridge()
    sol = rbo.solve(*case.arguments(), solver=rbo.implicit_lbfgs(preconditioner=inverse))
    assert sol.converged
    assert case.true_norm(sol.x) < 1e-6 * case.true_norm(case.x0)
    assert sol.counts.hessian_products < 3 * sol.counts.lower_gradients


def test_a_large_badly_scaled_lower_problem():
    size = 20_000
    scales, target = np.geomspace(1e-3, 1e3, size), np.random.default_rng(0).normal(size=size)
    problem = rbo.Bilevel(
        lambda x, y, s, t: jnp.mean((y - s * t / (s + 2)) ** 2),
        lambda x, y, s, t: jnp.sum(s * (y - t) ** 2 + jnp.exp(x) * y**2),
    )
    sol = rbo.solve(problem, -8.0, np.zeros(size), (scales, target))
    assert sol.converged
    assert_allclose(sol.x, np.log(2), rtol=1e-6)
    assert sol.counts.hessian_products < 3000
