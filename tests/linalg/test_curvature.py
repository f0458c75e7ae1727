"""The large curvature model, judged by the spectrum that it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxopt_rbo.linalg.costs import Cost, cost_of
from jaxopt_rbo.linalg.curvature import Curvature, Hessian

DEAR = Cost(1e7, 0)


def definite(spectrum, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=[len(spectrum)] * 2))[0]
    return basis * spectrum @ basis.T


LONG, SHORT = definite(np.arange(1.0, 81) ** -2), definite(np.geomspace(1, 300, 6), 1)
UNITS = np.diag(10 ** np.random.default_rng(0).uniform(-3, 3, 480))
CASES = {
    "a product": ([(80, 6)], np.kron(LONG, SHORT)),
    "a wide leaf": ([(6, 80)], np.kron(SHORT, LONG)),
    "a sum": ([(80, 6)], np.kron(1e4 * LONG, np.eye(6)) + np.kron(np.eye(80), SHORT)),
    "raw features": ([(80, 6)], np.kron(UNITS[:80, :80] @ LONG @ UNITS[:80, :80], SHORT)),
    "a vector": ([(480,)], definite(1 + 1e4 * (np.arange(480) < 30))),
    "a second leaf": (
        [(6,), (80, 6)],
        np.block(
            [[1e6 * np.eye(6), np.zeros((6, 480))], [np.zeros((480, 6)), np.kron(LONG, SHORT)]]
        ),
    ),
}


def inverse_of(shapes, matrix, dtype, cost=DEAR):
    @jax.jit
    def build(matrix):
        hessian = Hessian.of(lambda v: matrix @ v, lambda v: v, dtype)
        model, _ = Curvature.identity(shapes, dtype, cost=cost).rebuilt(hessian)
        return jax.vmap(model.apply)(jnp.eye(len(matrix), dtype=dtype))

    inverse = build(matrix.astype(dtype))
    assert inverse.dtype == dtype
    return np.asarray(inverse, float)


def condition(matrix, inverse):
    units = np.sqrt(np.diag(inverse))
    scaled = inverse / np.outer(units, units)
    assert_allclose(scaled, scaled.T, atol=1e-4)
    factor = units[:, None] * np.linalg.cholesky(scaled)
    return np.linalg.cond(factor.T @ matrix @ factor)


@pytest.mark.parametrize("name", CASES)
def test_bases_cut_the_condition_number_far_below_a_diagonal(name, dtype):
    shapes, matrix = CASES[name]
    by_jacobi = condition(matrix, np.diag(1 / np.diag(matrix)))
    assert condition(matrix, inverse_of(shapes, matrix, dtype)) < by_jacobi / 20


def test_a_unit_for_each_entry_drops_out(dtype):
    matrix = UNITS @ np.kron(LONG + np.eye(80), np.eye(6)) @ UNITS
    assert condition(matrix, inverse_of([(80, 6)], matrix, dtype)) < 50


def test_a_flat_spectrum_is_left_alone():
    inverse = inverse_of([(80, 6)], 7 * np.eye(480), np.float64)
    assert_allclose(inverse / inverse[0, 0], np.eye(480), atol=1e-12)


@pytest.mark.parametrize("entry", [0, np.nan])
def test_a_hessian_that_shows_nothing_leaves_the_identity(entry):
    assert_allclose(inverse_of([(80, 6)], np.full((480, 480), entry), np.float64), np.eye(480))


def test_cheap_products_get_only_a_diagonal():
    assert not Curvature.identity([(80, 6)], float, cost=Cost(1e4, 1e4)).leaves


def test_a_cost_counts_data_once_and_only_work_that_depends_on_the_point():
    def cost(fn):
        traced = jax.make_jaxpr(fn)(np.ones((1000, 300)), np.ones((300, 32)))
        return cost_of(traced.jaxpr, [False, True])

    product = cost(lambda data, w: data @ w)
    assert product == (1000 * 300, 1000 * 300 * 32 / 16)
    assert cost(jax.jit(lambda data, w: jnp.tanh(data) @ w)) == product
    looped = cost(lambda data, w: jax.lax.map(lambda _: data @ w, np.arange(5)))
    assert looped.of() == 5 * product.of()
