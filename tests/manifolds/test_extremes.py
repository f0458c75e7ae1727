"""Cut loci, boundaries, far points and extreme scales, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, sample

BALL, LORENTZ = rbo.PoincareBall(), rbo.Lorentz()
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]


@pytest.mark.parametrize(
    ("k", "precision", "distance"), [(20, np.float32, 14.556090), (30, float, 21.4875625969)]
)
def test_ball_distance_near_the_boundary(k, precision, distance):
    origin, far = np.array([[0, 0], [1 - 2.0**-k, 0]], precision)
    assert_allclose(BALL.dist(origin, far), distance, rtol=1e-6 if k == 20 else 1e-10)
    assert_allclose(BALL.norm(far, BALL.log(far, origin)), distance, rtol=1e-5)
    assert_allclose(BALL.norm(far, BALL.transport(origin, far, far[::-1])), 2, rtol=1e-5)


def test_ball_steps_stay_inside_and_outside_has_no_distance(dtype):
    x = np.array([0.6, 0.0], dtype)
    assert BALL.contains(BALL.exp(x, np.array([1e6, 1e6], dtype)))
    points = BALL.random_point(jax.random.key(0), (1000, 7), dtype)
    for _ in range(30):
        points = BALL.retract(points, points + 0.1 * points[::-1])
    assert BALL.contains(points).all()
    assert not BALL.contains([1, 0])
    assert np.isnan(BALL.dist([2, 0], [0, 2]))


@pytest.mark.parametrize("r", [1e-14, 1e-3, 0.17, 0.18, 5, 60, 300])
def test_lorentz_far_from_the_origin(r):
    origin, far = np.array([[1, 0, 0], [np.cosh(r), np.sinh(r), 0]])
    assert LORENTZ.contains(far)
    assert_allclose(LORENTZ.dist(origin, far), r, rtol=1e-14)
    assert_allclose(LORENTZ.log(origin, far), [0, r, 0], rtol=1e-13, atol=1e-12 * r)
    assert_allclose(LORENTZ.exp(origin, [0, r, 0]), far, rtol=1e-13)


def test_lorentz_tells_near_points_apart_far_out():
    x, y = (np.array([np.cosh(r), np.sinh(r), 0]) for r in (20, 20.001))
    assert_allclose(LORENTZ.dist(x, y), 1e-3, rtol=1e-4)


@pytest.mark.parametrize("curvature", [-1e-14, 2.5, -1e14])
def test_curvature_scales_both_models(curvature):
    radius = abs(curvature) ** -0.5
    ball, sheet = rbo.PoincareBall(curvature=curvature), rbo.Lorentz(curvature=curvature)
    assert_allclose(ball.dist([0, 0], [radius * np.tanh(1), 0]), 2 * radius)
    assert_allclose(sheet.dist([radius, 0], [radius * np.cosh(2), radius * np.sinh(2)]), 2 * radius)


@pytest.mark.parametrize("angles", [(1e-9, 0), (0.3, 0.3), (np.pi / 2 - 1e-6, 1), (np.pi / 2,) * 2])
def test_grassmann_principal_angles(angles):
    manifold, x = rbo.Grassmann(), TURN[:, :2]
    y = (x * np.cos(angles) + TURN[:, 2:] * np.sin(angles)) @ [[0.6, 0.8], [0.8, -0.6]]
    assert_allclose(manifold.dist(x, y), np.hypot(*angles), atol=1e-14)
    end = manifold.exp(x, manifold.log(x, y))
    assert_allclose(end @ end.T, y @ y.T, atol=1e-13)


def test_grassmann_retraction_keeps_signs():
    x = np.array([[1, 2], [2, 1], [2, -2]]) / 3
    assert_allclose(rbo.Grassmann().retract(x, 0 * x), x)


@pytest.mark.parametrize("angles", [(1e-9, 0), (2, 2), (np.pi - 1e-6, 0.5), (np.pi, 1)])
def test_rotations_up_to_a_half_turn(angles):
    manifold = rbo.SpecialOrthogonal()
    spin = TURN @ np.kron(np.diag(angles), [[0, -1], [1, 0]]) @ TURN.T
    rotation = scipy.linalg.expm(spin)
    assert_allclose(manifold.dist(np.eye(4), rotation), np.linalg.norm(spin), atol=1e-13)
    expected = np.nan * spin if np.pi in angles else spin
    assert_allclose(manifold.log(np.eye(4), rotation), expected, atol=1e-12)
    assert not manifold.contains(np.diag([1, 1, -1]))


def test_simplex_near_its_corners(dtype):
    manifold, tiny = rbo.Simplex(), np.finfo(dtype).eps ** 2
    p, q = np.array([[1, tiny, tiny], [tiny, 1, tiny]], dtype)
    assert_allclose(manifold.dist(p, q), np.pi, rtol=1e-6)
    half = np.array([0.5, 0.5], dtype)
    moved = manifold.retract(half, np.array([-1, 1], dtype))
    assert manifold.contains(half + (moved - half))
    assert not manifold.contains([1, 0])


def test_couplings_near_a_permutation(dtype):
    manifold = rbo.Couplings(rows=1)
    x = (np.eye(4) * (1 - 4e-12) + 1e-12).astype(dtype)
    u = manifold.random_tangent(jax.random.key(0), x)
    assert_allclose([u.sum(0), u.sum(1)], 0, atol=1e-5)
    assert manifold.contains(manifold.retract(x, u))


@pytest.mark.parametrize("scale", [1e-14, 1e14])
@pytest.mark.parametrize(
    ("name", "power"),
    [
        ("spd", 0),
        ("log-euclidean", 0),
        ("positive", 0),
        ("bures-wasserstein", 0.5),
        ("fixed rank", 1),
    ],
)
def test_cones_scale(name, power, scale, dtype):
    manifold, shape = MANIFOLDS[name]
    x, u, _ = sample(manifold, shape, dtype)
    tol = 2000 * np.finfo(dtype).eps
    assert manifold.contains(scale * x).all()
    assert_allclose(manifold.norm(scale * x, scale * u), 0.2 * scale**power, rtol=tol)
    y = manifold.retract(x, u)
    assert_allclose(manifold.retract(scale * x, scale * u) / scale, y, atol=tol)
    if name != "fixed rank":
        distance = manifold.dist(scale * x, scale * y)
        assert_allclose(distance, scale**power * manifold.dist(x, y), rtol=tol)


def test_bures_wasserstein_keeps_small_distances_and_ends_at_the_boundary():
    manifold, x = rbo.SPDBuresWasserstein(), np.diag([1.0, 4.0])
    assert_allclose(manifold.dist(x, x * (1 + 1e-10) ** 2), 5**0.5 * 1e-10, rtol=1e-5)
    assert np.isnan(manifold.exp(x, -3 * x)).all()
    assert manifold.contains(manifold.retract(x, -2 * x))


def test_fixed_rank_is_exact_and_retracts_as_the_truncated_svd_to_second_order():
    manifold, x = rbo.FixedRank(2), np.diag([1.0, 1, 0])
    assert manifold.contains([x, np.diag([1, 1e-12, 0])]).all()
    assert not manifold.contains([np.eye(3), np.diag([1, 0, 0])]).any()
    u = 1e-4 * manifold.random_tangent(jax.random.key(0), x)
    left, values, right = np.linalg.svd(x + u)
    assert_allclose(manifold.retract(x, u), (left * values)[:, :2] @ right[:2], atol=1e-10)


def test_geometry_asks_for_exact_products():
    for manifold, shape in MANIFOLDS.values():
        x = jax.ShapeDtypeStruct(shape, jnp.float32)
        step = lambda x, u, m=manifold: m.retract(x, m.gradient(x, u))  # noqa: E731
        lines = (
            jax.export.export(jax.jit(step), platforms=["cuda"])(x, x).mlir_module().splitlines()
        )
        assert all("HIGHEST" in line for line in lines if "stablehlo.dot_general" in line), manifold


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: rbo.PoincareBall(5), TypeError, "takes no dimensions"),
        (lambda: rbo.Lorentz(curvature=0), ValueError, "curvature must be"),
        (lambda: rbo.GeneralizedStiefel([[1, 2], [2, 1]]), ValueError, "metric must be"),
        (
            lambda: rbo.GeneralizedStiefel(np.eye(3)).contains(np.eye(2)),
            ValueError,
            "the metric is",
        ),
        (lambda: rbo.Couplings([1, 0]), ValueError, "rows must be positive"),
        (lambda: rbo.Couplings([1, 2], [1, 1]).contains(np.eye(2)), ValueError, "equal totals"),
        (lambda: rbo.Couplings([1, 2]).contains(np.eye(3)), ValueError, "rows has 2 sums"),
        (lambda: rbo.FixedRank(3).contains(np.eye(2)), ValueError, "cannot have rank 3"),
        (lambda: rbo.Simplex().contains(np.eye(2, dtype=complex)), TypeError, "only real points"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
