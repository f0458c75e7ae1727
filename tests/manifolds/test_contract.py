"""What every manifold must satisfy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo.manifolds.chart import Chart

MANIFOLDS = {
    "euclidean": (rbo.Euclidean(axes=1), (4,)),
    "sphere": (rbo.Sphere(), (4,)),
    "stiefel": (rbo.Stiefel(), (5, 3)),
    "spd": (rbo.SPD(), (3, 3)),
}


@pytest.fixture(params=MANIFOLDS)
def geometry(request):
    return MANIFOLDS[request.param]


def sample(manifold, shape, dtype=float):
    """Two points, each with two tangent vectors of length 0.7."""
    keys = jax.random.split(jax.random.key(0), 3)
    x = manifold.random_point(keys[0], (2, *shape), dtype)
    tangents = [manifold.random_tangent(key, x) for key in keys[1:]]
    return x, *(0.7 * u / manifold.norm(x, u).reshape(2, *[1] * len(shape)) for u in tangents)


def test_points_stay_on_the_manifold_in_their_dtype(geometry, dtype):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape, dtype)
    for y in (x, manifold.retract(x, u), manifold.exp(x, u), manifold.retract(x, 100 * u)):
        assert y.dtype == dtype
        assert manifold.contains(y).tolist() == [True, True]
    assert not manifold.contains(x * np.nan).any()
    assert_allclose(manifold.project(x, u), u, atol=10 * np.finfo(dtype).eps)


def test_leading_axes_broadcast(geometry):
    manifold, shape = geometry
    x, u, v = sample(manifold, shape)
    assert_allclose(manifold.inner(x, u, v)[1], manifold.inner(x[1], u[1], v[1]))
    fan = manifold.project(x[0], u)
    for move in (manifold.retract, manifold.exp):
        assert_allclose(move(x[0], fan)[1], move(x[0], fan[1]), atol=1e-13)


def test_retraction_and_exponential_start_along_the_tangent(geometry):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape)
    for move in (manifold.retract, manifold.exp):
        assert_allclose(move(x, 0 * u), x, atol=1e-14)
        assert_allclose((move(x, 1e-5 * u) - move(x, -1e-5 * u)) / 2e-5, u, atol=1e-8)


def test_geodesics_have_constant_speed(geometry):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape)
    y, velocity = jax.jvp(lambda t: manifold.exp(x, t * u), (2.0,), (1.0,))
    assert_allclose(manifold.norm(y, velocity), 0.7)
    assert_allclose(manifold.exp(y, -2 * velocity), x, atol=1e-11)


def test_log_and_dist_invert_exp(geometry, dtype):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape, dtype)
    y, tol = manifold.exp(x, u), 200 * np.finfo(dtype).eps
    if isinstance(manifold, rbo.Stiefel):
        for missing in (manifold.log, manifold.dist):
            with pytest.raises(NotImplementedError, match="Stiefel has no formula"):
                missing(x, y)
        return
    assert_allclose(manifold.log(x, y), u, atol=tol)
    assert_allclose(manifold.dist(x, y), 0.7, atol=tol)


def test_transport_lands_in_the_tangent_space(geometry):
    manifold, shape = geometry
    x, u, v = sample(manifold, shape)
    y, velocity = jax.jvp(lambda t: manifold.exp(x, t * u), (1.0,), (1.0,))
    carried = manifold.transport(x, y, v)
    assert_allclose(manifold.project(y, carried), carried, atol=1e-13)
    if not isinstance(manifold, rbo.Stiefel):
        assert_allclose(manifold.transport(x, y, u), velocity, atol=1e-12)
        assert_allclose(manifold.inner(y, carried, velocity), manifold.inner(x, v, u))


def test_gradient_and_hessian_match_differences_along_a_geodesic(geometry):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape)
    weights = np.random.default_rng(0).normal(size=x.shape)
    fn = lambda x: jnp.sum(jnp.sin(weights * x))  # noqa: E731
    before, here, after = (fn(manifold.exp(x, t * u)) for t in (-1e-4, 0, 1e-4))

    euclidean, pull = jax.vjp(jax.grad(fn), x)
    slope = manifold.inner(x, manifold.gradient(x, euclidean), u).sum()
    assert_allclose(slope, (after - before) / 2e-4, rtol=1e-6)
    chart = Chart.at((manifold,), [x], x.dtype)
    m = chart.coordinates([u])
    product = chart.hessian([euclidean], lambda t: pull(t[0]))(m)
    assert_allclose(m @ product, (before - 2 * here + after) / 1e-8, rtol=1e-5)


def test_dimension_is_the_rank_of_the_projection(geometry):
    manifold, shape = geometry
    x, u, _ = sample(manifold, shape)
    projection = jax.jacfwd(manifold.frame(x).project)(u).reshape(x.size, x.size)
    assert np.linalg.matrix_rank(projection, tol=1e-9) == manifold.dimension(x.shape)
