"""A plain call reads its functions afresh, and compiles only what it has not seen."""

import functools
import gc
import os
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo.programs import cache
from tests.solvers import SOLVERS, kind_of
from tests.test_contract import TARGET, in_one_call

ZEROS, SETTINGS = np.zeros(2), {"target": 0.0}
LEVEL = 0.0


def gap(x, target):
    return jnp.sum((x - target) ** 2)


def minimiser(fn, *args, **options):
    return rbo.minimize(fn, ZEROS, args, tol=1e-5, **options).x


def reads_global(x):
    return gap(x, LEVEL)


def lbfgs_loop(fn):
    tx, x = rbo.lbfgs(), jnp.zeros(2)
    state = tx.init(x)
    for _ in range(3):
        move, state = tx.update(None, state, x, value_fn=fn)
        x += move
    return x


def pair(fn):
    return rbo.Bilevel(lambda x, y: fn(y), lambda x, y: gap(y, x))


def link(fn):
    tx = rbo.hypergradient_link(pair(fn), ZEROS)
    return -tx.update(None, tx.init(ZEROS), ZEROS)[0] / 2


CALLS = {
    "minimize": minimiser,
    "update": lbfgs_loop,
    "solve": lambda fn: rbo.solve(pair(fn), ZEROS, ZEROS, tol=1e-5).x,
    "minimax": lambda fn: rbo.minimax(lambda x, y: fn(x) - y @ y, ZEROS, ZEROS, tol=1e-5).x,
    "hypergradient": lambda fn: -rbo.hypergradient(pair(fn), ZEROS, ZEROS) / 2,
    "link": link,
    "search": lambda fn: rbo.search(fn, ZEROS, solver=rbo.structured_nes()).x,
    "infer": lambda fn: rbo.infer(lambda x: -fn(x), ZEROS).x,
    "smooth": lambda fn: -rbo.homotopy.smooth(fn, ZEROS, 0.1, estimator="gradients").gradient / 2,
    "sweep": lambda fn: rbo.sweep(lambda a: a * minimiser(fn), a=[1.0]).results[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_changed_global_gives_the_new_answer_from_the_same_program(
    name, monkeypatch, compilations
):
    for level in (1.0, 2.5):
        compilations.clear()
        monkeypatch.setitem(globals(), "LEVEL", level)
        assert_allclose(CALLS[name](reads_global), level, atol=1e-3)
    assert not compilations


class Objective:
    def __call__(self, x):
        return gap(x, self.target)


def test_attributes_mutable_args_and_jitted_closures_are_data(compilations):
    fn, settings = Objective(), types.SimpleNamespace()
    for target in ([1.0, 2.0], [3.0, -1.0]):
        fn.target = settings.target = np.array(target)
        compilations.clear()
        found = [
            minimiser(fn),
            minimiser(lambda x, settings: gap(x, settings.target), settings),
            minimiser(jax.jit(functools.partial(gap, target=fn.target))),
        ]
        assert_allclose(found, [target] * 3, atol=1e-4)
    assert not compilations


def test_numpy_and_jax_arrays_share_a_program(compilations):
    on_device = jnp.ones(2)
    minimiser(gap, np.ones(2))
    compilations.clear()
    assert_allclose(minimiser(gap, on_device), 1, atol=1e-4)
    assert not compilations


def test_an_array_changed_in_place_is_read_again(tmp_path):
    data = np.array([1.0, 2.0])

    def run(a):
        return a * minimiser(gap, data) + minimiser(lambda x: gap(x, data))

    gc.disable()  # No cycle may keep JAX's conversion of the old values alive.
    try:
        with jax.enable_x64(False):
            assert_allclose(rbo.sweep(run, a=[1.0], checkpoint=tmp_path).results[0], [2, 4], 1e-4)
            data *= 10
            assert_allclose(rbo.sweep(run, a=[1.0]).results[0], [20, 40], 1e-4)
            assert_allclose(run(1), [20, 40], 1e-4)
            data *= 10
            assert_allclose(run(1), [200, 400], 1e-4)
            with pytest.raises(ValueError, match="other data"):
                rbo.sweep(run, a=[1.0], checkpoint=tmp_path)
    finally:
        gc.enable()


def one_step(**options):
    return rbo.minimize(gap, ZEROS, (1.0,), max_steps=1, tol=0, **options).x


@jax.custom_vjp
def tilted(x):
    return jnp.sum(x**2) / 2


tilted.defvjp(lambda x: (tilted(x), x), lambda x, g: (g * (x - SETTINGS["target"]),))


class Shifted(rbo.Euclidean):
    def retract(self, x, u):
        return x + u + (u != 0) * (SETTINGS["target"] - 1)


def add_target(total, _):
    return total + SETTINGS["target"], None


PARTIAL = functools.partial(add_target)
CHECKPOINTED = jax.checkpoint(lambda x: gap(x, SETTINGS["target"]))
SCHEDULED = optax.sgd(lambda step: SETTINGS["target"] / 2)
FROZEN = frozendict(rate=lambda: SETTINGS["target"] / 2)
WIDE = np.zeros(5000)
READERS = {
    "scan": lambda: minimiser(lambda x: gap(x, jax.lax.scan(add_target, 0.0, length=1)[0])),
    "partial as a body": lambda: minimiser(
        lambda x: gap(x, jax.lax.scan(PARTIAL, 0.0, length=1)[0])
    ),
    "scan in a schedule": lambda: one_step(
        solver=optax.sgd(lambda step: jax.lax.scan(add_target, 0.0, length=1)[0] / 2)
    ),
    "checkpoint": lambda: minimiser(CHECKPOINTED),
    "schedule": lambda: one_step(solver=SCHEDULED),
    "frozendict": lambda: one_step(solver=optax.sgd(lambda step: FROZEN["rate"]())),
    "schedule with data": lambda: one_step(
        solver=optax.sgd(lambda step: jnp.asarray(WIDE + SETTINGS["target"])[step] / 2)
    ),
    "custom rule": lambda: rbo.minimize(tilted, ZEROS, solver=optax.sgd(1.0), tol=1e-5).x,
    "manifold": lambda: one_step(solver=optax.sgd(0.5), manifold=Shifted()),
    "manifold's method": lambda: Shifted().retract(ZEROS, ZEROS + 1),
    "sampler": lambda: (
        rbo.minimize(
            gap, ZEROS, batches=sample, key=jax.random.key(0), solver=optax.sgd(0.5), max_steps=1
        ).x
    ),
    "closed form": lambda: SMOOTHED.update(None, SMOOTHED.init(ZEROS), ZEROS, value_fn=jnp.sum)[0],
    "riemannian": lambda: slope(
        UNIT + CURVED.update(np.array([0, -2.0]), CURVED.init(UNIT), UNIT)[0]
    ),
}
UNIT, CURVED = np.array([1.0, 0]), rbo.riemannian(SCHEDULED, rbo.Sphere())
SMOOTHED = rbo.slgh(0.5, smoothed=lambda x, t: gap(x, SETTINGS["target"]) + t**2)


def sample(key):
    return SETTINGS["target"] + 0 * jax.random.normal(key)


def slope(x):
    return x[1] / x[0]


@pytest.mark.parametrize("name", READERS)
def test_other_code_of_a_users_is_read_afresh_too(name, monkeypatch):
    for target in (1.0, 3.0, 1.0):
        monkeypatch.setitem(SETTINGS, "target", target)
        assert_allclose(READERS[name](), target, atol=1e-4)


def test_a_schedule_may_read_the_environment(monkeypatch):
    solver = optax.sgd(lambda step: float(os.getenv("RATE")))
    for rate in (0.5, 1.5):
        monkeypatch.setenv("RATE", str(rate))
        assert_allclose(one_step(solver=solver), 2 * rate)


def test_an_eager_loop_with_a_new_rate_at_each_step_compiles_once(compilations):
    for rate in (0.11, 0.22, 0.33):
        compilations.clear()
        tx = rbo.riemannian(optax.sgd(rate), rbo.Sphere())
        move, _ = tx.update(np.array([0, -1.0]), tx.init(UNIT), UNIT)
        assert_allclose(slope(UNIT + move), rate)
    assert not compilations


@pytest.mark.parametrize("size", [2, 2000])
def test_a_function_with_a_custom_rule_may_close_over_data(size):
    shift = np.ones(size)
    shifted = jax.custom_vjp(lambda x: x - shift)
    shifted.defvjp(lambda x: (shifted(x), None), lambda _, g: (g,))
    for level in (1.0, 2.0):
        shift = np.full(size, level)
        sol = rbo.minimize(lambda x: gap(shifted(x), 0), np.zeros(size), tol=1e-5)
        assert_allclose(sol.x, level, atol=1e-4)


def test_a_manifold_rule_is_asked_again():
    chosen = [rbo.Euclidean()]

    def rule(path, leaf):
        return chosen[-1]

    for expected in (3, 1):
        assert_allclose(
            rbo.minimize(gap, UNIT, (3 * UNIT,), manifold=rule, tol=1e-6).x[0], expected
        )
        chosen.append(rbo.Sphere())


def test_a_callback_is_the_present_one_and_a_new_lambda_compiles_nothing(compilations):
    def counted(seen):
        def fn(x):
            jax.debug.callback(lambda: seen.append(1))
            return gap(x, 1.0)

        return fn

    first, second = [], []
    fn = counted(first)
    minimiser(fn)
    count = len(first)
    compilations.clear()
    minimiser(fn)
    assert not compilations
    minimiser(counted(second))
    assert (len(first), len(second)) == (2 * count, count) != (0, 0)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_new_solver_of_the_same_kind_is_not_traced_again(name, monkeypatch):
    def trace():
        options = {} if kind_of(solver := SOLVERS[name]()) == "search" else {"tol": 0.1}
        traced = jax.make_jaxpr(lambda t: in_one_call(solver, t, **options).value)(TARGET)
        return [e.params["jaxpr"] for e in traced.eqns if "rbo_" in e.params.get("name", "")]

    (first,), (second,) = trace(), trace()
    assert first is second


def test_the_cache_is_bounded_and_holds_no_data(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    monkeypatch.setattr(cache, "_PROGRAMS", type(cache._PROGRAMS)())
    for size in (2, 3, 4):
        closed_over, given = jnp.ones(size), np.ones(size)
        rbo.minimize(
            lambda x, a, b=closed_over: gap(x, a + b),
            np.zeros(size),
            (given,),
            solver=optax.sgd(0.5),
            tol=0.1,
        )
        rbo.sweep(lambda a, b=closed_over: a * b, a=[1.0])
    references = weakref.ref(closed_over), weakref.ref(given)
    del closed_over, given
    gc.collect()
    assert len(cache._PROGRAMS) == 2
    assert [reference() for reference in references] == [None, None]
