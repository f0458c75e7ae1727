"""Every solver's optax state is an ordinary one: it can be donated, saved and put in Flax."""

import io

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.solvers import SOLVERS, kind_of, loss
from tests.test_contract import CALLS, KEY, PROBLEM, START, TARGET

SPHERE, UNIT = rbo.Sphere(), START["w"] / np.linalg.norm(START["w"])
CASES = {name: (make, START) for name, make in SOLVERS.items()} | {
    "link": (lambda: rbo.hypergradient_link(PROBLEM, START), START),
    "wide kronecker": (lambda: rbo.kronecker_ngd(0.1), {"w": np.ones((130, 3), np.float32)}),
    "half": (lambda: rbo.riemannian(optax.adam(0.1), SPHERE), {"w": UNIT.astype(jnp.bfloat16)}),
    "arrays in a manifold": (
        lambda: rbo.riemannian(optax.sgd(0.1), rbo.GeneralizedStiefel(np.eye(3))),
        {"w": UNIT[:, None]},
    ),
    "curved dog": (lambda: rbo.riemannian(rbo.dog(0.1), SPHERE), {"w": UNIT}),
}


def begin(name):
    make, start = CASES[name]
    kind, tx = kind_of(make()), make()
    params = jax.tree.map(jnp.array, (start, start) if kind == "solve" else start)

    def step(params, state):
        given = jax.grad(loss)(params, TARGET) if kind == "rule" else None
        updates, state = tx.update(
            given, state, params, value_fn=loss, problem=PROBLEM, args=(TARGET,)
        )
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params)


def through_equinox(state, like, _):
    eqx.tree_serialise_leaves(file := io.BytesIO(), state)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)


def through_flax(state, like, _):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))


def through_orbax(state, like, directory):
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(directory / "state", state)
        saver.wait_until_finished()
        return saver.restore(directory / "state", like)


@pytest.mark.parametrize("name", CASES)
def test_a_state_can_be_donated_and_saved_and_holds_no_nan(name, tmp_path):
    with jax.debug_nans():
        step, *fresh = begin(name)
        middle = step(*step(*fresh))
    # With the point, since orbax refuses a tree that has no arrays at all.
    like, saved = tuple(begin(name)[1:]), jax.device_get(middle)
    for through in (through_equinox, through_flax, through_orbax):
        restored = through(middle, like, tmp_path)
        assert jax.tree.structure(restored) == jax.tree.structure(middle)
        chex.assert_trees_all_equal(jax.device_get(restored), saved)
    chex.assert_trees_all_equal(step(*restored), step(*middle))


def test_a_solver_can_be_donated_and_then_made_again():
    for _ in range(2):
        tx, x = rbo.dog(3e-4), jnp.zeros(1)
        assert_allclose(tx.update(x + 1, tx.init(x), x)[0], -3e-4)
        jax.jit(lambda tx: tx, donate_argnums=0)(tx)


@pytest.mark.parametrize("name", ["minimize", "solve", "minimax", "search", "infer"])
def test_a_healthy_call_passes_jax_debug_nans(name):
    with jax.debug_nans():
        assert_allclose(CALLS[name](TARGET, KEY).x["w"], TARGET, atol=0.1)


RULES = [name for name, (make, _) in CASES.items() if kind_of(make()) == "rule" and name != "link"]


@pytest.mark.parametrize("name", RULES)
def test_a_step_rule_works_in_an_nnx_optimizer(name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    make, start = CASES[name]

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.asarray(start["w"]))

    @nnx.jit
    def train(model, optimiser):
        optimiser.update(model, nnx.grad(lambda m: loss({"w": m.w[...]}, TARGET))(model))

    model, (step, *plain) = Model(), begin(name)
    optimiser = nnx.Optimizer(model, make(), wrt=nnx.Param)
    for _ in range(3):
        train(model, optimiser)
        plain = step(*plain)
    assert_allclose(np.float32(model.w[...]), np.float32(plain[0]["w"]), rtol=1e-5)
