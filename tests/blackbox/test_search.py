"""What every search promises, whatever its solver."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.svm import SVC

import jaxopt_rbo as rbo
from experiments import tuning_tasks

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
    options = {"budget": 320, "solver": solver, "key": jax.random.PRNGKey(3), "scale": [1, 3]}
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
        ({"log_scale": True}, "start above zero"),
        ({"log_scale": [2, 0]}, "True or False"),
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


@SOLVERS
def test_a_tiny_solution_is_found_before_it_is_called_one(solver, dtype):
    def distance(x, rotation, centre):
        return jnp.abs(rotation @ (x - centre)).sum()

    for seed, size in enumerate([1e-5] * 5 + [1e-9] * 2):
        rng = np.random.default_rng(seed)
        rotation, centre = np.linalg.qr(rng.normal(size=(6, 6)))[0], size * rng.normal(size=6)
        args = rotation.astype(dtype), centre.astype(dtype)
        sol = rbo.search(distance, np.zeros(6, dtype), args, solver=solver, budget=12_000)
        assert_allclose(sol.x, centre, atol=1e-3 * size)


@pytest.mark.parametrize("budget", [150, None])
def test_huge_bounds_act_as_none(budget, dtype):
    def distance(x):
        return jnp.linalg.norm(x - 3)

    sol = rbo.search(distance, np.ones(3, dtype), bounds=(-1e20, 1e20), budget=budget)
    assert_allclose(sol.x, 3, atol=0.02 if budget else 1e-4)


@pytest.mark.parametrize("budget", [100, 3000])
def test_entries_on_a_log_scale_stay_within_their_bounds(budget):
    seen = []

    def loss(x):
        seen.append(float(x["rate"]))
        return math.log(x["rate"] / 3e-7) ** 2 + (x["mix"] + 0.5) ** 2 + 1 / x["cost"] ** 0.2

    low, high = {"rate": 1e-9, "mix": -1, "cost": 0.1}, {"rate": 0.1, "mix": 1, "cost": 700}
    logs = {"rate": True, "mix": False, "cost": True}
    sol = rbo.search(loss, high, bounds=(low, high), log_scale=logs, budget=budget)
    assert 1e-9 <= min(seen) < max(seen) <= 0.1
    assert_allclose([sol.x[name] for name in low], [3e-7, -0.5, 700], rtol=0.02)
    assert sol.x["cost"] <= 700


@pytest.mark.parametrize(("budget", "worst"), [(200, 0.3), (5000, 0.02)])
def test_noise_does_not_pick_the_result(budget, worst):
    rng, gaps, reported = np.random.default_rng(0), [], []
    for seed in range(5):
        search = rbo.ask_tell(np.zeros(4), bounds=(-1, 4), budget=budget, key=jax.random.key(seed))
        while not search.done:
            search = search.tell([bowl(x) + rng.normal(0, 0.5) for x in np.asarray(search.ask())])
        assert not search.solution.converged
        gaps.append(bowl(search.solution.x))
        reported.append(search.solution.value)
    assert np.median(gaps) < worst
    # The luckiest value is below -0.8.
    assert np.median(reported) > -0.5


def test_twenty_evaluations_tune_an_svc():
    task, errors = tuning_tasks.TASKS["SVC"], []
    for seed in range(5):
        bounds, key = np.log([[1e-3, 1e-6], [1e3, 10]]), jax.random.key(seed)
        search = rbo.ask_tell(np.zeros(2), bounds=bounds, budget=20, key=key)
        while not search.done:
            search = search.tell([task.loss(x, 0) for x in np.exp(search.ask())])
        errors.append(search.solution.value)
    assert task.loss(np.ones(2), 0) > 0.6
    assert max(errors) < 0.04


def test_a_scikit_learn_function_runs_with_its_own_args_aux_and_history():
    def loss(x, features, labels):
        model = SVC(C=x["C"], gamma=x["gamma"], kernel=x["kernel"]).fit(features[::2], labels[::2])
        return 1 - model.score(features[1::2], labels[1::2]), model

    features, labels = load_iris(return_X_y=True)
    args, start = (features, labels.astype(str)), {"C": 1, "gamma": 1e3, "kernel": "rbf"}
    options = {"log_scale": True, "has_aux": True, "history": True, "progress": True}
    sol = rbo.search(loss, start, args, bounds=(1e-3, 1e3), budget=15, **options)
    assert sol.value < 0.06
    assert (sol.aux.C, sol.aux.gamma) == (sol.x["C"], sol.x["gamma"])
    assert loss(sol.x, *args)[0] == sol.value
    assert sol.counts.evaluations == len(sol.history.value) == 15
    assert sol.history.value[0] > 0.5
    assert sol.history.value[-1] == sol.value


def test_a_function_that_catches_its_own_errors_is_not_taken_for_a_constant():
    def simulate(x):
        try:
            return math.hypot(*(x - 1))
        except Exception:
            return math.nan

    assert rbo.search(simulate, np.zeros(2), budget=60).value < 0.05
    with pytest.raises(ZeroDivisionError):
        rbo.search(lambda x: float(x) / 0, 1.0)
    with pytest.raises(jax.errors.ConcretizationTypeError, match="ask_tell"):
        jax.jit(lambda x0: rbo.search(float, x0).x)(1.0)


def test_a_curve_fit_in_raw_units_is_not_converged_while_an_entry_leads_down():
    times = np.linspace(0, 3600, 50, dtype=np.float32)
    levels = 5e4 * np.exp(-1e-3 * times) + 200

    def squares(p):
        return jnp.sum((p[0] * jnp.exp(-p[1] * times) + p[2] - levels) ** 2)

    sol = rbo.search(squares, np.float32([1e4, 2e-3, 0]), budget=500)
    assert not sol.converged or sol.value < 1e3


def test_a_small_budget_works_around_failures():
    def fn(x):
        return jnp.where(x.sum() > 4, bowl(x, 3), jnp.nan)

    for seed in range(10):
        sol = rbo.search(fn, np.zeros(2), bounds=(-5, 5), budget=40, key=jax.random.key(seed))
        assert sol.value < 0.05
