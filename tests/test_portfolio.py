"""The default search on problems that need each of its parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import global_geometry, landscapes, rugged_search


@pytest.mark.slow
@pytest.mark.parametrize("name", landscapes.RUGGED)
def test_rugged_functions_are_solved_in_their_box(name):
    assert rugged_search.run(name, 10, range(500, 530), bounded=True).converged.mean() >= 0.9


@pytest.mark.slow
def test_an_ellipsoid_of_condition_a_million_is_always_solved(dtype):
    for seed in range(10):
        start, root = (
            np.random.default_rng(seed).normal(size=10),
            landscapes.ellipsoid_root(10, 1e6, seed),
        )
        sol = rbo.search(
            landscapes.ellipsoid,
            3 * start.astype(dtype),
            (root.astype(dtype),),
            key=jax.random.key(seed),
        )
        assert sol.value < 1e-8
        assert sol.converged


def test_kinks_steps_and_any_scale_of_value():
    def run(scale, rounding):
        def fn(x):
            z = landscapes.ellipsoid_root(5, 100, 0) @ (x - 1)
            return scale * jnp.abs(jnp.where(rounding, jnp.round(10 * z) / 10, z)).sum()

        return rbo.search(fn, np.zeros(5)).value / scale

    values = jax.lax.map(lambda pair: run(*pair), (jnp.array([1e-12, 1e12, 1]), jnp.arange(3) == 2))
    assert_allclose(values, 0, atol=1e-7)


@pytest.mark.slow
def test_it_finds_a_rotation_that_restarts_miss():
    found = global_geometry.successes("attitude from carrier phases", 20, 1)
    assert found["search"] >= max(2 * found["restarted minimize"], 0.6)


@pytest.mark.slow
def test_it_leaves_a_point_where_adarhd_stays():
    stuck, moved = global_geometry.tune_frequencies(0).values()
    assert stuck.converged
    assert stuck.value > 0.2
    assert_allclose(np.sort(np.abs(moved.x)), [5, 8], atol=0.05)


def test_the_outer_objective_has_the_hypergradient_and_is_nan_without_a_lower_minimum():
    fn = rbo.outer_objective(rbo.Bilevel(lambda x, y: y, lambda x, y: jnp.exp(y) - x * y), 0.0)
    assert_allclose(jax.value_and_grad(fn)(4.0), [np.log(4), 0.25], rtol=1e-7)
    assert np.isnan(fn(-1.0))


def test_the_outer_objective_leaves_a_lower_maximum():
    fn = rbo.outer_objective(rbo.Bilevel(lambda x, y: y**2, lambda x, y: (y**2 - x) ** 2), 0.0)
    assert_allclose(fn(2.0), 2)
