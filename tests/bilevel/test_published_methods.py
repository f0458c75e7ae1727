import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests import problems

CASE = problems.similarity()


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (rbo.adarhd, [0.5, 1, 5, 500]),
        (lambda rate: rbo.adarhd(rate, "gd"), [0.5, 1, 5, 500]),
        (lambda rate: rbo.adarhd(rate, move="exp"), [5]),
        (rbo.rhgd, [0.1, 0.5, 5]),
    ],
    ids=["cg", "gd", "exp", "rhgd"],
)
def test_reaches_the_reference_value(make, rates):
    for rate in rates:
        sol = rbo.solve(*CASE.arguments(), solver=make(rate))
        assert sol.converged
        assert_allclose(sol.value, -0.21003978, atol=1e-8)
        assert_allclose(sol.grad_norm, CASE.true_norm(sol.x), rtol=0.01)


@pytest.mark.parametrize(
    ("solver", "steps"),
    [
        (rbo.adarhd(0.5, lower_tol=1e-6, linear_tol=1e-6), 716),
        (rbo.adarhd(5, lower_tol=1e-6, linear_tol=1e-6), 108),
        (rbo.adarhd(0.5, "gd", lower_tol=1e-6, linear_tol=1e-6), 720),
        (rbo.rhgd(0.5, linear_tol=1e-6), 680),
    ],
)
def test_takes_as_many_steps_as_an_independent_prototype(solver, steps):
    sol = rbo.solve(*CASE.arguments(), solver=solver, tol=1e-4)
    assert sol.converged
    assert CASE.true_norm(sol.x) <= 1e-4
    assert abs(sol.steps - steps) <= 0.02 * steps + 1


def test_float32_converges_or_says_that_precision_ran_out():
    arguments = CASE.arguments(np.float32)
    sol = rbo.solve(*arguments, solver=rbo.adarhd(), tol=1e-5)
    assert sol.converged
    assert CASE.true_norm(sol.x, np.float32) <= 1e-5
    assert (
        rbo.solve(*arguments, solver=rbo.adarhd(), tol=1e-12).status == rbo.Status.PRECISION_LIMIT
    )


def test_too_long_a_fixed_step_fails_with_a_finite_point():
    sol = rbo.solve(*CASE.arguments(), solver=rbo.rhgd(10.0))
    assert sol.status == rbo.Status.LOWER_DIVERGED
    assert rbo.Stiefel().contains(sol.x)
    assert rbo.SPD().contains(sol.y)


def test_the_literal_algorithm_settles_away_from_the_solution_and_is_not_certified():
    tol = 1000**-0.5
    solver = rbo.adarhd(0.5, "gd", lower_tol=tol, linear_tol=tol, min_inner_steps=0)
    sol = rbo.solve(*CASE.arguments(), solver=solver, tol=1e-4, max_steps=1000)
    assert not sol.converged
    assert_allclose(sol.value, -0.170, atol=2e-3)


H, B = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([[1.0, 0, 2], [0, 1, -1]])
QUADRATIC = rbo.Bilevel(
    lambda x, y: jnp.sum((y - 1) ** 2) / 2 + x @ x / 20,
    lambda x, y: y @ H.astype(y.dtype) @ y / 2 - y @ B.astype(y.dtype) @ x,
)
OPTIMUM = np.linalg.solve(
    B.T @ np.linalg.inv(H @ H) @ B + np.eye(3) / 10, B.T @ np.linalg.solve(H, np.ones(2))
)


def transcribed_adarhd(x, y, a, b0, c0, tol, steps):
    def descend(z, gradient, s):
        taken = 0
        while np.linalg.norm(g := gradient(z)) > tol or taken == 0:
            s = np.hypot(s, np.linalg.norm(g))
            z, taken = z - g / s, taken + 1
        return z

    v = np.zeros(2)
    for _ in range(steps):
        y = descend(y, lambda y, x=x: H @ y - B @ x, b0)
        v = descend(v, lambda v, y=y: H @ v - (y - 1), c0)
        h = x / 10 + B.T @ v
        a = np.hypot(a, np.linalg.norm(h))
        x = x - h / a
    return x, y


def own_loop(tx, steps, dtype=float, problem=QUADRATIC, start=None):
    params = start or (jnp.ones(3, dtype), jnp.zeros(2, dtype))

    def step(carry, _):
        params, state = carry
        zeros = optax.tree.zeros_like(params)
        updates, state = tx.update(zeros, state, params, problem=problem, unknown_keyword=1)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def test_updates_equal_a_numpy_transcription():
    tx = rbo.adarhd(linear_solver="gd", a0=0.5, b0=2.0, c0=3.0, lower_tol=0.01, linear_tol=0.01)
    (x, y), state = own_loop(tx, 6)
    expected = transcribed_adarhd(np.ones(3), np.zeros(2), 0.5, 2.0, 3.0, 0.01, 6)
    assert_allclose(np.concatenate([x, y]), np.concatenate(expected), atol=1e-12)
    assert (state.steps, state.counts.cross_products) == (6, 6)
    assert_allclose(rbo.solve(QUADRATIC, np.ones(3), [0, 0], solver=tx, max_steps=6).x, x)


