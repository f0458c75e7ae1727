"""`rbo.minimize` ends at known minimisers, or says why not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, invariant, sample

MONITORED = {
    "lbfgs": rbo.lbfgs(),
    "cg": rbo.conjugate_gradient(),
    "bb": rbo.barzilai_borwein(),
    "descent": rbo.gradient_descent(),
    "trust": rbo.trust_region(),
}
RULES = {"adanorm": rbo.adanorm(), "dog": rbo.dog(), "momentum": optax.sgd(0.05, momentum=0.5)}
SOLVERS = MONITORED | RULES

RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(12, 12)))[0]
COVARIANCE = BASIS * np.linspace(3, 0.1, 12) @ BASIS.T
START = np.linalg.qr(RNG.normal(size=(12, 3)))[0]


def pca(x, covariance):
    return -jnp.sum(x * (covariance @ x))


def rosenbrock(x, scale=1.0):
    return scale * jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("name", SOLVERS)
def test_every_solver_finds_the_principal_subspace(name, dtype):
    inputs = START.astype(dtype), (COVARIANCE.astype(dtype),)
    sol = rbo.minimize(pca, *inputs, manifold=rbo.Grassmann(), solver=SOLVERS[name])
    assert sol.converged, sol.message
    assert sol.x.dtype == sol.value.dtype == dtype
    assert rbo.Grassmann().dist(sol.x, BASIS[:, :3]) < (1e-5 if dtype == np.float64 else 5e-3)


@pytest.mark.parametrize("name", ["lbfgs", "trust", "dog"])
def test_one_point_on_every_manifold_at_once(name):
    manifolds = {key: manifold for key, (manifold, _) in MANIFOLDS.items()}
    drawn = {key: sample(*MANIFOLDS[key]) for key in MANIFOLDS}
    start = {key: x for key, (x, *_) in drawn.items()}
    target = {key: manifolds[key].retract(x, u) for key, (x, u, _) in drawn.items()}

    def misfit(x, target):
        gaps = (invariant(m, x[key]) - invariant(m, target[key]) for key, m in manifolds.items())
        return sum(jnp.sum(gap**2) for gap in gaps)

    sol = rbo.minimize(
        misfit,
        start,
        (target,),
        manifold=manifolds,
        solver=SOLVERS[name],
        tol=1e-5,
        max_steps=10**5,
    )
    assert sol.converged, sol.message
    assert misfit(sol.x, target) < 1e-7
    assert rbo.Product(manifolds).contains(sol.x)


@pytest.mark.parametrize("name", ["lbfgs", "cg", "bb", "trust"])
def test_the_default_tolerance_ignores_the_scale_and_a_steep_start(name, dtype):
    for scale, start in [(1, -1.2), (1e-12, -1.2), (1e12, -1.2), (1, 300), (1, 1)]:
        x0 = np.array([start, 1], dtype)
        sol = rbo.minimize(rosenbrock, x0, (np.asarray(scale, dtype),), solver=SOLVERS[name])
        assert sol.converged, (scale, start, sol.status)
        assert_allclose(sol.x, 1, atol=1e-5 if dtype == np.float64 else 1e-2)


@pytest.mark.parametrize("name", ["lbfgs", "trust"])
def test_minima_on_the_boundary(name, dtype):
    target = np.array([0.9, 0.5, -0.3, 0.1, -2], dtype)
    sol = rbo.minimize(
        lambda p: jnp.sum((p - target) ** 2),
        np.full(5, 0.2, dtype),
        manifold=rbo.Simplex(),
        solver=SOLVERS[name],
    )
    assert sol.converged
    assert sol.steps < 40
    assert_allclose(sol.x, [0.7, 0.3, 0, 0, 0], atol=1e-3)

    order = [2, 0, 3, 1]
    costs = (1 - np.eye(4)[order] + 0.3 * np.random.default_rng(1).random((4, 4))).astype(dtype)
    sol = rbo.minimize(
        lambda plan: jnp.sum(costs * plan),
        np.full((4, 4), 0.25, dtype),
        manifold=rbo.Couplings(rows=1),
        solver=SOLVERS[name],
    )
    assert sol.converged
    assert_allclose(sol.x, np.eye(4)[order], atol=1e-4)


@pytest.mark.parametrize("name", ["lbfgs", "cg", "trust"])
@pytest.mark.usefixtures("lanes_together")
def test_failures_have_a_status(name):
    def run(which, **keywords):
        def fn(x, which):
            cases = [
                lambda: -x.sum(),
                lambda: -x @ x,
                lambda: jnp.abs(x - 0.3).sum() + 0.1 * x[0],
                lambda: jnp.nan * x[0],
            ]
            return jax.lax.switch(which, [*cases, lambda: rosenbrock(x) + jnp.sum(jnp.sin(x))])

        return rbo.minimize(fn, [2, 3], (jnp.asarray(which),), solver=SOLVERS[name], **keywords)

    lanes = jax.vmap(run)(jnp.arange(5))
    expected = ["DIVERGED", "DIVERGED", "STALLED", "NON_FINITE", "CONVERGED"]
    assert [rbo.Status(int(code)).name for code in lanes.status] == expected
    assert np.isfinite(lanes.x).all()
    assert run(4, tol=1e-30).status == rbo.Status.PRECISION_LIMIT
    assert run(4, tol=1e-30, max_steps=2).status == rbo.Status.MAX_STEPS


@pytest.mark.usefixtures("lanes_together")
def test_lanes_of_an_optax_rule():
    def descend(a):
        return rbo.minimize(lambda y: a * y**2 / 2, 1.0, solver=optax.sgd(0.1), tol=1e-8)

    lanes = jax.vmap(descend)(jnp.array([1.0, 2.0, 50.0, 20.0]))
    assert_allclose(lanes.x[:2], np.array([0.9, 0.8]) ** lanes.steps[:2])
    expected = ["CONVERGED", "CONVERGED", "DIVERGED", "STALLED"]
    assert [rbo.Status(int(code)).name for code in lanes.status] == expected
    assert np.isfinite(lanes.x).all()


def test_optax_rules_that_take_the_objective():
    sol = rbo.minimize(rosenbrock, [-1.2, 1], solver=optax.lbfgs())
    assert sol.converged
    assert_allclose(sol.x, 1, atol=1e-5)
    with pytest.raises(TypeError, match=r"scale_by_lbfgs reads the parameters.*Grassmann"):
        rbo.minimize(pca, START, (COVARIANCE,), manifold=rbo.Grassmann(), solver=optax.lbfgs())


def test_dog_is_that_of_optax_in_flat_space():
    x0 = jnp.array([-1.2, 1.0])
    peer = optax.contrib.dog(init_step=("heuristic", 1e-3), eps=0.0)
    ours, theirs = (
        rbo.minimize(rosenbrock, x0, solver=tx, max_steps=30).x for tx in (rbo.dog(1e-3), peer)
    )
    assert_allclose(ours, theirs, rtol=1e-6)


def test_history_aux_and_counts():
    calls = []

    def fn(x):
        jax.debug.callback(lambda: calls.append(1))
        return rosenbrock(x), {"x": x}

    sol = rbo.minimize(fn, [-1.2, 1], has_aux=True, history=True, max_steps=60)
    jax.effects_barrier()
    assert sol.counts.gradients == len(calls) - 1  # The aux is evaluated once more.
    assert_allclose(sol.aux["x"], sol.x)
    assert_allclose(sol.history.value, jax.vmap(rosenbrock)(sol.history.aux["x"]), atol=1e-14)
    assert (np.diff(sol.history.value) <= 0).all()


def test_new_data_and_settings_compile_nothing(compilations):
    def run(scale, rate):
        keywords = {"solver": rbo.dog(rate), "tol": rate, "max_steps": int(scale)}
        return rbo.minimize(pca, START, (scale * COVARIANCE,), manifold=rbo.Stiefel(), **keywords)

    run(3.0, 1e-3)
    compilations.clear()
    assert int(run(5.0, 1e-4).steps) == 5
    assert not compilations


@pytest.mark.parametrize("name", MONITORED)
def test_solvers_step_in_a_users_own_loop(name):
    tx = rbo.riemannian(SOLVERS[name], rbo.Grassmann())

    def step(carry, _):
        x, state = carry
        updates, state = tx.update(None, state, x, value_fn=pca, covariance=COVARIANCE, other=1)
        return (optax.apply_updates(x, updates), state), state.value

    (x, state), values = jax.lax.scan(step, (START, tx.init(START)), length=150)
    assert rbo.Grassmann().dist(x, BASIS[:, :3]) < 1e-6
    assert state.steps == 150
    assert_allclose(values[-1], pca(x, COVARIANCE))


def test_an_equinox_model_is_a_point():
    class Model(eqx.Module):
        basis: jax.Array = rbo.manifold_field(rbo.Grassmann())
        shift: jax.Array
        activation: object

    def fn(model):
        return pca(model.basis, COVARIANCE) + (model.activation(model.shift) - 0.5) ** 2

    for solver in (None, rbo.riemannian(optax.sgd(0.1))):
        sol = rbo.minimize(fn, Model(jnp.asarray(START), jnp.zeros(()), jnp.tanh), solver=solver)
        assert sol.converged
        assert_allclose(sol.x.shift, np.arctanh(0.5), rtol=1e-5)


def test_solvers_lower_for_accelerators():
    for name in ("lbfgs", "trust", "dog"):

        def run(x, covariance, solver=SOLVERS[name]):
            return rbo.minimize(pca, x, (covariance,), manifold=rbo.Grassmann(), solver=solver).x

        exported = jax.export.export(jax.jit(run), platforms=["cuda", "tpu"])
        assert "callback" not in exported(np.float32(START), np.float32(COVARIANCE)).mlir_module()


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"fn": START, "x0": pca}, (TypeError), "fn must be a function"),
        ({"args": ()}, TypeError, r"fn is called as fn\(x, \*args\) with 0 args"),
        ({"fn": lambda x, c: x}, ValueError, "must return a scalar"),
        ({"x0": 2 * START}, ValueError, "x0 is not on Stiefel"),
        ({"x0": START.astype(np.float16)}, TypeError, "float16"),
        ({"solver": optax.adam}, TypeError, "solver must be the result of calling"),
        ({"solver": rbo.adarhd()}, TypeError, "bilevel solver"),
        ({"unroll": True, "max_steps": 3}, TypeError, "needs a solver with a step rule"),
        ({"unroll": True, "solver": rbo.dog()}, TypeError, "needs max_steps"),
        ({"batches": lambda key: key}, TypeError, "pass key="),
        (
            {
                "fn": lambda x, b, c: pca(x, c),
                "batches": lambda key: np.ones(2),
                "key": jax.random.key(0),
            },
            TypeError,
            "ignores its key",
        ),
        ({"batches": iter([1])}, TypeError, "loop of your own"),
        ({"batches": (np.ones(3), np.ones(4))}, ValueError, "first axis"),
        ({"batches": np.ones((3, 0))}, ValueError, "not empty"),
        ({"batches": [(np.ones(3), np.ones(3))] * 2}, TypeError, "Stack a list"),
    ],
)
def test_mistakes_are_named(keywords, error, words):
    call = {"fn": pca, "x0": START, "args": (COVARIANCE,), "manifold": rbo.Stiefel()}
    with pytest.raises(error, match=words):
        rbo.minimize(**call | keywords)


@pytest.mark.parametrize("name", ["lbfgs", "cg", "trust"])
@pytest.mark.usefixtures("lanes_together")
def test_an_unscaled_feature_is_solved_or_reported(name, dtype):
    def fit(seed, scale):
        features = jax.random.normal(jax.random.key(seed), (100, 3), dtype).at[:, 0].mul(scale)
        residual = lambda x: jnp.mean((features @ x - features.sum(1)) ** 2)  # noqa: E731
        return rbo.minimize(residual, jnp.zeros(3, dtype), solver=SOLVERS[name])

    scales = [300, 1e3, 3e3, 1e4] if dtype == np.float32 else [1e5, 1e6, 1e7, 1e8]
    lanes = jax.vmap(fit)(jnp.arange(44), jnp.array(10 * scales + 4 * [10], dtype))
    solved = np.abs(lanes.x - 1).max(1) < 1e-2
    # Conjugate gradients take only their own steps, which cannot cross the stiffest of these.
    assert solved[:40].mean() >= {"lbfgs": 1, "trust": 0.75, "cg": 0.4}[name]
    assert lanes.converged[40:].all()
    assert solved[lanes.converged].all()


@pytest.mark.parametrize("name", ["lbfgs", "trust"])
def test_a_small_start_leaves_its_plateau(name):
    start, target = np.float32([1e-4, 1, 1]), np.float32([1, 2, 3])
    for manifold, shape in ((rbo.Positive(), np.asarray), (rbo.SPD(), np.diag)):
        keywords = {"manifold": manifold, "solver": SOLVERS[name]}
        sol = rbo.minimize(
            lambda x, t: jnp.sum((x - t) ** 2), shape(start), (shape(target),), **keywords
        )
        assert sol.converged
        assert_allclose(sol.x, shape(target), atol=1e-3)
