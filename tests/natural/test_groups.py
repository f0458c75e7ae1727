"""Every structure against dense matrices, and against the brute-force natural gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from jaxopt_rbo import natural
from jaxopt_rbo.natural import Gaussian
from tests.structures import CASES, P, in_alternate_dtypes

RNG = np.random.default_rng(0)
MEAN, GRADIENT, DRAWS = RNG.normal(size=P), RNG.normal(size=P), RNG.normal(size=(4, 3, P))
HESSIAN = (lambda a: a + a.T)(RNG.normal(size=(P, P)))


def random_gaussian(structure, dtype=np.float64):
    factor, draws = structure.identity(P, dtype), jnp.asarray(DRAWS, dtype)
    for u, v in (draws[:2], draws[2:]):
        factor = factor.moved(factor.outer(u, v) * 0.3)
    return Gaussian(MEAN.astype(dtype), factor)


def brute_force(root, basis, gamma):
    """`-F^-1 grad` in local coordinates around the precision factor `root`, for a quadratic."""

    def member(eta):
        m = jnp.tensordot(eta[P:], basis, 1)
        factor = root @ (jnp.eye(P) + m + m @ m / 2)
        return np.linalg.inv(root).T @ eta[:P], factor @ factor.T

    def divergence(eta):
        shift, precision = member(eta)
        trace = jnp.sum(precision * np.linalg.inv(root @ root.T))
        return (trace + shift @ precision @ shift - jnp.linalg.slogdet(precision)[1]) / 2

    def loss(eta):
        shift, precision = member(eta)
        expected = GRADIENT @ shift + jnp.sum(HESSIAN * jnp.linalg.inv(precision)) / 2
        return expected + gamma * jnp.linalg.slogdet(precision)[1] / 2

    derivatives = jax.jit(lambda eta: (jax.hessian(divergence)(eta), jax.grad(loss)(eta)))
    fisher, slope = derivatives(np.zeros(P + len(basis)))
    eta = -np.linalg.pinv(fisher, rcond=1e-9) @ np.asarray(slope)
    return np.linalg.solve(root.T, eta[:P]), np.tensordot(eta[P:], basis, 1)


@pytest.mark.parametrize(("structure", "basis"), CASES.values(), ids=CASES)
def test_the_update_is_the_natural_gradient(structure, basis):
    @jax.jit
    def ours():
        q = random_gaussian(structure)
        options = [{"map": "expm"}, {"form": "precision"}, {"form": "covariance"}]
        new = [q.step(GRADIENT, lambda v: HESSIAN @ v, 1.0, gamma=0.7, **o) for o in options]
        return new[0].mean, *(g.factor.matrix() for g in (q, *new))

    mean, old, exponential, precision, covariance = ours()
    move, m = brute_force(np.linalg.inv(old), basis, 0.7)
    assert_allclose(mean, MEAN + move, rtol=1e-10, atol=1e-10)
    expected = scipy.linalg.expm(-m) @ old
    assert_allclose(exponential, expected, atol=1e-10 * np.abs(expected).max())

    def h(m):
        if not isinstance(structure, natural.Kronecker):
            return np.eye(P) + m + m @ m / 2
        (a, b), shared = structure.shape, np.trace(m) / (2 * P)
        sides = (
            np.einsum("ikjk->ij", m.reshape(a, b, a, b)) / b,
            np.einsum("kikj->ij", m.reshape(a, b, a, b)) / a,
        )
        sides = [side - shared * np.eye(len(side)) for side in sides]
        return np.kron(*(np.eye(len(s)) + s + s @ s / 2 for s in sides))

    assert_allclose(precision, np.linalg.solve(h(m), old), rtol=1e-10, atol=1e-10)
    assert_allclose(covariance, h(-m) @ old, rtol=1e-10, atol=1e-10)


@in_alternate_dtypes(np.float64)
def test_group_operations_match_dense_ones_and_any_step_is_invertible(name, dtype):
    structure, basis = CASES[name]

    @jax.jit
    def ours():
        k, (u, v) = random_gaussian(structure, dtype).factor, jnp.asarray(DRAWS[:2], dtype)
        wild = [k.moved(k.outer(u, v) * size).log_det() for size in (-1e3, -1.0, 1.0, 1e3)]
        products = k.apply(u), k.apply(u[0]), k.inverse().matrix(), k.compose(k).matrix()
        return k.matrix(), (*products, k.variances(), k.log_det()), jnp.stack(wild)

    matrix, results, wild = ours()
    k, u = np.asarray(matrix, float), DRAWS[0]
    truths = u @ k.T, k @ u[0], np.linalg.inv(k), k @ k, np.diag(k.T @ k), np.linalg.slogdet(k)[1]
    for result, truth in zip(results, truths, strict=True):
        assert result.dtype == dtype
        assert_allclose(result, truth, atol=300 * np.finfo(dtype).eps * (1 + np.abs(truth).max()))
    assert np.isfinite(wild).all()
    if not isinstance(structure, natural.Kronecker):
        assert np.abs(k[~basis.any(0)]).max(initial=0) < 100 * np.finfo(dtype).eps


H3 = np.array([[4.0, 1, 2], [1, 3, 1], [2, 1, 5]])
UPPER = np.array([[2.03125, 0.8125, 1.875], [0, 1.625, 0], [0, 0, 2.5]])


@pytest.mark.parametrize(
    ("structure", "first", "limit"),
    [
        (natural.Diagonal(), np.diag(np.diag(UPPER)), np.diag([4, 3, 5])),
        (natural.Upper(1), UPPER, [[377 / 98, 9 / 14, 25 / 14], [9 / 14, 3, 0], [25 / 14, 0, 5]]),
        (natural.Lower(1), UPPER.T, [[4, 1, 2], [1, 3, 0.5], [2, 0.5, 5]]),
        (natural.Full(), np.array([[70, 15, 31], [15, 54, 16], [31, 16, 85]]) / 32, H3),
    ],
)
def test_one_step_and_the_limit(structure, first, limit):
    def precision_factor(rate, steps):
        def step(_, q):
            return q.step(np.zeros(3), lambda v: H3 @ v, rate)

        q = jax.lax.fori_loop(0, steps, step, Gaussian(np.zeros(3), structure))
        return q.factor.inverse().matrix()

    run = jax.jit(precision_factor)
    assert_allclose(run(0.5, 1), first, atol=1e-12)
    assert_allclose(run(0.2, 500) @ run(0.2, 500).T, limit, atol=1e-10)


def test_at_its_fixed_point_the_full_update_is_newtons_method():
    q, precisions = Gaussian(3.0, natural.Full()), []
    for _ in range(6):
        q = q.step(0.0, lambda v: 2 * v, 1.0)
        precisions.append(1 / q.variance)
    assert_allclose(precisions[:4], [2.640625, 2.0731387603, 2.0012788113, 2.0000004085], 1e-10)
    assert_allclose(q.step(2 * (3.0 - 1), lambda v: 2 * v, 1.0).mean, 1, rtol=1e-12)


@pytest.mark.parametrize(("map", "precision"), [("expm", np.exp(-2)), ("polynomial", 0.25)])
def test_negative_curvature_leaves_the_precision_positive(map, precision):
    q = Gaussian(0.0).step(0.0, lambda v: -3 * v, 0.5, map=map)
    assert_allclose(1 / q.variance, precision, rtol=1e-12)


@pytest.mark.parametrize("case", ["heisenberg", "blocks of a size", "toeplitz", "kronecker"])
def test_probes_have_no_bias(case):
    @jax.jit
    def estimates():
        k = random_gaussian(CASES[case][0]).factor

        def entries(probes, seed):
            step = k.curvature(lambda v: HESSIAN @ v, probes, seed)
            return jnp.concatenate([a.ravel() for a in jax.tree.leaves(step)])

        return entries(P, 0), jax.vmap(lambda seed: entries(1, seed))(jnp.arange(4000))

    exact, samples = estimates()
    assert samples.std(0).max() > 0.01
    assert np.all(np.abs(samples.mean(0) - exact) <= 4.5 * samples.std(0) / 4000**0.5 + 1e-10)


def test_a_step_of_a_million_unknowns_holds_no_large_matrix():
    def step(mean):
        q = Gaussian(mean, natural.Heisenberg(2, 2))
        return q.step(mean, lambda v: jnp.cumsum(v), 0.1, probes=1).log_prob(mean)

    program = jax.jit(step).lower(jax.ShapeDtypeStruct((10**6,), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * 4 * 10**6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gaussian(np.zeros(10**5), natural.Full()), r"Use rbo.natural.Heisenberg\(4, 4\)"),
        (lambda: Gaussian(np.zeros(3), natural.Full), "must be an instance"),
        (lambda: Gaussian(np.zeros(3), natural.Heisenberg([0], [-3])), "twice"),
        (lambda: Gaussian(np.zeros(3), natural.Heisenberg([3], 0)), "among the 3"),
        (lambda: Gaussian(np.zeros(3), natural.BlockDiagonal([2, 2])), "add up"),
        (lambda: Gaussian(np.zeros(3), CASES["kronecker"][0]), "cannot cover 3"),
        (lambda: natural.Lower(-1), "k must be"),
        (lambda: natural.Heisenberg([0.5], 1), "whole numbers"),
    ],
)
def test_bad_structures_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
