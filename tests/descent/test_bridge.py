"""`rbo.riemannian` in the training loops that people write."""

from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, METRIC, invariant, sample

RNG = np.random.default_rng(0)
MATRIX, R = RNG.normal(size=(5, 3)), np.ones((3, 3)) + 2 * np.eye(3)
SPACE = {"basis": rbo.Stiefel(), "metric": rbo.SPD()}
START = {"basis": np.eye(5, 3), "metric": np.eye(3), "bias": np.zeros(3)}
SOLUTION = {"basis": scipy.linalg.polar(MATRIX)[0], "metric": scipy.linalg.sqrtm(R), "bias": 1}


def loss(p):
    """Procrustes, a Karcher mean of two matrices, and a flat bowl."""
    karcher = rbo.SPD().squared_dist(p["metric"], np.stack([np.eye(3), R])).sum() / 4
    return -jnp.sum(p["basis"] * MATRIX) + karcher + jnp.sum((p["bias"] - 1) ** 2)


def train(tx, params, fn=loss, steps=1500):
    def step(carry, _):
        updates, state = tx.update(jax.grad(fn)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


def fading(rate):
    return optax.cosine_decay_schedule(rate, 1500)


def on_space(tx):
    return rbo.riemannian(tx, SPACE)


OPTIMISERS = {
    "sgd": on_space(optax.sgd(0.1)),
    "momentum": on_space(optax.sgd(0.05, momentum=0.9, nesterov=True)),
    "adam": on_space(optax.adam(fading(0.05))),
    "adamw": on_space(optax.adamw(fading(0.05), weight_decay=1e-5)),
    "adagrad": on_space(optax.adagrad(0.3)),
    "rmsprop": on_space(optax.rmsprop(fading(0.02))),
    "lion": on_space(optax.lion(fading(0.02))),
    "clipped": on_space(optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.2))),
    "injected inside": on_space(optax.inject_hyperparams(optax.adamw)(fading(0.05))),
    "injected outside": optax.inject_hyperparams(lambda rate: on_space(optax.sgd(rate)))(0.1),
    "accumulated": optax.MultiSteps(on_space(optax.sgd(0.1)), 3).gradient_transformation(),
    "accumulated inside": on_space(
        optax.MultiSteps(optax.adamw(fading(0.05), weight_decay=1e-5), 1)
    ),
    "accumulated in a chain": on_space(
        optax.chain(optax.clip(9.0), optax.MultiSteps(rbo.dog(0.01), 3).gradient_transformation())
    ),
    "guarded": optax.apply_if_finite(on_space(optax.sgd(0.1)), 3),
    "partition outside": optax.partition(
        {"curved": on_space(optax.sgd(0.1)), "flat": on_space(optax.adam(fading(0.05)))},
        {"basis": "curved", "metric": "curved", "bias": "flat"},
    ),
    "partition inside": on_space(
        optax.partition(
            {"curved": optax.sgd(0.1), "flat": optax.lamb(fading(0.05))},
            {"basis": "curved", "metric": "curved", "bias": "flat"},
        )
    ),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers_end_at_the_minimiser_of_a_mixed_model(name):
    end = train(OPTIMISERS[name], START)
    assert rbo.Product(SPACE).contains(end)
    for key, expected in SOLUTION.items():
        assert_allclose(end[key], expected, atol=2e-3, err_msg=key)


@pytest.mark.parametrize("name", MANIFOLDS)
def test_adam_on_every_manifold_in_float32(name):
    manifold, shape = MANIFOLDS[name]
    x, u, _ = sample(manifold, shape, np.float32)
    target = invariant(manifold, manifold.retract(x, u))
    tx = rbo.riemannian(optax.adam(fading(0.02)), manifold)
    end = train(tx, x, lambda y: jnp.sum((invariant(manifold, y) - target) ** 2))
    assert end.dtype == np.float32
    assert manifold.contains(end).all()
    assert_allclose(invariant(manifold, end), target, atol=1e-3)


