"""However the lanes of a `vmap` are run, each gives what it would alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo._jaxprs.lanes import Together, run_lanes
from jaxopt_rbo.linalg.branching import greatest_of_lanes

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="lanes take turns on one CPU"
)


def run_together(lanes, together):
    """Only lanes that run together can see each other."""

    def lane(value):
        traced = jax.make_jaxpr(lambda: greatest_of_lanes(value))()
        return run_lanes(traced.jaxpr, traced.consts, together)[0]

    return bool(jax.vmap(lane)(jnp.arange(lanes))[0] == lanes - 1)


def test_lanes_take_turns_unless_they_are_many_and_gain_from_running_together():
    assert not run_together(8, Together.ALSO_IF_TINY)
    assert run_together(9, Together.ALSO_IF_TINY)
    assert not run_together(9, Together.NEVER)


@pytest.mark.usefixtures("lanes_together")
def test_with_the_pass_off_even_two_run_together():
    assert run_together(2, Together.NEVER)


@pytest.fixture
def choices(monkeypatch):
    """For each `vmap` of a solver, whether its lanes were sent together."""
    made, pays = set(), Together.pays

    def watched(*args):
        made.add(choice := pays(*args))
        return choice

    monkeypatch.setattr(Together, "pays", watched)
    return made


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
def test_values_and_derivatives(lanes, size, shared, in_turn, choices):
    penalties, target = np.linspace(0.5, 2, lanes), np.linspace(1, 2, size)
    targets = target if shared else np.outer(penalties, target)
    both = jax.vmap(
        lambda p, t: jax.jvp(lambda p: shrunk(p, t), (p,), (1.0,)), (0, None if shared else 0)
    )
    points, slopes = jax.jit(both)(penalties, targets)
    assert choices == {not in_turn}
    assert_allclose(points, targets / (1 + penalties[:, None]), rtol=1e-6)
    assert_allclose(slopes, -points / (1 + penalties[:, None]), rtol=1e-6)


def test_tiny_lanes_of_a_step_rule_run_together(choices):
    def run(rate):
        return rbo.minimize(ridge, 0.0, (1.0, 2.0), solver=optax.sgd(rate), max_steps=1).x

    rates = np.linspace(0.01, 0.2, 20)
    assert_allclose(jax.vmap(run)(rates), 4 * rates)
    assert choices == {True}


@pytest.mark.parametrize("off", [(), ("lanes",)], ids=["in turn", "together"])
def test_a_vmap_of_a_vmap(off, without):
    penalties, targets = np.array([1.0, 3]), np.arange(1.0, 7).reshape(3, 2)
    with without(*off):
        points = jax.vmap(jax.vmap(shrunk, (None, 0)), (0, None))(penalties, targets)
    assert_allclose(points, targets / (1 + penalties[:, None, None]), rtol=1e-6)
