"""Objectives with enough data for a curvature model to repay: the same answers, in fewer calls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments.digits import load_mnist

RNG = np.random.default_rng(0)
MIXING = np.linalg.qr(RNG.normal(size=(150, 150)))[0] / np.arange(1, 151)[:, None]
INPUTS = RNG.normal(size=(2, 5000, 150)) @ MIXING
TARGETS = INPUTS @ RNG.normal(size=(150, 8)) + RNG.normal(size=(2, 5000, 8))
START = np.zeros((150, 8))


def ridge(weights, log_penalty, inputs, targets):
    misfit = jnp.sum((inputs[0] @ weights - targets[0]) ** 2)
    return misfit + jnp.sum(jnp.exp(log_penalty) * weights**2)


def exact_weights(log_penalty):
    gram = INPUTS[0].T @ INPUTS[0] + jnp.diag(jnp.exp(log_penalty) * jnp.ones((150, 1))[:, 0])
    return jnp.linalg.solve(gram, INPUTS[0].T @ TARGETS[0])


def held_out(log_penalty, weights, inputs, targets):
    return jnp.sum((inputs[1] @ weights - targets[1]) ** 2) / 5000


TUNING = rbo.Bilevel(held_out, lambda x, y, *data: ridge(y, x[:, None], *data))


def exact_value(logs):
    return held_out(logs, exact_weights(logs), INPUTS, TARGETS)


def calls(sol):
    return sol.counts.gradients + sol.counts.hessian_products


@pytest.mark.parametrize("solver", [rbo.lbfgs, rbo.trust_region])
def test_a_run_with_a_tol_takes_fewer_calls_than_one_without_a_model(solver):
    def run(**rule):
        return rbo.minimize(ridge, START, (-3.0, INPUTS, TARGETS), solver=solver(), **rule)

    steered, plain = run(tol=1e-7), run(termination=rbo.core.GradientNorm(1e-7))
    assert steered.converged
    assert_allclose(steered.x, exact_weights(-3.0), atol=1e-6)
    assert calls(steered) < calls(plain) / 2


def test_a_run_that_a_stale_model_has_stopped_goes_on_without_it():
    pixels, labels = load_mnist([1000], 0)[0]
    pixels = np.float32(255 * pixels)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(pixels @ weights, labels).mean()

    sol = rbo.minimize(loss, np.zeros((785, 10), np.float32), tol=1e-4)
    assert sol.converged
    assert sol.counts.hessian_products > 0


def test_the_verdict_and_the_derivative_are_right(dtype):
    data = INPUTS.astype(dtype), TARGETS.astype(dtype)

    def fitted(log_penalty):
        return rbo.minimize(ridge, START.astype(dtype), (log_penalty, *data)).x

    found = jax.jvp(fitted, (dtype(-1),), (dtype(1),))
    for ours, exact in zip(found, jax.jvp(exact_weights, (-1.0,), (1.0,)), strict=True):
        assert ours.dtype == dtype
        assert np.linalg.norm(ours - exact) < np.finfo(dtype).eps ** (1 / 3) * np.linalg.norm(exact)


def test_a_singular_hessian_has_no_derivative():
    def fitted(scale):
        args = -np.inf, INPUTS * (np.arange(150) > 0), scale * TARGETS
        sol = rbo.minimize(ridge, START, args, tol=1e-6)
        return sol.x.sum(), sol.converged

    slope, converged = jax.grad(fitted, has_aux=True)(1.0)
    assert converged
    assert np.isnan(slope)


@pytest.mark.parametrize("tol", [None, 1e-9])
def test_raw_columns_take_about_as_many_steps_as_newton_does(tol):
    rng = np.random.default_rng(0)
    standard = rng.normal(size=(12_000, 20))
    labels = 1.0 * (standard @ rng.normal(size=20) + rng.logistic(size=12_000) > 0)
    table = (standard + 5) * 10 ** rng.uniform(-2, 2, 20)

    def loss(w):
        return optax.sigmoid_binary_cross_entropy(table @ w, labels).mean()

    sol = rbo.minimize(loss, np.zeros(20), tol=tol)
    gradient = jax.grad(loss)(sol.x)
    assert sol.converged
    assert gradient @ np.linalg.solve(jax.hessian(loss)(sol.x), gradient) < 1e-12
    assert sol.steps < 25


def test_a_tuning_run_that_is_cut_short_reports_its_true_value():
    start = np.full(150, -3.0)
    sol = rbo.solve(TUNING, start, START, (INPUTS, TARGETS), tol=1e-9, max_steps=8)
    gained = exact_value(start) - exact_value(sol.x)
    assert sol.status == rbo.Status.MAX_STEPS
    assert abs(sol.value - exact_value(sol.x)) < gained / 300
    assert np.linalg.norm(sol.y - exact_weights(sol.x)) < 1e-2 * np.linalg.norm(sol.y)
    # Plain CG takes over a hundred steps for each of about twenty solves.
    assert sol.counts.hessian_products < 600


def test_a_converged_tuning_run_meets_its_tol():
    sol = rbo.solve(TUNING, np.zeros(1), START, (INPUTS, TARGETS), tol=1e-8)
    assert sol.converged
    assert abs(jax.grad(exact_value)(sol.x)) <= 1e-8


def test_the_hypergradient_is_exact():
    logs = np.linspace(-5, 2, 150)
    found, exact = (
        rbo.hypergradient(TUNING, logs, START, (INPUTS, TARGETS)),
        jax.grad(exact_value)(logs),
    )
    assert np.linalg.norm(found - exact) < 1e-7 * np.linalg.norm(exact)


def test_updates_descend_and_keep_the_form_of_their_state():
    tx, params = rbo.implicit_lbfgs(), (jnp.full(150, -3.0), jnp.asarray(START))
    first = state = tx.init(params)
    values = [exact_value(params[0])]
    for _ in range(4):
        updates, state = tx.update(None, state, params, problem=TUNING, args=(INPUTS, TARGETS))
        params = optax.apply_updates(params, updates)
        values.append(exact_value(params[0]))
    assert np.all(np.diff(values) < 0)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, first)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_float32_runs_and_their_derivatives_trace_strictly(tol):
    start, logs, *data = (np.float32(a) for a in (START, np.zeros(150), INPUTS, TARGETS))

    def total(inputs, targets):
        fitted = rbo.minimize(ridge, start, (logs[0], inputs, targets), tol=tol)
        return fitted.x.sum() + rbo.solve(TUNING, logs, start, (inputs, targets), tol=tol).value

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(jax.grad(total), *data).dtype == np.float32


def test_the_derivative_of_a_subspace_is_that_of_its_eigenvectors():
    rows = INPUTS[0]
    start = np.linalg.qr(np.random.default_rng(1).normal(size=(150, 6)))[0]

    def ours(scales):
        def lost_variance(x):
            return -jnp.sum((rows @ (scales[:, None] * x)) ** 2)

        x = rbo.minimize(lost_variance, start, manifold=rbo.Grassmann(), tol=1e-8).x
        return jnp.sum((x @ x.T) * MIXING)

    def exact(scales):
        x = jnp.linalg.eigh(jnp.outer(scales, scales) * (rows.T @ rows))[1][:, -6:]
        return jnp.sum((x @ x.T) * MIXING)

    assert_allclose(jax.grad(ours)(np.ones(150)), jax.grad(exact)(np.ones(150)), atol=1e-8)
