"""What every manifold must satisfy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo.manifolds.chart import Chart
from tests.geometries import MANIFOLDS, invariant, sample

FACTORS = ["low rank", "one factor"]
NO_EXP = ["couplings", "fixed rank", *FACTORS]
NO_LOG = [*NO_EXP, "stiefel", "generalized stiefel", "complex stiefel"]
NOT_PARALLEL = [*NO_LOG, "grassmann", "generalized grassmann", "rotations", "bures-wasserstein"]
NOT_PARALLEL += ["poses"]


def all_but(names=()):
    return pytest.mark.parametrize("name", [name for name in MANIFOLDS if name not in names])


@functools.cache
def drawn(name, dtype=np.float64):
    manifold, shape = MANIFOLDS[name]
    return manifold, *sample(manifold, shape, dtype)


@all_but()
def test_the_laws_hold(name):
    manifold, shape = MANIFOLDS[name]
    assert rbo.check_manifold(manifold, (2, *shape)) < 1e-5


@all_but()
def test_points_stay_on_the_manifold_in_their_dtype(name, dtype):
    manifold, x, u, _ = drawn(name, dtype)
    for y in (x, manifold.retract(x, u), manifold.retract(x, 20 * u)):
        assert y.dtype == dtype
        assert manifold.contains(y).tolist() == [True, True]
    assert not manifold.contains(x * np.nan).any()
    assert_allclose(manifold.project(x, u), u, atol=20 * np.finfo(dtype).eps)


@all_but()
def test_leading_axes_broadcast(name):
    manifold, x, u, _ = drawn(name)
    fan = manifold.project(x[0], u)
    assert_allclose(manifold.retract(x[0], fan)[0], manifold.retract(x, u)[0], atol=1e-13)
    assert_allclose(manifold.norm(x[0], fan)[0], 0.2)


@all_but(NO_EXP)
def test_geodesics_have_constant_speed_and_transport_follows_them(name):
    manifold, x, u, v = drawn(name)
    y, velocity = jax.jit(lambda: jax.jvp(lambda t: manifold.exp(x, t * u), (1.0,), (1.0,)))()
    assert_allclose(manifold.norm(y, velocity), 0.2)
    assert_allclose(manifold.exp(y, -velocity), x, atol=1e-11)
    if name not in NOT_PARALLEL:
        assert_allclose(manifold.transport(x, y, u), velocity, atol=1e-12)
        carried = manifold.transport(x, y, v)
        assert_allclose(manifold.inner(y, carried, velocity), manifold.inner(x, v, u))


@all_but(NO_LOG)
def test_log_and_dist_invert_exp(name, dtype):
    manifold, x, u, _ = drawn(name, dtype)
    y, tol = manifold.exp(x, u), 200 * np.finfo(dtype).eps
    assert y.dtype == dtype
    assert_allclose(manifold.log(x, y), u, atol=tol)
    assert_allclose(manifold.dist(x, y), 0.2, atol=tol)
    assert_allclose(manifold.log(x, x), 0, atol=tol)
    assert_allclose(manifold.dist(x, x), 0, atol=tol)


@pytest.mark.parametrize("name", NO_LOG)
def test_a_missing_formula_raises(name):
    manifold, x, *_ = drawn(name)
    for missing in (manifold.log, manifold.dist, *([manifold.exp] if name in NO_EXP else [])):
        with pytest.raises(NotImplementedError, match="has no formula"):
            missing(x, x)


@all_but(NO_LOG)
def test_half_the_squared_distance_has_the_identity_hessian_at_equal_points(name):
    manifold, x, u, _ = drawn(name)

    @jax.jit
    def derivatives(x, u):
        gradient = jax.grad(lambda y: manifold.squared_dist(y, x).sum() / 2)
        euclidean, pull = jax.vjp(gradient, x)
        chart = Chart.at((manifold,), [x], x.dtype)
        m = chart.coordinates([u])
        product = chart.hessian([euclidean], lambda t: pull(t[0]))(m)
        return chart.gradient([euclidean]), chart.project(product), m

    gradient, product, m = derivatives(x, u)
    assert_allclose(gradient, 0, atol=1e-12)
    assert_allclose(product, m, atol=1e-9)


@all_but()
def test_gradient_and_hessian_match_differences_along_a_second_order_curve(name):
    manifold, x, u, _ = drawn(name)
    weights = np.random.default_rng(0).normal(size=invariant(manifold, x).shape)
    fn = lambda x: jnp.sum(jnp.sin(weights * invariant(manifold, x)))  # noqa: E731
    move = manifold.retract if name in NO_EXP else manifold.exp
    # The laws check `bend`, which a retraction that only adds leaves out.
    bend = (frame := manifold.frame(x)).bend(frame.coordinates(u)) if name in FACTORS else 0
    before, here, after = (fn(move(x, t * u + t**2 * bend)) for t in (-3e-4, 0, 3e-4))

    @jax.jit
    def derivatives(x, u):
        euclidean, pull = jax.vjp(jax.grad(fn), x)
        chart = Chart.at((manifold,), [x], x.dtype)
        m = chart.coordinates([u])
        product = chart.hessian([euclidean], lambda t: pull(t[0]))(m)
        return manifold.inner(x, manifold.gradient(x, euclidean), u).sum(), m @ product

    slope, curvature = derivatives(x, u)
    assert_allclose(slope, (after - before) / 6e-4, rtol=1e-6)
    assert_allclose(curvature, (before - 2 * here + after) / 9e-8, rtol=1e-5, atol=1e-7)
