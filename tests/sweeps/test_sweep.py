import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from jaxopt_rbo.sweeps import axes, execution, program
from jaxopt_rbo.sweeps.axes import as_axis
from jaxopt_rbo.sweeps.execution import plan_for
from jaxopt_rbo.sweeps.program import trace


def descend(rate, key, rule=optax.sgd):
    start = jax.random.normal(key, (2,))
    return rbo.minimize(lambda x: jnp.sum((x - 1) ** 2), start, solver=rule(rate), max_steps=300)


@pytest.mark.parametrize("count", [3, 100], ids=["one by one", "by vmap"])
def test_each_lane_equals_its_solo_run_beside_lanes_that_diverge_or_never_end(count):
    rates, keys = [0.1, 1.0, 50.0], jax.random.split(jax.random.key(0), count)
    grid, alone = rbo.sweep(descend, rate=rates, key=keys), jax.jit(descend)
    assert grid.shape == grid.results.x.shape[:2] == (3, count)
    for i, j in [(0, 0), (0, count - 1), (1, 1), (2, 2)]:
        solo = alone(rates[i], keys[j])
        assert (grid.results.status[i, j], grid.results.steps[i, j]) == (solo.status, solo.steps)
        assert_allclose(grid.results.x[i, j], solo.x, rtol=1e-10)
    assert_array_equal(grid.results.converged.all(1), [True, False, False])
    assert_array_equal(grid.failed.all(1), [False, False, True])


def test_every_kind_of_axis_keeps_its_place():
    def run(name, rank, pair, data, key, fn):
        number = len(name) + 10 * jnp.ones(rank).sum() + 100 * pair["a"] * pair["b"][1] + data.sum()
        return {"number": fn(number), "key": key, "text": "same"}

    keys = [jax.random.key(5), jax.random.key(6)]
    pairs = {"a": [1, 2, 3], "b": np.array([[0, 1], [0, 2], [0, 3.0]])}
    fns = {"plus": jnp.positive, "minus": jnp.negative}
    grid = rbo.sweep(
        run,
        name=("a", "bb"),
        rank=range(1, 3),
        pair=pairs,
        data=[np.zeros(2), np.ones(2) / 4],
        key=keys,
        fn=fns,
    )
    a, b, c, d, _, f = np.meshgrid(
        [1, 2], [10, 20], [100, 400, 900], [0, 0.5], [0, 0], [1, -1], indexing="ij"
    )
    assert_array_equal(grid.results["number"], f * (a + b + c + d))
    part = grid.select(name="bb", rank=2, pair=0, key=keys[1], fn="minus")
    assert list(part.axes) == ["data"]
    assert_array_equal(part.results["number"], [-122, -122.5])
    assert (part.results["key"][0], part.results["text"]) == (keys[1], "same")


def test_best_and_columns():
    def run(solver, start):
        return rbo.minimize(
            lambda x: (x**2 - 1) ** 2 + x / 2 - jnp.exp(x - 9), start, solver=solver
        )

    solvers = {"lbfgs": rbo.lbfgs(), "newton": rbo.trust_region()}
    grid = rbo.sweep(run, solver=solvers, start=np.float32([1.0, -1.1, 40.0]))
    assert grid.results.value.min() < -1e6
    assert grid.best().settings["start"] == pytest.approx(-1.1)
    assert grid.select(solver="newton").best("x", maximize=True).settings == {"start": 1.0}
    table = pd.DataFrame(grid.columns()).set_index(["solver", "start"])
    assert table.loc[("newton", 1.0), "status"] == "CONVERGED"
    assert (
        table.loc[("lbfgs", 1.0), "counts.gradients"]
        == grid.select(solver="lbfgs", start=1).results.counts.gradients
    )
    assert grid.select(start=-1.1).shape == (2,)
    with pytest.raises(ValueError, match=r"has no value 0\.5"):
        grid.select(start=0.5)


