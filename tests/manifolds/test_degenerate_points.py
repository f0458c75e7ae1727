"""The places where the obvious formulas give NaN or lose their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

SPD, SPHERE, STIEFEL = rbo.SPD(), rbo.Sphere(), rbo.Stiefel()
R = np.ones((3, 3)) + 2 * np.eye(3)
E = np.array([[1.0, 2, 0], [2, -1, 1], [0, 1, 3]])
E1, E2, E3 = np.eye(3)


def test_spd_squared_distance_is_smooth_at_equal_points():
    half = lambda y: SPD.squared_dist(y, R) / 2  # noqa: E731
    assert_allclose(jax.grad(half)(R), 0, atol=1e-14)
    assert_allclose(jax.grad(jax.grad(lambda t: half(R + t * E)))(0.0), 3.16)
    assert_allclose(jax.grad(half)(np.eye(3)), -scipy.linalg.logm(R), atol=1e-13)


def test_sphere_squared_distance_has_the_identity_hessian_at_equal_points():
    half = lambda y: SPHERE.squared_dist(y, E3) / 2  # noqa: E731
    assert_allclose(jax.grad(half)(E3), 0)
    assert_allclose(jax.hessian(half)(E3)[:2, :2], np.eye(2))


def test_sphere_exponential_has_the_identity_derivative_at_zero():
    for mode in (jax.jacfwd, jax.jacrev):
        assert_allclose(mode(lambda v: SPHERE.exp(E3, v))(np.zeros(3))[:, :2], np.eye(3)[:, :2])


def test_sphere_distance_keeps_its_digits_at_every_angle(dtype):
    angles = np.array([1e-9, 1e-4, 0.17, 0.18, 1, 3, np.pi - 1e-3])
    y = (np.outer(np.cos(angles), E1) + np.outer(np.sin(angles), E2)).astype(dtype)
    tol = 10 * np.finfo(dtype).eps
    assert_allclose(SPHERE.dist(E1.astype(dtype), y), angles, rtol=tol)
    assert_allclose(SPHERE.log(E1.astype(dtype), y), np.outer(angles, E2), rtol=tol, atol=1e-20)


def test_opposite_points_on_the_sphere():
    assert_allclose(SPHERE.dist(E1, -E1), np.pi)
    assert np.isnan(SPHERE.log(E1, -E1)).all()


@pytest.mark.parametrize(
    ("k", "precision", "distance"),
    [(32, np.float32, 19.6051655668), (256, float, 31.3682605917), (1024, float, 39.2103257387)],
)
def test_spd_distance_between_ill_conditioned_matrices(k, precision, distance):
    p = np.array([[k * k + 1, k], [k, 1]], precision)
    assert_allclose(SPD.dist(p, p[::-1, ::-1]), distance, rtol=1e-4 if k == 32 else 1e-6)


@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[0.1, 0.3], [0.3, 0.9]]])
def test_spd_rejects_indefinite_and_singular_matrices(bad):
    assert not SPD.contains(bad)


def test_spd_rejects_asymmetry_but_not_bad_scaling():
    assert not SPD.contains([[2, 1], [0, 2]])
    assert SPD.contains(np.diag([1e-14, 1e14]))


def test_stiefel_retraction_keeps_signs():
    x = np.array([[1, 2], [2, 1], [2, -2]]) / 3
    assert_allclose(STIEFEL.retract(x, 0 * x), x)


def test_stiefel_does_not_drift_in_float32():
    def step(x, key):
        return STIEFEL.retract(x, 0.01 * STIEFEL.random_tangent(key, x)), None

    start = STIEFEL.random_point(jax.random.key(0), (8, 3), jnp.float32)
    x = np.asarray(
        jax.lax.scan(step, start, jax.random.split(jax.random.key(1), 100_000))[0], float
    )
    assert np.linalg.norm(x.T @ x - np.eye(3)) < 1e-6


def test_methods_convert_lists_and_name_bad_shapes():
    assert_allclose(SPHERE.dist([1, 0], [0, 1]), np.pi / 2)
    with pytest.raises(ValueError, match="Transpose"):
        rbo.GeneralizedStiefel(np.eye(2)).contains(np.eye(2, 3))
    with pytest.raises(ValueError, match="square"):
        SPD.contains(np.eye(2, 3))
    with pytest.raises(ValueError, match="1 axis"):
        SPHERE.contains(1.0)
