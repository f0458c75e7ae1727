"""What every search promises, whatever its solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

SOLVERS = pytest.mark.parametrize("solver", [None, rbo.structured_nes()], ids=["default", "nes"])


def bowl(x, centre=2.0):
    return ((x - centre) ** 2).sum()


@SOLVERS
def test_budget_bounds_and_the_best_point_are_those_really_evaluated(solver):
    seen, low, high = [], np.array([-1, 0, -np.inf, 5]), np.array([1, np.inf, 9, 5])

    def fn(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x)
        return bowl(x)

    for budget in (1, 5, 777):
        seen.clear()
        sol = rbo.search(fn, [1, 0, 0, 5], bounds=(low, high), budget=budget, solver=solver)
        jax.effects_barrier()
        assert len(seen) == sol.counts.evaluations <= budget
        assert np.all((low <= np.array(seen)) & (np.array(seen) <= high))
        assert np.any(np.all(np.array(seen) == np.asarray(sol.x), 1))
        assert_allclose(bowl(sol.x), min(map(bowl, seen)), rtol=1e-15)
    assert_allclose(sol.x, [1, 2, 2, 5], atol=1e-3)


@SOLVERS
def test_ask_and_tell_is_the_same_search(solver):
    options = {"budget": 300, "solver": solver, "key": jax.random.PRNGKey(3), "scale": [1, 3]}
    search = rbo.ask_tell([0, 0], **options)
    while not search.done:
        search = search.tell([float(bowl(x)) for x in np.asarray(search.ask())])
    sol = rbo.search(bowl, [0, 0], **options)
    assert search.solution.counts == sol.counts
    assert_allclose(search.solution.x, sol.x, atol=1e-6)
    with pytest.raises(RuntimeError, match="is done"):
        search.ask()
    with pytest.raises(ValueError, match="must be 1 numbers"):
        rbo.ask_tell([0, 0]).tell([1, 2])


@SOLVERS
@pytest.mark.usefixtures("lanes_together")
def test_each_lane_gets_its_own_verdict(solver):
    def fn(x, kind):
        choices = [
            bowl(x),
            jnp.where(x[0] < 0.01, jnp.nan, bowl(x)),
            jnp.where(bowl(x) > 4, 4, bowl(x)),
            x.sum(),
            jnp.nan,
            1.0,
            1e18 + bowl(x),
        ]
        return jnp.array(choices)[kind]

    lanes = jax.vmap(lambda k: rbo.search(fn, np.zeros(2), (k,), solver=solver))(jnp.arange(7))
    names = [rbo.Status(int(code)).name for code in lanes.status]
    assert names[:6] == ["CONVERGED"] * 3 + ["DIVERGED", "NON_FINITE", "STALLED"]
    assert names[6] in ("STALLED", "PRECISION_LIMIT")
    assert_allclose(lanes.x[:3], 2, atol=1e-5)
    assert np.isfinite(lanes.x).all()


@SOLVERS
def test_a_target_a_history_and_aux_on_a_pytree_with_a_manifold(solver):
    def fn(x):
        return bowl(x["a"]) + bowl(x["u"], jnp.eye(3)[2]), 2 * x["a"]

    def run(target):
        start, bounds = (
            {"a": 0, "u": np.eye(3)[0], "name": "x"},
            (None, {"a": 3, "u": None, "name": None}),
        )
        options = {"manifold": {"u": rbo.Sphere()}, "has_aux": True, "history": True}
        return rbo.search(
            fn, start, bounds=bounds, solver=solver, target=target, budget=3000, **options
        )

    sol = run(1e-6)
    assert sol.converged
    assert sol.history.value[sol.steps - 1] > 1e-6 >= sol.value == sol.history.value[-1]
    assert (sol.x["name"], sol.aux) == ("x", 2 * sol.x["a"])
    assert_allclose(np.linalg.norm(sol.x["u"]), 1)
    assert not run(-1.0).converged


@SOLVERS
def test_float32_bounds_are_never_rounded_outward_and_wide_ones_cost_no_accuracy(solver):
    def run(bounds):
        return rbo.search(
            bowl,
            np.full(3, 0.7, np.float32),
            (np.float32([0, 1, 2]),),
            bounds=bounds,
            solver=solver,
        )

    x = np.asarray(run((0.7, 1.1)).x, float)
    assert 0.7 <= x[0] < 0.701
    assert 1.099 < x[2] <= 1.1
    assert_allclose(run((-1e9, 1e9)).x, [0, 1, 2], atol=1e-4)


def test_all_points_of_a_step_see_one_batch():
    def fn(x, batch):
        return bowl(x) + 1e3 * batch

    sol = rbo.search(fn, np.zeros(3), batches=jax.random.normal, key=jax.random.key(0), budget=800)
    assert_allclose(sol.x, 2, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget must be between 1"),
        ({"scale": -1}, "scale must be finite and positive"),
        ({"scale": [1, 2, 3]}, "scale must be a number, or be shaped like x0"),
        ({"bounds": (2, 3)}, "outside the bounds"),
        ({"bounds": (3, 2)}, "is not below"),
        ({"bounds": [(0, 1)] * 3}, "one pair"),
        ({"bounds": [(0, 1)] * 2}, "np.transpose"),
        ({"bounds": (0, 1), "manifold": rbo.Sphere()}, "cannot have bounds"),
        ({"solver": optax.adam(1.0)}, "needs only values"),
        ({"key": 3}, r"jax.random.key\(3\)"),
        ({"target": np.nan}, "target must be one number"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rbo.search(bowl, [1.0, 0.0], **options)


def test_the_wrong_call_and_a_derivative_are_refused():
    with pytest.raises(TypeError, match=r"for rbo\.search"):
        rbo.minimize(bowl, 0.0, solver=rbo.xnes())
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        jax.grad(lambda c: rbo.search(bowl, 0.0, (c,), solver=rbo.xnes()).x)(1.0)