@pytest.mark.parametrize(
    "tx",
    [
        rbo.implicit_lbfgs(),
        optax.chain(rbo.adarhd(), optax.identity()),
        optax.apply_if_finite(rbo.rhgd(optax.linear_schedule(0.15, 0.1, 100)), 3),
        optax.inject_hyperparams(rbo.adarhd)(learning_rate=2.0),
    ],
    ids=["default", "chain", "schedule", "injected"],
)
def test_solvers_converge_in_a_float32_loop_of_ones_own(tx):
    (x, _), _ = own_loop(tx, 1000, np.float32)
    assert x.dtype == np.float32
    assert_allclose(x, OPTIMUM, atol=1e-3)


@pytest.mark.parametrize("make", [rbo.implicit_lbfgs, rbo.adarhd])
def test_jitted_updates_trace_once_and_stay_on_the_manifolds(make):
    problem, w, m, args = CASE.arguments(np.float32)
    tx, traces = make(), []

    @jax.jit
    def step(tx, params, state):
        traces.append(1)
        updates, state = tx.update(None, state, params, problem=problem, args=args)
        return optax.apply_updates(params, updates), state

    params = (jnp.asarray(w), jnp.asarray(m))
    state, values = tx.init(params), []
    for _ in range(3):
        params, state = step(tx, params, state)
        values.append(state.value)
    assert len(traces) == 1
    assert values[0] > values[1] > values[2]
    assert rbo.Product((rbo.Stiefel(), rbo.SPD())).contains(params)
    assert all(leaf.dtype != np.float64 for leaf in jax.tree.leaves(state))


def test_an_update_that_meets_nan_moves_nothing():
    problem = rbo.Bilevel(lambda x, y: jnp.log(x - 2) + y, lambda x, y: (y - x) ** 2)
    for tx in (rbo.adarhd(), rbo.implicit_lbfgs()):
        (x, y), state = own_loop(tx, 2, problem=problem, start=(jnp.ones(()), jnp.ones(())))
        assert (x, y, state.status) == (1, 1, rbo.Status.NON_FINITE)


@pytest.mark.parametrize("linear_solver", ["cg", "gd"])
@pytest.mark.usefixtures("lanes_together")
def test_adarhd_converges_from_any_learning_rate_under_vmap(linear_solver):
    def run(rate):
        return rbo.solve(QUADRATIC, np.ones(3), np.zeros(2), solver=rbo.adarhd(rate, linear_solver))

    lanes = jax.vmap(run)(jnp.array([0.1, 0.8, 1.0, 3.0, 100.0, 1e4]))
    assert lanes.converged.all()
    assert len(set(lanes.steps.tolist())) > 3
    assert_allclose(lanes.x, np.tile(OPTIMUM, (6, 1)), atol=1e-4)


@pytest.mark.parametrize(
    "solver", [rbo.implicit_lbfgs(), rbo.adarhd(linear_solver="gd"), rbo.rhgd()]
)
def test_counts_equal_the_calls_really_made(solver):
    calls = dict.fromkeys(rbo.Counts._fields, 0)

    def tally(name):
        jax.debug.callback(lambda: calls.update({name: calls[name] + 1}))

    @jax.custom_vjp
    def watched(y):
        return y

    def pull(_, cotangent):
        tally("hessian_products")
        return (cotangent,)

    watched.defvjp(lambda y: (y, None), pull)
    # The gradient of `square` is `watched`, so each second-order pullback passes through it.
    square = jax.custom_jvp(lambda y: y @ y / 2)
    square.defjvp(lambda y, dy: (y[0] @ y[0] / 2, watched(y[0]) @ dy[0]))

    def upper(x, y):
        tally("upper_gradients")
        return QUADRATIC.upper(x, y)

    def lower(x, y):
        tally("lower_gradients")
        return QUADRATIC.lower(x, y) + square(y)

    sol = rbo.solve(rbo.Bilevel(upper, lower), np.ones(3), np.zeros(2), solver=solver, max_steps=5)
    jax.effects_barrier()
    counts = sol.counts
    assert counts.upper_gradients == calls["upper_gradients"] == counts.cross_products
    assert counts.lower_gradients == calls["lower_gradients"]
    assert counts.hessian_products + counts.cross_products == calls["hessian_products"]
