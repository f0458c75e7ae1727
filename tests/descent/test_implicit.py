"""Derivatives of solutions, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, invariant, sample

R = np.ones((3, 3)) + 2 * np.eye(3)


def logarithm(a, **keywords):
    """Its x is log a, and its value a - a log a."""
    return rbo.minimize(lambda y: jnp.exp(y) - a * y, jnp.zeros_like(a), **keywords)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_two_orders_in_a_closed_over_value(outer, inner):
    def outputs(a):
        sol = logarithm(a, tol=1e-13)
        return jnp.stack([sol.x, sol.value])

    second, first = jax.jit(outer(lambda a: (inner(outputs)(a),) * 2, has_aux=True))(4.0)
    assert_allclose(first, [0.25, -np.log(4)])
    assert_allclose(second, [-0.0625, -0.25])


def test_float32_and_aux():
    def square(a):
        return rbo.minimize(lambda y, a: (jnp.exp(y) - a * y, a * y), 0 * a, (a,), has_aux=True).aux

    gradient = jax.grad(square)(np.float32(4))
    assert gradient.dtype == np.float32
    assert_allclose(gradient, np.log(4) + 1, rtol=1e-3)


@pytest.mark.parametrize("name", MANIFOLDS)
def test_a_minimiser_follows_its_target_on_every_manifold(name):
    manifold, shape = MANIFOLDS[name]
    x, u, v = (a[0] for a in sample(manifold, shape))

    def target(t):
        return invariant(manifold, manifold.retract(x, u + t * v))

    def found(t):
        # A pull off the manifold as well, so that its curvature matters.
        goal = target(t) + 0.01 * jnp.cos(t + np.arange(target(t).size).reshape(target(t).shape))
        fn = lambda y: jnp.sum((invariant(manifold, y) - goal) ** 2)  # noqa: E731
        sol = rbo.minimize(fn, x, manifold=manifold, tol=1e-11)
        return jnp.sum(jnp.sin(3 * invariant(manifold, sol.x)))

    orders = jax.jit(lambda t: jax.jvp(jax.value_and_grad(found), (t,), (1.0,)))
    (before, _), ((_, slope), (_, curvature)), (after, _) = map(orders, (-1e-3, 0.0, 1e-3))
    assert_allclose(
        [slope, curvature], (np.array(after) - np.array(before)) / 2e-3, rtol=1e-4, atol=1e-6
    )


@pytest.mark.usefixtures("lanes_together")
def test_karcher_mean_at_repeated_eigenvalues():
    def trace(t):
        def spread(y):
            return (1 - t) * rbo.SPD().squared_dist(y, np.eye(3)) + t * rbo.SPD().squared_dist(y, R)

        return jnp.trace(rbo.minimize(spread, np.eye(3), manifold=rbo.SPD(), tol=1e-12).x)

    t, logs = jnp.array([0, 0.5]), np.log([2, 2, 5])
    first, second = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(trace))))(t)
    assert_allclose(first, [2.995732274, 5.559328865])
    assert_allclose(second, np.exp(np.outer(t, logs)) @ logs**2)


def test_where_minimisers_are_not_isolated_only_the_value_has_a_derivative():
    def solve(matrix):
        start = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 2)))[0]
        return rbo.minimize(lambda x: -jnp.sum(x * (matrix @ x)), start, manifold=rbo.Stiefel())

    matrix = jnp.diag(jnp.array([4.0, 3, 2, 1]))
    assert_allclose(jax.grad(lambda a: solve(a).value)(matrix), -np.diag([1, 1, 0, 0]), atol=1e-6)
    assert np.isnan(jax.grad(lambda a: solve(a).x[2, 0])(matrix)).all()


def test_a_saddle_has_no_derivative():
    def x(a):
        return rbo.minimize(lambda y: (y[0] - a) ** 2 - y[1] ** 2, np.zeros(2)).x[0]

    assert_allclose(x(1.0), 1)
    assert np.isnan(jax.grad(x)(1.0))


@pytest.mark.parametrize("field", ["x", "value"])
@pytest.mark.usefixtures("lanes_together")
def test_an_unfinished_lane_is_nan_in_both_modes_unless_it_is_masked(field):
    def lanes(a):
        return jax.vmap(lambda cap: getattr(logarithm(a, max_steps=cap), field))(jnp.array([99, 1]))

    expected = 0.25 if field == "x" else -np.log(4)
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(mode(lanes)(4.0), [expected, np.nan], rtol=1e-6)


def test_an_unfinished_run_is_nan_even_where_the_mixed_derivative_vanishes():
    def median(points):
        return rbo.minimize(lambda x: jnp.abs(x - points).sum(), 0.0).x

    for mode in (jax.jacfwd, jax.jacrev):
        assert np.isnan(mode(median)(jnp.array([1.0, 2, 3.1, 7, 9]))).all()


def test_the_start_and_the_settings_matter_only_to_an_unfinished_run():
    def end(x0, rate, cap):
        return rbo.minimize(lambda y: (y - 1) ** 2, x0, solver=optax.sgd(rate), max_steps=cap).x

    gradient = jax.jit(jax.grad(end, (0, 1)))
    assert_allclose(gradient(3.0, 0.2, 1000), 0)
    assert np.isnan(gradient(3.0, 0.2, 2)).all()


def test_a_manifolds_settings_are_refused():
    def value(metric):
        manifold = rbo.GeneralizedStiefel(metric)
        return rbo.minimize(lambda x: x[1, 0], np.eye(2, 1), manifold=manifold).value

    with pytest.raises(NotImplementedError, match="settings of its manifold"):
        jax.grad(value)(np.eye(2))


def test_unrolling_differentiates_the_steps():
    def end(x0, rate):
        keywords = {"solver": optax.sgd(rate), "max_steps": 7, "unroll": True, "history": True}
        sol = rbo.minimize(lambda y: y**2 / 2, x0, **keywords)
        return sol.x, sol.history.value

    gradient, values = jax.grad(end, (0, 1), has_aux=True)(2.0, 0.1)
    assert_allclose(gradient, [0.9**7, -14 * 0.9**6])
    assert_allclose(values, 2 * 0.81 ** np.arange(8))


@pytest.mark.parametrize("rule", [optax.adam, rbo.adanorm, rbo.dog])
def test_unrolling_on_a_manifold_matches_differences(rule):
    @jax.jit
    @jax.value_and_grad
    def loss(rate):
        keywords = {"manifold": rbo.Stiefel(), "solver": rule(rate), "max_steps": 10}
        fn = lambda x: jnp.sum(jnp.sin(np.arange(6).reshape(3, 2) * x + 1))  # noqa: E731
        return rbo.minimize(fn, np.eye(3, 2), unroll=True, **keywords).value

    assert_allclose(loss(0.05)[1], (loss(0.05 + 1e-7)[0] - loss(0.05 - 1e-7)[0]) / 2e-7, rtol=1e-4)


def test_memory_does_not_follow_the_steps():
    def scratch(steps, unroll):
        def loss(a):
            keywords = {"solver": optax.sgd(0.1), "max_steps": steps, "unroll": unroll}
            return rbo.minimize(lambda y: jnp.sum(jnp.exp(y) - a * y), 0 * a, **keywords).x.sum()

        return (
            jax.jit(jax.grad(loss))
            .lower(np.ones(1000))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(10**6, False) == scratch(100, False)
    assert scratch(10**4, True) < 12 * scratch(100, True)


def with_a_closing_rule(x, target):
    """`|x - target|^2`, through a rule that closes over a value computed here."""
    doubled = 2 * jax.lax.stop_gradient(target) ** 0

    @jax.custom_vjp
    def square(z):
        return z**2

    square.defvjp(lambda z: (z**2, z), lambda z, g: (doubled * z * g,))
    return jnp.sum(square(x - target)) + jnp.sum(target**2)


def with_first_derivatives_only(x, target):
    def on_host(fn, z):
        return jax.pure_callback(fn, z, z, vmap_method="sequential")

    square = jax.custom_vjp(lambda z: on_host(np.square, z))
    square.defvjp(lambda z: (square(z), z), lambda z, g: (on_host(np.negative, -2 * z) * g,))
    return jnp.sum(square(x - target)) + jnp.sum(target**2)


@pytest.mark.parametrize("fn", [with_a_closing_rule, with_first_derivatives_only])
def test_the_minimum_has_a_derivative_wherever_the_objective_has_one(fn):
    def minimum(target):
        sol = rbo.minimize(fn, np.zeros(2), (target,))
        return sol.value, sol.x

    slope, x = jax.grad(minimum, has_aux=True)(np.array([1.0, 2.0]))
    np.testing.assert_allclose([x, slope], [[1, 2], [2, 4]], rtol=1e-5)
