import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from jaxopt_rbo import linalg

EYE = np.eye(3)
R = np.ones((3, 3)) + 2 * EYE
E = np.array([[1.0, 2, 0], [2, -1, 1], [0, 1, 3]])
G = np.array([[0.0, 1, 1], [1, 2, 0], [1, 0, -1]])
C = np.array([[2.0, 1, 0], [1, 0, -1], [0, -1, 1]])
SPLIT = np.diag([1.0, 0, 0])

# (matrix, parameter, first, mixed second and third derivative), from 80-digit arithmetic.
SQRT_ROWS = [(EYE, 0.5, 3.5, -0.75, 15.75), (R, 0.5, 2.08503395562, 0.18270796884, 1.48076976192)]
CASES = {
    "log": (
        lambda a, _: linalg.logm(a),
        [
            (EYE, 0, 7, -3, 84),
            (R, 0, 2.6, 0.700956097685, 5.43470309064),
            (R + 2.0**-30 * SPLIT, 0, 2.59999999956, 0.700956097516, 5.43470308843),
        ],
    ),
    "sqrt": (lambda a, _: linalg.sqrtm(a), SQRT_ROWS),
    "invsqrt": (
        lambda a, _: linalg.invsqrtm(a),
        [(EYE, 0, -3.5, 2.25, -78.75), (R, 0, -0.841270859837, -0.439701112081, -3.54999873786)],
    ),
    "clip": (linalg.clip_eigenvalues, [(EYE, 1e-4, 7, 0, 0), (R, 3, 3, 40 / 27, 86 / 27)]),
    "power": (linalg.powm, SQRT_ROWS),
}
MODES = (jax.jacfwd, jax.jacrev)


def probe(fn):
    def p(s, t, a, parameter):
        e, g, c = (m.astype(a.dtype) for m in (E, G, C))
        return jnp.sum(c * fn(a + s * e + t * g, parameter))

    return p


def over_rows(derivative, rows, dtype=float):
    matrices, parameters = (np.array([row[k] for row in rows], dtype) for k in (0, 1))
    zero = np.zeros((), dtype)
    return jax.jit(jax.vmap(derivative, (None, None, 0, 0)))(zero, zero, matrices, parameters)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_at_repeated_eigenvalues(name):
    fn, rows = CASES[name]
    p, (d1, d2, d3) = probe(fn), np.array([row[2:] for row in rows]).T
    assert_allclose(over_rows(jax.grad(p), rows), d1, atol=1e-10)
    for outer, inner in itertools.product(MODES, repeat=2):
        assert_allclose(over_rows(outer(inner(p, 0), 1), rows), d2, atol=1e-10)
    assert_allclose(over_rows(jax.jacfwd(jax.grad(jax.grad(p))), rows), d3, atol=1e-9)


@pytest.mark.parametrize("modes", list(itertools.product(MODES, repeat=3)))
def test_third_derivative_in_every_order_of_modes(modes):
    fn, rows = CASES["sqrt"]
    third = modes[0](modes[1](modes[2](probe(fn))))
    assert_allclose(over_rows(third, rows), [row[4] for row in rows], atol=1e-9)


def test_fourth_derivative_is_not_silently_zero():
    fourth = jax.grad(jax.jacfwd(jax.jacfwd(jax.grad(probe(CASES["sqrt"][0])))))
    expected = -15 / 16 * np.sum(C * np.linalg.matrix_power(E, 4))
    assert_allclose(over_rows(fourth, SQRT_ROWS[:1]), expected)


def test_float32_at_a_small_gap():
    p, rows = probe(CASES["log"][0]), [(R + 2.0**-12 * SPLIT, 0)]
    derivatives = (jax.grad(p), jax.jacfwd(jax.grad(p), 1), jax.grad(jax.grad(jax.grad(p))))
    for derivative, expected in zip(derivatives, (2.599885, 0.700912, 5.434124), strict=True):
        result = over_rows(derivative, rows, np.float32)
        assert result.dtype == np.float32
        assert_allclose(result, expected, rtol=2e-5)


def test_second_derivative_through_scan():
    def scanned(s, t):
        body = lambda total, a: (total + probe(CASES["log"][0])(s, t, a, 0), None)  # noqa: E731
        return jax.lax.scan(body, 0.0, np.stack([EYE, R]))[0]

    for outer, inner in itertools.product(MODES, repeat=2):
        assert_allclose(jax.jit(outer(inner(scanned, 0), 1))(0.0, 0.0), -3 + 0.700956097685)


def test_exponential_derivatives_at_every_gap():
    """A block-triangular exponential holds the derivatives, with no eigenvectors involved."""
    rows = [(R - 4 * EYE + gap * SPLIT, 0) for gap in [0, *np.geomspace(1e-12, 30, 28)]]
    p = probe(lambda a, _: linalg.expm(a))
    for order, factorial in ((1, 1), (2, 2), (3, 6)):
        p = jax.grad(p)
        blocks = [np.kron(np.eye(4), a) + np.kron(np.eye(4, k=1), E) for a, _ in rows]
        terms = [scipy.linalg.expm(block)[:3, 3 * order : 3 * order + 3] for block in blocks]
        assert_allclose(over_rows(p, rows), [factorial * np.sum(C * t) for t in terms], rtol=1e-8)


def test_values_match_scipy_on_a_batch(dtype):
    roots = np.random.default_rng(0).normal(size=(2, 3, 5, 8))
    a = roots @ roots.mT / 8
    pairs = [
        (linalg.logm, scipy.linalg.logm),
        (linalg.expm, scipy.linalg.expm),
        (linalg.sqrtm, scipy.linalg.sqrtm),
        (linalg.invsqrtm, lambda m: np.linalg.inv(scipy.linalg.sqrtm(m))),
        (lambda m: linalg.powm(m, 0.3), lambda m: scipy.linalg.fractional_matrix_power(m, 0.3)),
    ]
    for ours, theirs in pairs:
        result = ours(a.astype(dtype))
        assert result.dtype == dtype
        expected = [[theirs(m) for m in row] for row in a]
        assert_allclose(result, expected, atol=2000 * np.finfo(dtype).eps)


def test_clipping_and_its_derivatives_in_the_bounds():
    trace = lambda low, high: jnp.trace(linalg.clip_eigenvalues(R, low, high))  # noqa: E731
    assert_allclose(np.linalg.eigvalsh(linalg.clip_eigenvalues(R, 3, 4)), [3, 3, 4])
    assert_allclose(linalg.clip_eigenvalues(R, -np.inf, np.inf), R)
    assert_allclose(jax.grad(trace, (0, 1))(3.0, 4.0), (2, 1))


def test_power_in_its_exponent_and_for_indefinite_matrices():
    assert_allclose(jax.grad(lambda p: jnp.trace(linalg.powm(R, p)))(0.0), np.log(20))
    assert_allclose(linalg.powm(E, 3), E @ E @ E)


def test_input_is_converted_or_refused_by_name():
    assert_allclose(linalg.sqrtm([[4, 0], [0, 9]]), np.diag([2, 3]))
    assert np.isnan(linalg.logm(E)).all()
    with pytest.raises(ValueError, match="square"):
        linalg.logm(np.ones((2, 3)))
    for unsupported in (jnp.bfloat16, np.float16):
        with pytest.raises(TypeError, match=unsupported.__name__):
            linalg.logm(EYE.astype(unsupported))
