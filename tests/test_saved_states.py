"""Optax states that release 0.3.0 saved load whole, and go on as they would have there."""

import io
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.solvers import SOLVERS, kind_of

# For each solver: the point and the state after two updates, and the point after a third.
SAVED = np.load(Path(__file__).parent / "states/format_1/states.npz")
HELD_EMPTY_ARRAYS = {"arrow nes"}
START, TARGET = {"w": np.array([0.5, -1, 2])}, np.array([0.5, 1, 1.5])


def loss(x, target):
    return jnp.sum(jnp.array([1.0, 3, 9]) * jnp.cosh(x["w"] - target))


PROBLEM = rbo.Bilevel(
    lambda x, y, target: loss(y, target), lambda x, y, _: jnp.sum((y["w"] - x["w"]) ** 2) / 2
)


def load(name):
    tx, file = SOLVERS[name](), io.BytesIO(SAVED[name].tobytes())
    start = jax.device_put((START, START) if kind_of(tx) == "solve" else START)
    like = start, tx.init(start), start
    if name in HELD_EMPTY_ARRAYS:
        return tx, file, eqx.tree_deserialise_leaves(file, like, rbo.read_format_1)
    return tx, file, eqx.tree_deserialise_leaves(file, like)


@pytest.mark.parametrize("name", SAVED)
def test_every_state_loads_whole(name):
    _, file, _ = load(name)
    assert not file.read()


@pytest.mark.parametrize("name", ["lbfgs", "trust_region", "implicit_lbfgs", "adarhd", "arrow nes"])
def test_a_loaded_state_takes_the_same_next_step(name):
    tx, _, (params, state, following) = load(name)
    updates, _ = tx.update(None, state, params, value_fn=loss, problem=PROBLEM, args=(TARGET,))
    ours, theirs = map(jax.tree.leaves, (optax.apply_updates(params, updates), following))
    # A search draws in float32, whose last digit depends on the device.
    assert_allclose(ours, theirs, atol=1e-6 if name == "arrow nes" else 1e-9)


def test_a_wide_kronecker_state_goes_on_after_its_migration():
    tx, x = rbo.kronecker_ngd(0.1), jnp.sin(jnp.arange(260.0)).reshape(130, 2)
    path = Path(__file__).parent / "states/format_1/wide_kronecker.eqx"
    state, following = eqx.tree_deserialise_leaves(path, (tx.init(x), x), rbo.read_format_1)
    assert_allclose(tx.update(x**3, state)[0], following, atol=1e-9)
