"""Every optimiser of optax under `rbo.riemannian`: it finds the minimum, or is refused by name."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

STIEFEL, START, STEPS = rbo.Stiefel(), {"w": np.eye(5, 3)}, 2000
TARGET = np.linalg.qr(np.eye(5, 3) + 0.3 * np.random.default_rng(0).normal(size=(5, 3)))[0]
TARGET *= np.sign(np.diag(TARGET))
RATE = optax.cosine_decay_schedule(0.05, STEPS)
RATES = {
    "adadelta": optax.cosine_decay_schedule(1.0, STEPS),
    "simplified_ademamix": optax.cosine_decay_schedule(1e-3, STEPS),
    # These take no schedule.
    "optimistic_adam": 1e-3,
    "rprop": 0.01,
    "sm3": 0.3,
}
REQUIRED = {
    "learning_rate": RATE,
    "l2_norm_clip": 10.0,
    "noise_multiplier": 0.0,
    "key": 0,
    "sync_period": 5,
    "slow_step_size": 0.5,
}
WRAPPED = "inner", "base_optimizer", "fast_optimizer", "optimizer"
NO_OPTIMISERS = {
    "differentially_private_aggregate",
    "hutchinson_estimator_diag_hessian",
    "normalize",
    "reduce_on_plateau",
    "schedule_free_eval_params",
}


def factories():
    """Those of `optax` itself are the functions of its module of aliases."""
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            is_listed = module is optax.contrib or factory.__module__.endswith(".alias")
            returns = str(inspect.signature(factory).return_annotation)
            is_link = name.startswith("scale_by") or name in NO_OPTIMISERS
            if is_listed and not is_link and ("GradientTransf" in returns or "empty" in returns):
                yield name, factory


FACTORIES = dict(factories()) | {"lookahead": optax.lookahead, "flatten": optax.flatten}


def build(name, inner=None):
    parameters = inspect.signature(FACTORIES[name]).parameters
    given = REQUIRED | dict.fromkeys(WRAPPED, inner or optax.sgd(RATE))
    given |= {"adv_optimizer": optax.sgd(0.01), "learning_rate": RATES.get(name, RATE)}
    needed = [key for key, p in parameters.items() if p.default is p.empty or key in REQUIRED]
    return FACTORIES[name](**{key: given[key] for key in needed})


def loss(params):
    return jnp.sum((params["w"] - TARGET) ** 2) / 2


def train(tx, name):
    def step(carry, _):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        extra = {"sam": {}, "sophia": {"obj_fn": loss}}.get(name, extra)
        if name == "dpsgd":
            gradient = {"w": gradient["w"][None]}
        updates, state = tx.update(gradient, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    start = optax.LookaheadParams.init_synced(START) if name == "lookahead" else START
    return jax.lax.scan(step, (start, tx.init(start)), length=STEPS)[0][0]["w"]


REFUSED = {
    "adafactor": "scale_by_param_block_rms",
    "cocob": "scale_by_cocob",
    "dog": "scale_by_dog",
    "dowg": "scale_by_dowg",
    "dpsgd": "dpsgd",
    "flatten": "flatten",
    "fromage": "scale_by_trust_ratio",
    "lamb": "scale_by_trust_ratio",
    "lars": "scale_by_trust_ratio",
    "lbfgs": "scale_by_lbfgs",
    "lookahead": "lookahead",
    "madgrad": "scale_by_madgrad",
    "mechanize": "mechanize",
    "momo": "momo",
    "momo_adam": "momo_adam",
    "prodigy": "prodigy",
    "sam": "sam",
    "schedule_free": "schedule_free",
    "schedule_free_adamw": "schedule_free",
    "schedule_free_sgd": "schedule_free",
    "sophia": "hutchinson_estimator_diag_hessian",
}


@pytest.mark.parametrize("name", FACTORIES)
def test_inside_it_finds_the_minimum_or_is_refused(name):
    tx = rbo.riemannian(build(name), STIEFEL)
    if name in REFUSED:
        with pytest.raises((TypeError, ValueError), match=rf"\b{REFUSED[name]}(,| reads| changes)"):
            train(tx, name)
    else:
        end = train(tx, name)
        assert_allclose(end.T @ end, np.eye(3), atol=1e-12)
        assert_allclose(end, TARGET, atol=5e-3)


@pytest.mark.parametrize("name", ["lookahead", "mechanize", "sam", "schedule_free"])
def test_outside_a_wrapper_that_changes_the_updates_is_refused(name):
    with pytest.raises(TypeError, match=f"{name} changes the updates of rbo.riemannian"):
        train(build(name, rbo.riemannian(optax.sgd(0.1), STIEFEL)), name)
