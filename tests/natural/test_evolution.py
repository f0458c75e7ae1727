import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from experiments import landscapes
from jaxopt_rbo.linalg.draws import normal, seed_at, seed_from
from jaxopt_rbo.natural.evolution import by_rank

STRATEGIES = pytest.mark.parametrize("make", [rbo.xnes, rbo.structured_nes])
ROOT = landscapes.ellipsoid_root(6, 1e4, 0)


def test_xnes_matches_a_transcription_of_the_paper():
    search = rbo.ask_tell(np.ones(6), scale=0.5, solver=rbo.xnes()).tell([0.0])
    mean, root, n = np.ones(6), 0.5 * np.eye(6), 9
    weights = np.maximum(0, np.log(n / 2 + 1) - np.log(np.arange(1, n + 1)))
    utilities, rate = weights / weights.sum() - 1 / n, (9 + 3 * np.log(6)) / (5 * 6**1.5)
    for step in range(5):
        z = np.asarray(
            normal(seed_at(seed_from(jax.random.key(0)), jnp.int32(step)), (n, 6), float)
        )
        assert_allclose(search.ask(), mean + z @ root.T, atol=1e-10)
        values = [landscapes.ellipsoid(w, ROOT) for w in mean + z @ root.T]
        search, z = search.tell(values), z[np.argsort(values)]
        mean = mean + root @ (utilities @ z)
        root = root @ scipy.linalg.expm(rate / 2 * z.T @ (utilities[:, None] * z))


@pytest.mark.parametrize("copies", [1, 60])
def test_ties_share_their_rows(copies):
    values = jnp.repeat(jnp.array([3, jnp.inf, 1, 3, jnp.inf]), copies)
    shared = by_rank(values, np.repeat([10.0, 6, 2, 1, 0], copies)[:, None])
    assert_allclose(shared[::copies, 0], [4, 0.5, 10, 4, 0.5])


@STRATEGIES
def test_a_rotated_ellipsoid_is_solved(make, dtype):
    sol = rbo.search(
        landscapes.ellipsoid, np.ones(6, dtype), (ROOT.astype(dtype),), solver=make(), budget=30_000
    )
    assert (sol.status, sol.x.dtype) == (rbo.Status.CONVERGED, dtype)
    assert np.abs(sol.x).max() < 100 * np.finfo(dtype).eps ** 0.8


@STRATEGIES
def test_a_sample_that_is_always_nan_ranks_last_and_is_counted(make):
    search, spoiled = rbo.ask_tell(np.ones(3), solver=make(population=16), budget=20_000), 0
    while not search.done:
        values = np.sum(np.asarray(search.ask()) ** 2, 1)
        values[3:4], spoiled = np.nan, spoiled + (len(values) > 3)
        search = search.tell(values)
    assert search.solution.converged
    assert search.solution.value < 1e-20
    assert search.solution.counts.non_finite == spoiled


@pytest.mark.parametrize("size", [1, 5])
def test_a_maximum_at_a_centre_of_symmetry_is_left(size):
    def fn(w):
        return jnp.sum((w**2 - 1) ** 2)

    sol = rbo.search(fn, np.zeros(size), scale=0.1, solver=rbo.structured_nes())
    assert sol.converged
    assert sol.value < 1e-15


def test_only_ranks_matter():
    def run(power):
        def fn(w):
            return landscapes.ellipsoid(w, ROOT) ** power

        return rbo.search(fn, np.ones(6), solver=rbo.structured_nes(), budget=500).x

    assert_array_equal(*jax.lax.map(run, jnp.array([1.0, 0.1])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "budget"),
    [(None, 13_000), (rbo.natural.Lower(4), 40_000), (rbo.natural.Heisenberg(2, 4), 25_000)],
)
def test_stiff_directions_are_learned(structure, budget):
    args, solver = (1.0, landscapes.orthonormal(40, 2, 7), 1e6), rbo.structured_nes(structure)
    assert rbo.search(
        landscapes.spiked, np.ones(40), args, solver=solver, budget=budget, target=1e-8
    ).converged


@STRATEGIES
def test_in_an_optax_loop_on_a_sphere(make):
    tx = optax.chain(rbo.riemannian(make(scale=0.3), {"u": rbo.Sphere()}))

    def step(carry, _):
        moves, state = tx.update(
            None,
            carry[1],
            carry[0],
            value_fn=lambda x, a: -x["u"] @ a,
            args=(jnp.array([0.0, 3, 4]),),
        )
        return (optax.apply_updates(carry[0], moves), state), None

    start = {"u": jnp.eye(3)[0]}
    (end, (state,)), _ = jax.lax.scan(step, (start, tx.init(start)), length=150)
    assert_allclose(end["u"], [0, 0.6, 0.8], atol=1e-3)
    assert state.counts.evaluations in (150 * 7, 150 * 8)
