"""Solvers that users put together from `rbo.core`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo import core

CURVATURES = np.array([1.0, 4, 30])


def bowl(x):
    return CURVATURES @ (x - 1) ** 2 / 2


class Halving(core.LineSearch):
    def step(self, bracket, trial):
        return trial.rise < 0, bracket._replace(step_size=bracket.step_size / 2)


class Downhill(core.Direction):
    def direction(self, state, pairs, length):
        return -state.gradient


def by_hand(steps):
    x = np.zeros(3)
    for _ in range(steps):
        step = -CURVATURES * (x - 1)
        while bowl(x + step) >= bowl(x):
            step /= 2
        x = x + step
    return x


def test_a_direction_and_a_line_search_in_one_call_and_in_optax():
    solver = core.LineSearchMethod(Downhill(), Halving())
    assert_allclose(
        rbo.minimize(bowl, np.zeros(3), solver=solver, tol=0, max_steps=5).x, by_hand(5)
    )
    tx, x = core.as_optax(solver), jnp.zeros(3)
    state = tx.init(x)
    for _ in range(5):
        updates, state = tx.update(None, state, x, value_fn=bowl)
        x = optax.apply_updates(x, updates)
    assert_allclose(x, by_hand(5))


class HeavyBall(core.Solver):
    def init(self, oracle, x):
        return jnp.zeros(3)

    def step(self, oracle, state):
        x, here, state = oracle.evaluate(state, state.direction)
        velocity = 0.5 * state.memory - 0.05 * here.gradient
        state = state.moved_to(x, here, oracle.precision)
        return state._replace(direction=velocity, memory=velocity)


def test_a_solver_of_ones_own_gets_the_verdict():
    sol = rbo.minimize(lambda x: jnp.sum(jnp.cos(x)), np.zeros(3), solver=HeavyBall())
    assert sol.converged
    assert_allclose(np.abs(sol.x), np.pi, rtol=1e-5)


class Below(core.Termination):
    value: jax.Array

    def is_done(self, oracle, state):
        return state.value < self.value, None


def test_a_stopping_rule_ends_the_run_at_once():
    sol = rbo.minimize(bowl, np.zeros(3), termination=Below(0.1), history=True, max_steps=20)
    assert sol.converged
    assert sol.steps == np.argmax(sol.history.value < 0.1) > 0
    with pytest.raises(TypeError, match="takes the place of tol"):
        rbo.minimize(bowl, np.zeros(3), termination=Below(0.1), tol=1e-3)


def test_gradient_descent_takes_only_its_own_steps():
    def recorded(x):
        return 1 + bowl(x), x

    keywords = {"solver": rbo.gradient_descent(), "history": True, "max_steps": 1000}
    sol = rbo.minimize(recorded, np.zeros(3), has_aux=True, **keywords)
    points = np.asarray(sol.history.aux[: sol.steps + 1])
    rates = np.diff(points, axis=0) / (CURVATURES * (1 - points[:-1]))
    assert sol.converged
    assert_allclose(rates[:, 0], rates[:, 1], rtol=1e-3)
