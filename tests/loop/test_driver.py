"""Lanes, history and compilation, seen through `rbo.solve`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from tests import problems

# y follows x exactly after one lower step of size 1, so RHGD is gradient descent on a x^2 / 2.
PARABOLA = rbo.Bilevel(lambda x, y, a: a * y**2 / 2, lambda x, y, a: (y - x) ** 2 / 2)


def descend(a):
    solver = rbo.rhgd(0.1, lower_steps=1, lower_learning_rate=1.0)
    return rbo.solve(PARABOLA, 1.0, 1.0, (a,), solver=solver, tol=1e-8, max_steps=100_000)


@pytest.mark.usefixtures("lanes_together")
def test_a_lane_that_diverges_or_oscillates_changes_no_other():
    lanes = jax.vmap(descend)(jnp.array([1.0, 2.0, 50.0, 20.0, np.nan]))
    for lane, a in enumerate([1.0, 2.0]):
        solo = descend(a)
        assert solo.converged
        assert (lanes.steps[lane], lanes.status[lane]) == (solo.steps, solo.status)
        assert_allclose(lanes.x[lane], (1 - 0.1 * a) ** int(solo.steps))
        assert [count[lane] for count in lanes.counts] == list(solo.counts)
    expected = [rbo.Status.DIVERGED, rbo.Status.STALLED, rbo.Status.NON_FINITE]
    assert lanes.status[2:].tolist() == expected
    assert np.isfinite(lanes.x).all()
    assert lanes.steps[3] < 1000
    assert "1 x STALLED" in lanes.message


@pytest.mark.usefixtures("lanes_together")
def test_lanes_of_the_default_solver_equal_solo_runs():
    case = problems.similarity()
    problem, w, m, (_, _, x, y) = case.arguments()
    run = jax.jit(lambda m, x: rbo.solve(problem, w, m, (1.0, 1.0, x, y), tol=1e-8))
    ms, xs = np.stack([m, 3 * m, -m, m]), np.stack([x, 2 * x, x, np.nan * x])
    lanes = jax.vmap(run)(ms, xs)
    assert lanes.status[2:].tolist() == [rbo.Status.INVALID_START, rbo.Status.NON_FINITE]
    for lane in range(2):
        solo = run(ms[lane], xs[lane])
        assert solo.converged
        assert lanes.converged[lane]
        assert lanes.steps[lane] == solo.steps
        assert_allclose(lanes.x[lane], solo.x, atol=1e-9)


@pytest.mark.parametrize("solver", [rbo.implicit_lbfgs(), rbo.adarhd()])
def test_history_and_aux_follow_the_iterates(solver):
    problem = rbo.Bilevel(
        lambda x, y: (jnp.cosh(y - 1), {"x": x, "sign": y > 0}), lambda x, y: (y - x) ** 2
    )
    run = functools.partial(rbo.solve, problem, -1.0, 0.0, solver=solver, tol=1e-6, has_aux=True)
    sol, short, plain = run(max_steps=200, history=True), run(max_steps=2), run(max_steps=200)
    history, steps = sol.history, int(sol.steps)
    assert sol.converged
    assert plain.history is None
    assert (plain.steps, short.steps, short.status) == (steps, 2, rbo.Status.MAX_STEPS)
    assert history.value.shape == (201,)
    assert_allclose(history.aux["x"][np.array([0, 2, steps])], [-1, short.x, sol.x])
    assert_allclose(history.value[0], np.cosh(2), rtol=1e-3)
    assert_array_equal(history.aux["x"][steps:], sol.aux["x"])
    assert np.all(np.diff(history.counts.upper_gradients[: steps + 1]) > 0)


def test_new_data_and_settings_do_not_compile_again(compilations):
    problem = rbo.Bilevel(
        lambda x, y, data, shift: jnp.sum((y - shift) ** 2),
        lambda x, y, data, shift: jnp.sum((data @ y - x) ** 2),
    )
    rng = np.random.default_rng(0)

    def run(rate, shift, tol, steps):
        data = np.eye(500) + rng.normal(size=(500, 500)) / 200
        start, solver = np.zeros(500), rbo.adarhd(rate)
        return rbo.solve(
            problem, start, start, (data, shift), solver=solver, tol=tol, max_steps=steps
        )

    first = run(1.0, 1.0, 1e-3, 3)
    compiled = len(compilations)
    second = run(0.25, 2.0, 1e-4, 4)
    assert compiled > 0
    assert len(compilations) == compiled
    assert (first.steps, second.steps) == (3, 4)


def test_solvers_lower_for_accelerators_with_data_as_arguments():
    problem, *inputs = problems.similarity(n=5000).arguments(np.float32)
    for solver in (None, rbo.adarhd(linear_solver="gd")):
        run = jax.jit(lambda *a, solver=solver: rbo.solve(problem, *a, solver=solver).value)
        text = jax.export.export(run, platforms=["cuda", "tpu"])(*inputs).mlir_module()
        assert "callback" not in text
        assert "tensor<5000x10xf32>" in text.split("func.func public @main")[1].splitlines()[0]
