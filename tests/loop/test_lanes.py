"""However the lanes of a `vmap` are run, each gives what it would alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo


def ridge(x, penalty, target):
    return jnp.sum((x - target) ** 2 + penalty * x**2)


def shrunk(penalty, target):
    return rbo.minimize(ridge, jnp.zeros_like(target), (penalty, target)).x


@pytest.mark.parametrize(
    ("lanes", "size", "shared", "in_turn"),
    [
        (3, 2, False, True),
        (20, 2, False, True),
        (20, 20_000, False, True),
        (20, 20_000, True, False),
    ],
    ids=["few", "many and tiny", "many with their own data", "many with shared data"],
)
def test_values_and_derivatives(lanes, size, shared, in_turn):
    penalties, target = np.linspace(0.5, 2, lanes), np.linspace(1, 2, size)
    targets = target if shared else np.outer(penalties, target)
    both = jax.vmap(
        lambda p, t: jax.jvp(lambda p: shrunk(p, t), (p,), (1.0,)), (0, None if shared else 0)
    )
    traced = jax.jit(both).trace(penalties, targets)
    assert (f"length={lanes}" in str(traced.jaxpr)) == (in_turn and jax.default_backend() == "cpu")
    points, slopes = traced.lower().compile()(penalties, targets)
    assert_allclose(points, targets / (1 + penalties[:, None]), rtol=1e-6)
    assert_allclose(slopes, -points / (1 + penalties[:, None]), rtol=1e-6)


def test_tiny_lanes_of_a_step_rule_run_together():
    def run(rate):
        return rbo.minimize(ridge, 0.0, (1.0, 2.0), solver=optax.sgd(rate), max_steps=1).x

    rates = np.linspace(0.01, 0.2, 20)
    assert "length=20" not in str(jax.make_jaxpr(jax.vmap(run))(rates))
    assert_allclose(jax.vmap(run)(rates), 4 * rates)


def test_a_vmap_of_a_vmap():
    penalties, targets = np.array([1.0, 3]), np.arange(1.0, 7).reshape(3, 2)
    points = jax.vmap(jax.vmap(shrunk, (None, 0)), (0, None))(penalties, targets)
    assert_allclose(points, targets / (1 + penalties[:, None, None]), rtol=1e-6)
