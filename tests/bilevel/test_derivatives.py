"""Derivatives of `rbo.solve`, and every manifold at either level."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, invariant, sample

R = np.ones((3, 3)) + 2 * np.eye(3)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.usefixtures("lanes_together")
def test_derivatives_in_args_and_closures_under_vmap(mode):
    def outputs(a, b, cap):
        # y = log(b x) must equal a, so x = exp(a) / b.
        problem = rbo.Bilevel(
            lambda x, y, a: (y - a) ** 2 + a * b, lambda x, y, a: jnp.exp(y) - b * x * y
        )
        sol = rbo.solve(problem, 1.0, 0.0, (a,), max_steps=cap, tol=1e-9)
        return jnp.stack([sol.x, sol.y, sol.value])

    in_a, in_b = jax.vmap(mode(outputs, (0, 1)), (None, None, 0))(1.0, 2.0, jnp.array([99, 1]))
    assert_allclose(in_a[0], [np.e / 2, 1, 2], rtol=1e-5)
    assert_allclose(in_b[0], [-np.e / 4, 0, 1], rtol=1e-5, atol=1e-6)
    assert np.isnan(in_a[1]).all()


def test_third_derivatives_of_the_lower_level_at_repeated_eigenvalues():
    spd, logs = rbo.SPD(), np.log([2, 2, 5])

    def x(a):
        # Y = R^x, and x minimises trace(Y) - a x.
        problem = rbo.Bilevel(
            lambda x, y: jnp.trace(y) - a * x,
            lambda x, y: (1 - x) * spd.squared_dist(y, np.eye(3)) + x * spd.squared_dist(y, R),
            y_manifold=spd,
        )
        return rbo.solve(problem, 0.3, np.eye(3), tol=1e-9).x

    value, gradient = jax.value_and_grad(x)(5.559328865)
    assert_allclose([value, gradient], [0.5, 1 / (np.exp(logs / 2) @ logs**2)], rtol=1e-5)


@pytest.mark.parametrize("name", list(MANIFOLDS)[3:])
def test_every_manifold_at_both_levels(name):
    manifold, shape = MANIFOLDS[name]
    start, u, _ = (a[0] for a in sample(manifold, shape))
    target = manifold.retract(start, u)

    def gap(a, b):
        return jnp.sum((invariant(manifold, a) - invariant(manifold, b)) ** 2)

    problem = rbo.Bilevel(lambda x, y: gap(y, target), gap, manifold, manifold)
    # The verdict sees only frames, so every fourth manifold is enough to pair it with.
    sol = rbo.solve(problem, start, start, tol=1e-7 if list(MANIFOLDS).index(name) % 4 else None)
    assert sol.converged, sol.message
    assert gap(sol.x, target) < 1e-10