def test_a_step_is_the_retracted_riemannian_gradient_clipped_in_the_metric():
    x, euclidean, spd = 1e3 * R, RNG.normal(size=(3, 3)), rbo.SPD()
    tx = rbo.riemannian(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0)), spd)
    gradient = x @ (euclidean + euclidean.T) @ x / 2
    expected = spd.retract(x, -0.5 * gradient / spd.norm(x, gradient))
    assert_allclose(x + tx.update(euclidean, tx.init(x), x)[0], expected)


def test_weight_decay_shrinks_what_can_shrink():
    tx = on_space(
        optax.adamw(1.0, weight_decay=1e-4, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p))
    )
    params = START | {"metric": 1e6 * R, "bias": np.ones(3)}
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert_allclose(updates["metric"], -100 * R, rtol=1e-3)
    assert_allclose(updates["basis"], 0, atol=1e-15)
    assert_array_equal(updates["bias"], 0)


def test_a_flat_model_of_any_dtype_gets_the_bare_optimiser():
    params = {"w": jnp.ones((3, 2), jnp.bfloat16), "z": jnp.ones(2, complex)}
    bare, wrapped = [
        jax.jit(tx.update)(params | {"z": slope * params["z"]}, tx.init(params), params)
        for tx, slope in ((optax.lamb(0.1), 1j), (rbo.riemannian(optax.lamb(0.1)), -1j))
    ]
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), wrapped, bare)


def test_stiefel_does_not_drift_in_float32():
    tx = rbo.riemannian(optax.adam(1e-2), rbo.Stiefel())
    x = train(tx, np.eye(5, 3, dtype=np.float32), lambda x: jnp.sum(jnp.abs(x - 0.1)), 100_000)
    assert np.linalg.norm(np.float64(x).T @ np.float64(x) - np.eye(3)) < 1e-6


def test_equinox_loop():
    class Model(eqx.Module):
        basis: jax.Array = rbo.manifold_field(rbo.Stiefel())
        metric: jax.Array = rbo.manifold_field(rbo.SPD())
        bias: jax.Array
        activation: object = jnp.tanh

    tx, model = rbo.riemannian(optax.adamw(fading(0.05))), Model(**jax.device_put(START))

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(eqx.filter_grad(lambda m: loss(vars(m)))(model), state, model)
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(1500):
        model, state = step(model, state)
    for key, expected in SOLUTION.items():
        assert_allclose(getattr(model, key), expected, atol=2e-3)


def test_linen_loop_with_a_path_rule_and_a_manifold_that_holds_arrays():
    manifold, inputs = rbo.GeneralizedStiefel(METRIC), RNG.normal(size=(40, 5))
    truth = manifold.random_point(jax.random.key(1), (5, 3))
    model = nn.Sequential([nn.Dense(3, kernel_init=manifold.random_point)])
    tx = rbo.riemannian(
        optax.adam(fading(0.05)), lambda path, _: manifold if path.endswith("kernel") else None
    )
    state = TrainState.create(
        apply_fn=model.apply, params=model.init(jax.random.key(0), inputs), tx=tx
    )

    @jax.jit
    def step(state):
        error = lambda p: jnp.mean((state.apply_fn(p, inputs) - inputs @ truth) ** 2)  # noqa: E731
        return state.apply_gradients(grads=jax.grad(error)(state.params))

    for _ in range(1500):
        state = step(state)
    assert_allclose(state.params["params"]["layers_0"]["kernel"], truth, atol=1e-3)


def test_nnx_loop():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self):
            for key, value in START.items():
                setattr(self, key, nnx.Param(jnp.asarray(value)))

    @nnx.jit
    def step(model, optimiser):
        gradients = nnx.grad(lambda m: loss({key: getattr(m, key)[...] for key in START}))(model)
        optimiser.update(model, gradients)

    for space in (SPACE, lambda path, _: SPACE.get(path)):
        model = Model()
        optimiser = nnx.Optimizer(model, rbo.riemannian(optax.sgd(0.2), space), wrt=nnx.Param)
        for _ in range(200):
            step(model, optimiser)
        for key, expected in SOLUTION.items():
            assert_allclose(getattr(model, key)[...], expected, atol=1e-4)


