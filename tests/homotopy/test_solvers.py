import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import homotopy_toys, landscapes
from jaxopt_rbo import homotopy


def last(toy, method):
    return homotopy_toys.path(toy.fn, jnp.array(toy.start, float), toy.steps, toy.solvers[method])[
        -1
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Rosenbrock", [0.284013, 0.0326951, 0.0419145, 0.227245, 0.0353]),
        ("Himmelblau", [1.63065e-4, 6.85308e-5, 0.214728, 1.62803e-4, 101]),
        ("Rastrigin", [24.8738, 7.95966, 0, 24.8738, 0]),
    ],
)
def test_the_toy_problems_end_where_an_independent_prototype_does(name, values):
    toy = homotopy_toys.toys()[name]
    ours = [toy.fn(last(toy, method)) for method in toy.solvers]
    assert_allclose(ours[:4], values[:4], rtol=1e-5, atol=1e-9)
    assert_allclose(ours[4], values[4], rtol=1e-2, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "centre", "radius", "shares"),
    [
        (
            "Ackley",
            0,
            0.5,
            {
                "ZOSGD": 0,
                "ratio 0.999": 1,
                "derivative": 0.85,
                "halve every 100": 0,
                "halve every 500": 1,
            },
        ),
        ("narrow well", (9.318701, 0), 2, {"ratio 0.95": 1, "ratio 0.999": 0, "derivative": 0.99}),
    ],
)
def test_random_runs_escape_as_often_as_the_prototypes(name, centre, radius, shares):
    for method, share in shares.items():
        ends = jax.vmap(lambda key, m=method: last(homotopy_toys.toys(key)[name], m))(
            jax.random.split(jax.random.key(0), 200)
        )
        assert_allclose(np.mean(np.abs(ends - np.array(centre)).max(1) < radius), share, atol=0.1)


def bowl(x):
    return 100 + jnp.sum((x - 1) ** 2)


@pytest.mark.parametrize(
    "solver",
    [
        rbo.zo_slgh(),
        rbo.zo_slgh(t_learning_rate=1e-4, estimator="antithetic", keep="last"),
        rbo.zo_slgh(optax.adam(0.01)),
        homotopy.zo_gradopt(),
        homotopy.zo_adamm(0.05),
    ],
)
def test_value_methods_work_in_float32_at_their_defaults(solver):
    sol = rbo.search(bowl, np.zeros(4, np.float32), solver=solver, budget=20_000)
    assert (sol.status, sol.x.dtype) == (rbo.Status.BUDGET_SPENT, np.float32)
    assert_allclose(sol.x, 1, atol=0.03)
    assert_allclose(sol.value, bowl(sol.x))


@pytest.mark.parametrize(
    "solver",
    [rbo.slgh(), rbo.slgh(optax.sgd(0.1, 0.5), t_learning_rate=1e-3), homotopy.gradopt(0.1)],
)
def test_gradient_methods_converge_in_float32(solver):
    sol = rbo.minimize(bowl, np.zeros(4, np.float32), solver=solver)
    assert (sol.status, sol.x.dtype) == (rbo.Status.CONVERGED, np.float32)
    # The verdict's own gradients are fewer than those of one step.
    assert sol.counts.gradients // 21 == sol.steps + 1
    assert_allclose(sol.x, 1, atol=1e-3)


def test_adamm_follows_its_recurrence():
    tx = homotopy.zo_adamm(0.1)
    plain, x = homotopy.zo_sgd(optax.identity()), jnp.zeros(3)
    states, (m, v, w) = [tx.init(x), plain.init(x)], (0, 1e-5, 1e-5)
    for _ in range(4):
        (move, states[0]), (g, states[1]) = (
            t.update(None, s, x, value_fn=bowl) for t, s in zip((tx, plain), states, strict=True)
        )
        m, v = 0.9 * m + 0.1 * g, 0.3 * v + 0.7 * g**2
        w, x = np.maximum(w, v), x + move
        assert_allclose(move, -0.1 * m / w**0.5, rtol=1e-10)


def test_a_start_at_a_local_minimum_is_left_unless_its_gradient_is_asked_for():
    start = rbo.minimize(landscapes.rastrigin, [3.0, 2.0], solver=optax.sgd(1e-3)).x

    def run(keep):
        solver = rbo.slgh(2e-3, decay=0.999, smoothed=landscapes.rastrigin, keep=keep)
        return rbo.minimize(landscapes.rastrigin, start, solver=solver, tol=1e-3, max_steps=3000)

    assert_allclose(run("last").x, 0, atol=1e-4)
    assert run("value").value < 1e-6
    solver = rbo.slgh(2e-3, decay=0.999, smoothed=landscapes.rastrigin, keep="gradient")
    assert_allclose(
        rbo.minimize(landscapes.rastrigin, start, solver=solver, max_steps=100).x, start
    )


def test_manifolds_and_minibatches():
    data = np.random.default_rng(0).normal(size=(10, 30, 3)) * 0.1 + np.array([0, 3, 4])

    def fn(x, batch):
        return -jnp.mean(batch @ x)

    options = {"manifold": rbo.Sphere(), "batches": data, "key": jax.random.key(0)}
    by_gradients = rbo.minimize(fn, [1.0, 0, 0], solver=rbo.slgh(0.02), max_steps=1500, **options)
    by_values = rbo.search(fn, [1.0, 0, 0], solver=rbo.zo_slgh(), **options)
    assert_allclose([by_gradients.x, by_values.x], [[0, 0.6, 0.8]] * 2, atol=0.02)


def test_the_derivative_rule_can_use_either_slope():
    def after_one_step(t_slope):
        tx = rbo.slgh(
            0.1, scale=0.5, t_learning_rate=0.1, t_slope=t_slope, smoothed=lambda x, t: x**2 + t**2
        )
        return tx.update(None, tx.init(1.0), 1.0, value_fn=jnp.square)[1].memory.t

    assert_allclose([after_one_step("trace"), after_one_step("derivative")], [0.3, 0.4])
