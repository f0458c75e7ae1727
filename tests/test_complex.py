"""Complex variables in every call, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.solvers import EXPORTED, kind_of


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


def squares(z):
    return jnp.sum(jnp.real(z * jnp.conj(z)))


def distance(z, target):
    return squares(z - target)


TARGET, ONES, KEY = normal(0, 3), np.ones(3, complex), jax.random.key(0)
DESIGN, OBSERVED = normal(1, 8, 3), normal(2, 8)
COVARIANCE = (root := normal(3, 4, 9)) @ root.conj().T / 9
PROBLEM = rbo.Bilevel(
    lambda x, y, target: distance(y, target), lambda x, y, _: distance(y, 1j * x) / 2
)


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (rbo.Euclidean(), (3,)),
        (rbo.Sphere(), (2, 3)),
        (rbo.ComplexCircle(), (2, 3)),
        (rbo.Stiefel(), (2, 3)),
        (rbo.Grassmann(), (2, 4, 2)),
    ],
    ids=lambda case: type(case).__name__,
)
def test_the_laws_hold(manifold, shape):
    assert rbo.check_manifold(manifold, shape, dtype=complex) < 1e-5
    x = manifold.random_point(KEY, shape, np.complex64)
    assert x.dtype == np.complex64
    assert manifold.contains(x).all()
    assert manifold.contains(manifold.nearest(np.full(shape, 1j))).all()


def test_the_leading_subspace(dtype):
    matrix, start = (a.astype(np.result_type(dtype, 1j)) for a in (COVARIANCE, np.eye(4, 2)))

    def energy(x):
        return -jnp.vdot(x, matrix @ x).real

    sol, (values, vectors) = (
        rbo.minimize(energy, start, manifold=rbo.Grassmann()),
        np.linalg.eigh(COVARIANCE),
    )
    assert sol.converged
    assert (sol.x.dtype, sol.value.dtype) == (start.dtype, dtype)
    assert_allclose(-sol.value, values[2:].sum(), rtol=100 * np.finfo(dtype).eps)
    assert rbo.Grassmann().dist(sol.x, vectors[:, 2:]) < 3 * np.finfo(dtype).eps ** 0.4


def test_the_nearest_unitary_matrix_and_its_derivatives():
    given, change, weights = normal(4, 3, 3, 3)

    def nearest(a):
        start = np.eye(3, dtype=complex)
        return rbo.minimize(distance, start, (a,), manifold=rbo.Stiefel()).x

    before, after = (scipy.linalg.polar(given + t * change)[0] for t in (-1e-6, 1e-6))
    found, pull = jax.vjp(nearest, given)
    assert_allclose(found, (before + after) / 2, atol=1e-6)
    slope = np.sum(weights * (after - before)).real / 2e-6
    assert_allclose(np.sum(pull(weights)[0] * change).real, slope, rtol=1e-5)


def test_a_hermitian_covariance_by_maximum_likelihood():
    def misfit(x):
        return (jnp.trace(rbo.linalg.logm(x)) + jnp.trace(jnp.linalg.solve(x, COVARIANCE))).real

    sol = rbo.minimize(misfit, np.eye(4, dtype=complex), manifold=rbo.SPD(), tol=1e-9)
    assert sol.converged
    assert_allclose(sol.x, COVARIANCE, atol=1e-8)
    assert_allclose(rbo.linalg.sqrtm(COVARIANCE), scipy.linalg.sqrtm(COVARIANCE), atol=1e-12)


def test_the_complex_lasso_shrinks_each_modulus():
    weights = np.array([0.1, 0.2, 9])
    sol = rbo.minimize(distance, ONES, (TARGET,), penalty=rbo.L1(2 * weights), tol=1e-10)
    assert_allclose(sol.x, TARGET * np.maximum(1 - weights / abs(TARGET), 0), atol=1e-9)
    assert sol.x[2] == 0


@pytest.mark.parametrize("rule", [optax.adam(0.03), rbo.dog(0.1)], ids=["adam", "dog"])
def test_the_bridge_takes_gradients_as_jax_gives_them(rule):
    spaces = {"flat": None, "phases": rbo.ComplexCircle(), "unit": rbo.Sphere()}
    tx, start = rbo.riemannian(rule, spaces), dict.fromkeys(spaces, ONES)
    start["unit"] = ONES / 3**0.5

    def step(carry, _):
        gradients = jax.grad(lambda x: sum(distance(z, TARGET) for z in x.values()))(carry[0])
        updates, state = tx.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    end = jax.lax.scan(step, (start, tx.init(start)), length=3000)[0][0]
    assert_allclose(end["flat"], TARGET, atol=1e-2)
    assert_allclose(end["phases"], TARGET / abs(TARGET), atol=1e-2)
    assert_allclose(end["unit"], TARGET / np.linalg.norm(TARGET), atol=1e-2)


def test_a_tuned_complex_ridge_and_its_hypergradient():
    def lower(x, y):
        return squares(DESIGN @ y - OBSERVED) + distance(y, x)

    def reduced(x):
        gram = DESIGN.conj().T @ DESIGN + np.eye(3)
        return distance(jnp.linalg.solve(gram, DESIGN.conj().T @ OBSERVED + x), TARGET)

    problem = rbo.Bilevel(lambda x, y: distance(y, TARGET), lower)
    expected, link = jax.grad(reduced)(ONES), rbo.hypergradient_link(problem, ONES)
    assert_allclose(rbo.hypergradient(problem, ONES, ONES), expected.conj(), atol=1e-9)
    gradient, state = link.update(None, link.init(ONES), ONES)
    assert_allclose(gradient, expected, rtol=1e-2)
    assert state.y.dtype == complex
    sol = rbo.solve(problem, ONES, ONES, tol=1e-9)
    assert_allclose(sol.y, TARGET, atol=1e-6)
    assert reduced(sol.x) < 1e-12


def test_a_search_calls_numpy_with_complex_points():
    def error(z):
        return np.linalg.norm(np.asarray(z) - TARGET) ** 2

    sol = rbo.search(error, ONES, scale=[1, 1, 2], solver=rbo.xnes(), budget=3000)
    assert_allclose(sol.x, TARGET, atol=1e-4)


def test_the_posterior_of_a_complex_linear_model():
    sol = rbo.infer(lambda z: -squares(DESIGN @ z - OBSERVED), ONES)
    q, precision = sol.distribution, DESIGN.conj().T @ DESIGN
    assert_allclose(sol.x, np.linalg.lstsq(DESIGN, OBSERVED)[0], atol=1e-4)
    assert_allclose(q.variance, np.diag(np.linalg.inv(precision)).real, rtol=1e-3)
    assert_allclose(q.log_prob(sol.x), np.linalg.slogdet(precision / np.pi)[1], rtol=1e-3)
    assert_allclose(np.var(q.sample(KEY, 4000), 0), q.variance, rtol=0.1)


SINGLE = TARGET.astype(np.complex64)
CALLS = {
    "minimax": lambda z: rbo.minimax(lambda x, y: squares(x) - distance(y, x), z, z).y,
    "search": lambda z: rbo.search(squares, z, budget=50).x,
    "ask": lambda z: rbo.ask_tell(z, budget=50).tell(jnp.ones(1)).ask()[0],
    "smooth": lambda z: rbo.homotopy.smooth(squares, z, 0.1).gradient,
    "mixture": lambda z: rbo.infer(lambda z: -squares(z), z, components=2).distribution.sample(KEY),
    "fresh": lambda z: (
        rbo.solve(PROBLEM, z, lambda key: jax.random.normal(key, (3,), z.dtype), (z,), key=KEY).y
    ),
    "closed form": lambda z: (
        rbo.solve(
            PROBLEM,
            z,
            z,
            (z,),
            solver=rbo.double_loop(lower=rbo.parts.closed_form(lambda x, _: 1j * x)),
        ).y
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_other_calls_return_what_they_were_given(name):
    result = jax.eval_shape(CALLS[name], SINGLE)
    assert (result.shape, result.dtype) == (SINGLE.shape, SINGLE.dtype)


@pytest.mark.parametrize("name", [name for name in EXPORTED if name != "kronecker_ngd"])
def test_every_solver_keeps_its_state_and_steps_in_the_dtype(name):
    tx, bilevel = EXPORTED[name](), kind_of(EXPORTED[name]()) == "solve"
    if "smoothed" in EXPORTED[name].keywords:
        tx = EXPORTED[name](smoothed=lambda x, t, target: distance(x, target) + t**2)

    def step(z):
        params = (z, z) if bilevel else z
        state = tx.init(params)
        given = {"value_fn": distance, "problem": PROBLEM, "args": (z,)}
        return (params, state), tx.update(params, state, params, **given)

    before, after = jax.eval_shape(step, SINGLE)
    assert jax.tree.map(lambda a: (a.shape, a.dtype), after) == jax.tree.map(
        lambda a: (a.shape, a.dtype), before
    )


def test_the_checks_follow_jax_and_see_a_missing_conjugate():
    options = {"manifold": rbo.ComplexCircle()}
    assert rbo.check_hessian(distance, ONES, (TARGET,), **options) < 1e-6
    assert rbo.check_gradient(distance, ONES, (TARGET,), gradient=jax.grad(distance)) < 1e-6
    with pytest.raises(AssertionError, match="gradient differs"):
        rbo.check_gradient(distance, ONES, (TARGET,), gradient=lambda z, t: 2 * (z - t))
    with pytest.raises(AssertionError, match="depends on the basis"):
        rbo.check_gradient(
            lambda x: x[0, 0].imag, np.eye(3, 1, dtype=complex), manifold=rbo.Grassmann()
        )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fn": lambda z: jnp.vdot(z, z)}, "must be real. Take .real"),
        ({"manifold": rbo.Positive()}, "Positive takes only real points"),
        ({"manifold": rbo.ComplexCircle(), "x0": np.ones(3)}, "must be complex"),
        ({"bounds": (0, 1)}, "x0 is complex, so it cannot have bounds"),
        ({"penalty": rbo.GroupL1(1.0)}, "can only be a Euclidean L1"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rbo.minimize(**({"fn": squares, "x0": ONES} | keywords))