def kernels(path, _):
    return rbo.Stiefel() if path.endswith("kernel") else None


def test_a_rule_and_a_tree_see_through_the_boxes_of_linen():
    init = nn.with_partitioning(rbo.Stiefel().random_point, ("in", None))
    params = nn.Dense(2, kernel_init=init).init(jax.random.key(0), np.ones(5))
    for manifold in (kernels, {"params": {"kernel": rbo.Stiefel()}}):
        tx = rbo.riemannian(optax.sgd(0.5), manifold)
        updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params), params)
        kernel = optax.apply_updates(params, updates)["params"]["kernel"].value
        assert_allclose(kernel.T @ kernel, np.eye(2), atol=1e-6)


def test_a_rule_sees_through_the_boxes_of_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    _, params = nnx.split(nnx.Linear(5, 2, rngs=nnx.Rngs(0)))
    kernel = rbo.Product(kernels).nearest(params)["kernel"][...]
    assert_allclose(kernel.T @ kernel, np.eye(2), atol=1e-6)


def test_a_rule_may_match_nothing_in_one_part_of_a_partition():
    part = rbo.riemannian(optax.sgd(0.1), lambda path, _: SPACE.get(path))
    labels = {"basis": "a", "metric": "a", "bias": "b"}
    end = train(optax.partition({"a": part, "b": part}, labels), START)
    assert_allclose(end["basis"], SOLUTION["basis"], atol=1e-6)


@pytest.mark.parametrize(
    "link", [optax.scale(0.3), optax.add_decayed_weights(-1e-5)], ids=["scale", "decay"]
)
def test_a_small_drift_from_a_later_link_is_healed(link):
    end = train(optax.chain(on_space(optax.sgd(0.05)), link), START, steps=5000)
    assert_allclose(end["basis"], SOLUTION["basis"], atol=1e-3)
    assert_allclose(end["basis"].T @ end["basis"], np.eye(3), atol=1e-4)


def test_a_large_drift_from_a_later_link_is_reported():
    tx = optax.chain(on_space(optax.scale_by_adam()), optax.scale(-0.01))
    assert np.isnan(train(tx, START, steps=100)["basis"]).all()
    with pytest.raises(ValueError, match=r"params.basis is not on(.|\n)*move it inside"):
        tx.update(START, tx.init(START), START | {"basis": 1.1 * START["basis"]})


def test_a_point_may_be_called_a_state():
    class ModelState(NamedTuple):
        w: jax.Array

    class Memory(NamedTuple):
        last: ModelState

    rule = optax.GradientTransformation(Memory, lambda g, state, _: (g, Memory(g)))
    tx, x = rbo.riemannian(rule, rbo.Sphere()), ModelState(jnp.array([1.0, 0]))
    move, _ = tx.update(ModelState(jnp.array([0, 0.75])), tx.init(x), x)
    assert_allclose(x.w + move.w, [0.8, 0.6])


def first_step(tx, params=START):
    return lambda: tx.update(params, tx.init(params), params)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (first_step(on_space(optax.lamb(0.1))), TypeError, "scale_by_trust_ratio reads the param"),
        (first_step(on_space(optax.contrib.dog())), TypeError, "reads the parameters"),
        (first_step(on_space(optax.adafactor(0.1))), TypeError, "reads the parameters"),
        (first_step(on_space(optax.polyak_sgd())), TypeError, "value"),
        (first_step(OPTIMISERS["sgd"], START | {"basis": MATRIX}), ValueError, "basis is not on"),
        (
            first_step(OPTIMISERS["sgd"], START | {"basis": np.eye(5, 3, dtype=int)}),
            TypeError,
            "float arrays",
        ),
        (
            first_step(rbo.riemannian(optax.sgd(0.1), lambda path, _: SPACE.get(path + "s"))),
            ValueError,
            "matches no leaf of params, whose paths are 'basis', 'bias', 'metric'",
        ),
        (lambda: OPTIMISERS["sgd"].update(START, ()), TypeError, "needs the point"),
        (lambda: rbo.riemannian(rbo.Stiefel(), optax.sgd(0.1)), TypeError, "tx must be"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
