"""Minibatch objectives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo.linalg.branching import greatest_of_lanes
from jaxopt_rbo.loop.batches import Stacked

SCALES = np.array([3.0, 1, 1, 0.5])
DATA = np.random.default_rng(0).normal(size=(11, 50, 4)) * SCALES
TOP = np.linalg.eigh(np.einsum("bni,bnj->ij", DATA, DATA))[1][:, -1]
START, SPHERE, KEY = np.full(4, 0.5), rbo.Sphere(), jax.random.key(0)


def lost(x, batch):
    return -jnp.mean((batch @ x) ** 2)


def test_the_default_solves_the_mean_over_stacked_batches_and_is_differentiable():
    sol = rbo.minimize(lost, START, manifold=SPHERE, batches=DATA)
    assert sol.converged
    assert_allclose(abs(sol.x @ TOP), 1)
    gradient = jax.grad(lambda data: rbo.minimize(lost, START, manifold=SPHERE, batches=data).value)
    assert_allclose(gradient(DATA), jax.grad(lambda data: lost(TOP, data))(DATA), atol=1e-7)


def test_a_rule_is_judged_on_all_batches():
    solver = optax.adam(optax.cosine_decay_schedule(0.05, 1000))
    sol = rbo.minimize(lost, START, manifold=SPHERE, batches=DATA, solver=solver, tol=1e-2, key=KEY)
    euclidean = jax.grad(lost)(sol.x, DATA)
    assert sol.converged
    assert_allclose(sol.grad_norm, SPHERE.norm(sol.x, SPHERE.gradient(sol.x, euclidean)))
    assert_allclose(sol.value, lost(sol.x, DATA))
    assert sol.counts.gradients == sol.steps + 1 + 11 * (sol.steps // 110 + 1)


def test_sampled_batches_need_no_tuning_and_claim_no_convergence():
    def draw(key):
        return SCALES * jax.random.normal(key, (50, 4))

    sol = rbo.minimize(lost, START, manifold=SPHERE, batches=draw, key=KEY, tol=1e3)
    assert sol.status == rbo.Status.SETTLED
    assert not sol.converged
    assert abs(sol.x[0]) > 0.9999
    assert_allclose(sol.value, -9, rtol=0.02)


def test_a_key_shuffles_every_epoch_and_skips_no_batch():
    def order(key):
        keywords = {"solver": optax.sgd(0.0), "has_aux": True, "history": True, "max_steps": 33}
        sol = rbo.minimize(lambda x, b: (x * b, b), 1.0, batches=np.arange(11), key=key, **keywords)
        return np.asarray(sol.history.aux[:33]).reshape(3, 11)

    assert (order(None) == np.arange(11)).all()
    epochs = order(KEY)
    assert (np.sort(epochs) == np.arange(11)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_large_batches_are_held_one_at_a_time_and_small_ones_together():
    def means(width):
        # Only batches that are held together can see the greatest of them.
        return Stacked(jnp.arange(8.0), None).average(
            lambda b: (jnp.sin(b + jnp.zeros(width)).mean(), greatest_of_lanes(b))
        )

    for width, seen in ((10, 7), (10**6, 3.5)):
        assert_allclose(means(width), [np.sin(np.arange(8)).mean(), seen])
