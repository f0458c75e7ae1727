import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxopt_rbo.linalg import CGFlag, Plateau, cg
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature, Hessian


@jax.jit
def solve(matrix, b, rtol=1e-10, max_steps=200):
    return cg(lambda v: matrix @ v, b, rtol=rtol, max_steps=max_steps, verify=1e-3)


def with_spectrum(values, seed=0):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2))[0]
    return (q * values) @ q.T


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_solves_at_any_scale(dtype, scale):
    matrix, b = with_spectrum(np.linspace(1, 30, 20)), np.arange(20.0)
    result = solve((scale * matrix).astype(dtype), (scale * b).astype(dtype))
    assert result.flag == CGFlag.SOLVED
    assert result.x.dtype == dtype
    assert_allclose(
        result.x, np.linalg.solve(matrix, b), atol=1e-4 if dtype is np.float32 else 1e-8
    )


@pytest.mark.parametrize(
    ("matrix", "b", "flag"),
    [
        (np.diag([1.0, -1e-3]), [1, 1], CGFlag.INDEFINITE),
        (np.ones((2, 2)), [1, 0], CGFlag.SINGULAR),
        (np.zeros((2, 2)), [1, 0], CGFlag.SINGULAR),
        (np.diag([1.0, np.nan]), [1, 1], CGFlag.NON_FINITE),
        (np.eye(2), [1, np.inf], CGFlag.NON_FINITE),
        (np.zeros((2, 2)), [0, 0], CGFlag.SOLVED),
    ],
)
def test_flags(matrix, b, flag):
    result = solve(matrix, np.array(b, float))
    assert result.flag == flag
    if flag == CGFlag.INDEFINITE:
        assert result.direction @ matrix @ result.direction < 0
    if flag == CGFlag.SOLVED:
        assert_allclose(result.x, 0)


def test_an_unfinished_solve_gives_its_true_residual_and_count():
    matrix, b = with_spectrum(np.linspace(1, 30, 20)), np.ones(20)
    result = solve(matrix, b, max_steps=3)
    assert (result.flag, result.products) == (CGFlag.UNFINISHED, 4)
    assert_allclose(result.residual_norm, np.linalg.norm(b - matrix @ result.x))


def test_the_recomputed_residual_exposes_a_recurrence_that_lies():
    result = cg(
        lambda v: jnp.round(v, 1), jnp.array([3.3, 1.7]), rtol=0.05, max_steps=9, verify=1e-6
    )
    assert result.flag == CGFlag.SINGULAR


def test_the_condition_estimate_is_of_the_right_order():
    result = solve(with_spectrum(np.linspace(1, 400, 300)), np.ones(300), rtol=1e-6)
    assert 100 < result.condition <= 400


@pytest.mark.parametrize(("size", "most_steps"), [(40, 2), (DENSE_LIMIT + 1, 40)])
def test_a_built_preconditioner_undoes_bad_scaling(size, most_steps):
    scales = np.geomspace(1e-2, 1e2, size)

    def operator(v):
        scaled = scales * v
        return scales * (3 * scaled + jnp.roll(scaled, 1) + jnp.roll(scaled, -1))

    built, _ = Curvature.identity([(size,)], float).rebuilt(
        Hessian.of(operator, lambda v: v, float)
    )
    plain, helped = (
        cg(operator, jnp.ones(size), rtol=1e-6, max_steps=most_steps, precondition=precondition)
        for precondition in (None, built.apply)
    )
    assert (plain.flag, helped.flag) == (CGFlag.UNFINISHED, CGFlag.SOLVED)


def test_a_plateau_ends_a_slow_solve_with_little_error_left():
    spectrum, exact = np.geomspace(1e-8, 1, 3000), np.ones(3000)
    solve = functools.partial(cg, lambda v: spectrum * v, jnp.asarray(spectrum), max_steps=10**5)
    early = solve(rtol=1e-5, plateau=Plateau(0.1, 0.01))
    assert early.flag == CGFlag.SOLVED
    assert spectrum @ (early.x - exact) ** 2 < 0.01 * spectrum.sum()
    assert early.products < solve(rtol=1e-5).products / 10


@pytest.mark.parametrize(("noise", "share"), [(1e-5, 0.7), (1e3, 1.2)])
def test_a_guess_saves_steps_if_it_is_good_and_never_changes_the_solution(noise, share):
    spectrum, rng = np.geomspace(1e-3, 1, 500), np.random.default_rng(0)
    solve = functools.partial(cg, lambda v: spectrum * v, jnp.ones(500), rtol=1e-8, max_steps=999)
    guessed = solve(guess=jnp.asarray(-7 / spectrum * (1 + noise * rng.normal(size=500))))
    assert np.allclose(guessed.x, 1 / spectrum, rtol=1e-6)
    assert guessed.products < share * solve().products
