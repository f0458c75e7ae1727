"""The checks pass what is right and catch what is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_rbo as rbo

R = np.ones((3, 3)) + 2 * np.eye(3)
WEIGHTS = np.arange(9.0).reshape(3, 3)


def safe(x):
    return jnp.sum(WEIGHTS.astype(x.dtype) * rbo.linalg.logm(x))


def naive(x):
    values, vectors = jnp.linalg.eigh(x)
    return jnp.sum(WEIGHTS * (vectors * jnp.log(values) @ vectors.T))


@pytest.mark.parametrize("check", [rbo.check_gradient, rbo.check_hessian])
def test_right_derivatives_pass(check, dtype):
    bound = 1e-6 if dtype == np.float64 else 1e-2
    assert check(safe, R.astype(dtype), manifold=rbo.SPD()) < bound
    assert check(lambda x: 1e-9 * jnp.sum(jnp.cos(x)), np.zeros(3, dtype)) < bound
    assert check(lambda x: x[0], np.array([0.6, 0.8], dtype), manifold=rbo.Sphere()) < bound


@pytest.mark.parametrize("check", [rbo.check_gradient, rbo.check_hessian])
@pytest.mark.parametrize("x", [R, np.eye(3)])
def test_eigh_at_repeated_eigenvalues_is_caught(check, x):
    with pytest.raises(AssertionError, match=r"differs from finite differences|is NaN"):
        check(naive, x, manifold=rbo.SPD())


def test_a_hand_written_gradient():
    def check(factor):
        gradient = lambda x, a: factor * a * x  # noqa: E731
        return rbo.check_gradient(lambda x, a: a * x @ x, [1, 2], (3.0,), gradient=gradient)

    assert check(2) < 1e-9
    with pytest.raises(AssertionError, match="gradient differs"):
        check(2.001)


def test_a_small_leaf_a_large_constant_and_a_basis():
    point = {"w": np.ones(10_000, np.float32), "b": np.float32(1)}
    with pytest.raises(AssertionError, match=r"In x\.b"):
        rbo.check_gradient(lambda p: p["w"] @ p["w"] + jax.lax.stop_gradient(p["b"]) ** 2, point)
    assert rbo.check_gradient(lambda x: 1e5 + x @ x, np.ones(3, np.float32)) < 1e-2
    with pytest.raises(AssertionError, match="depends on the basis"):
        rbo.check_gradient(lambda x: x[0, 1], np.eye(3, 2), manifold=rbo.Grassmann())


def test_a_rule_that_is_right_to_first_order_only():
    @jax.custom_jvp
    def cube(x):
        return x**3

    cube.defjvp(lambda x, t: (cube(x[0]), 3 * x[0] * jax.lax.stop_gradient(x[0]) * t[0]))
    assert rbo.check_gradient(cube, 2.0) < 1e-6
    with pytest.raises(AssertionError, match="Hessian differs"):
        rbo.check_hessian(cube, 2.0)


@pytest.mark.parametrize(
    ("base", "method", "replacement", "law"),
    [
        (rbo.Sphere, "bend", lambda self, x, u: 0 * u, "bend must follow the manifold"),
        (rbo.Positive, "scale", lambda self, x: x**2, "bend must be that of a geodesic"),
        (rbo.Sphere, "retract", lambda self, x, u: x + u, "retract must end on the manifold"),
        (rbo.Sphere, "dimension", lambda self, shape: shape[-1], "dimension must be"),
        (rbo.Sphere, "log", lambda self, x, y: self.project(x, y), "log must invert exp"),
    ],
)
def test_a_broken_manifold_is_caught(base, method, replacement, law):
    with pytest.raises(AssertionError, match=law):
        rbo.check_manifold(type("Broken", (base,), {method: replacement})(), (3,))