def test_new_values_data_and_lambdas_compile_nothing_and_are_never_stale(compilations):
    def sweep(data, rates, power=2):
        return rbo.sweep(
            lambda rate: jnp.sum(rate * jnp.asarray(data)) ** power, rate=rates
        ).results

    sweep(np.ones(50), [1.0, 2.0])
    compilations.clear()
    assert_allclose(sweep(np.full(50, 2.0), [0.01, 0.02, 0.03]), [1, 4, 9])
    assert not compilations
    assert_allclose(sweep(np.ones(50), [0.04], power=3), [8])


def test_numbers_behave_as_in_a_plain_call():
    def run(e, flag, n):
        return 10**-e * (2 if flag is True else 1) / n**2

    grid = rbo.sweep(run, e=range(1, 3), flag=[False, True], n=[4 * 10**9])
    assert_allclose(grid.results[..., 0], np.array([[1, 2], [0.1, 0.2]]) / 1.6e20)


def test_a_large_integer_does_not_wrap_in_32_bit_mode():
    with jax.enable_x64(False):
        assert_allclose(rbo.sweep(lambda n: n / 2, n=[2, 2**40]).results, [1, 2**39])


def test_python_numbers_leave_a_float32_problem_float32():
    grid = rbo.sweep(lambda rate, n: rate * n * jnp.ones(2, jnp.float32), rate=[0.5], n=[3])
    assert grid.results.dtype == np.float32


def test_on_an_accelerator_the_width_fits_the_memory():
    class Device:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": 2**30, "bytes_in_use": 2**29}

    def width(size, lanes, devices=1):
        lane = program.trace(
            lambda a: jnp.sin(a * jnp.ones(size)).sum(), {}, {"a": axes.as_axis("a", [1.0])}
        )
        return execution.plan_for(lane, lanes, [Device()] * devices, cores=8).width

    assert (width(10, 1000), width(10, 1000, devices=4)) == (1024, 256)
    assert 2**27 <= width(2**20, 1000) * 8 * 2**20 <= 2**29
    assert width(2**30, 1000) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rbo.sweep(jnp.sin), "at least one axis"),
        (lambda: rbo.sweep(lambda a: a, a=0.1), "Put one value in a list"),
        (lambda: rbo.sweep(lambda a: a, a="adam"), "Put one value in a list"),
        (lambda: rbo.sweep(lambda a: a, a=jax.random.PRNGKey(0)), "is one key"),
        (lambda: rbo.sweep(lambda a: a, a=[]), "is empty"),
        (lambda: rbo.sweep(lambda a: a, b=[1]), "unexpected keyword argument 'b'"),
        (lambda: rbo.sweep(lambda a: jnp.ones(a), a=[1, 2]), "one structure, shapes and dtypes"),
        (lambda: rbo.sweep(lambda a: float(jnp.sin(a)), a=[1.0]), "return arrays from it"),
        (lambda: rbo.sweep(lambda a, b: a, a=range(10**5), b=range(10**5)), "over the limit"),
        (lambda: rbo.sweep(lambda a: a * jnp.ones(10**8), a=range(100)), "Return less"),
        (lambda: jax.jit(lambda c: rbo.sweep(lambda a: a * c, a=[1]).results)(1.0), "use jax.vmap"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_integer_arithmetic_that_would_overflow_is_pythons():
    with jax.enable_x64(False):
        square = rbo.sweep(lambda n: 1 / (n * n), n=[10, 100_000])
        mixed = rbo.sweep(lambda n, m: 1 / (n * m + 1), n=[1, 60_000], m=[60_000])
    np.testing.assert_allclose(square.results, [1e-2, 1e-10], rtol=1e-6)
    np.testing.assert_allclose(mixed.results[:, 0], [1 / 60_001, 1 / 3.6e9], rtol=1e-6)


def test_draws_follow_jaxs_setting_for_random_bits():
    def draw(seed):
        return jax.random.uniform(jax.random.key(seed), (3,))

    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            np.testing.assert_array_equal(rbo.sweep(draw, seed=[1]).results[0], draw(1))


def test_a_device_that_does_not_report_its_memory_gets_a_plan():
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    program = trace(lambda a: 2 * a, {}, {"a": as_axis("a", range(100))})
    assert plan_for(program, 100, [device], 1).width == 128
