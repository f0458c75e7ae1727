"""Derivatives of a function of a symmetric matrix, right at repeated eigenvalues.

The eigenbasis is frozen and never differentiated. The k-th derivative is a function of its own
whose JVP calls the (k+1)-th. Orders one and two are a few matrix products in that basis; higher
orders differentiate the function's `expand`. No order holds more than O(n^2) numbers a matrix.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, sym, unfused
from jaxopt_rbo.linalg.scalar_functions import ScalarFunction

_CLOSED_FORM_ORDERS = 2


class Spectrum(NamedTuple):
    """A symmetric matrix, which carries the tangents, and its frozen eigendecomposition."""

    matrix: Array
    values: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array) -> Spectrum:
        matrix = sym(matrix)
        values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix), symmetrize_input=False)
        return cls(matrix, values, vectors)

    def map(self, fn: ScalarFunction) -> Spectrum:
        """Apply `fn` to the eigenvalues."""
        return Spectrum(_closed_form(fn, self, ()), fn.value(self.values), self.vectors)

    def scale(self, factor: Array | float) -> Spectrum:
        frozen = jax.lax.stop_gradient(factor)
        return Spectrum(factor * self.matrix, frozen * self.values, self.vectors)

    def to_basis(self, a: Array) -> Array:
        return sym(matmul(self.vectors.mT, a, self.vectors))

    def from_basis(self, a: Array) -> Array:
        return sym(matmul(self.vectors, a, self.vectors.mT))


@jax.custom_jvp
def _closed_form(fn: ScalarFunction, at: Spectrum, directions: tuple[Array, ...]) -> Array:
    """The derivative of `fn` along zero, one or two directions."""
    if not directions:
        return sym(matmul(at.vectors * fn.value(at.values)[..., None, :], at.vectors.mT))
    # Fused with what computed them, equal values could differ in one kernel and tie in the next.
    values = unfused(at.values)
    rows, columns = values[..., :, None], values[..., None, :]
    slopes = fn.slope(rows, columns)
    if len(directions) == 1:
        return at.from_basis(slopes * at.to_basis(directions[0]))

    # Entry (i, j) sums f[i, k, j] (E_ik F_kj + F_ik E_kj) over k. Apart, that divided difference is
    # (f[i, k] - f[k, j]) / (w_i - w_j); close, it is the mean of f[i, i, k] and f[k, j, j].
    e, f = (at.to_basis(direction) for direction in directions)
    close = fn.close(rows, columns)
    doubled = jnp.where(
        close,
        fn.second_derivative((2 * rows + columns) / 3) / 2,
        divide(fn.slope(rows, rows) - slopes, rows - columns),
    )
    apart, tied = (matmul(k * e, f) + matmul(k * f, e) for k in (slopes, doubled))
    return at.from_basis(jnp.where(close, sym(tied), divide(apart - apart.mT, rows - columns)))


@functools.partial(_closed_form.defjvp, symbolic_zeros=True)
def _closed_form_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    fn, at, directions = primals
    slots = [(tangents[1].matrix, directions)]
    slots += [(t, directions[:i] + directions[i + 1 :]) for i, t in enumerate(tangents[2])]
    value = _closed_form(fn, at, directions)
    terms = [
        _derivative(fn, at, others, tangent)
        for tangent, others in slots
        if not isinstance(tangent, SymbolicZero)
    ]
    return value, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(value)


def _derivative(fn: ScalarFunction, at: Spectrum, fixed: tuple[Array, ...], last: Array) -> Array:
    """The derivative along `fixed` and `last`, as a transposable linear function of `last`."""
    if len(fixed) < _CLOSED_FORM_ORDERS:
        return _apply_opaquely(lambda e: _closed_form(fn, at, (*fixed, e)), last)
    expansion = functools.partial(fn.expand, w=at.values)
    for direction in (*fixed, last):
        expansion = _along(expansion, at.to_basis(direction))
    tangents_only = at.to_basis(at.matrix - jax.lax.stop_gradient(at.matrix))
    return at.from_basis(expansion(at.values[..., None] * eye_like(last) + tangents_only))


def _along(fn: Callable[[Array], Array], direction: Array) -> Any:
    return lambda a: jax.jvp(fn, (a,), (direction,))[1]


def _apply_opaquely(operator: Callable[[Array], Array], e: Array) -> Array:
    """`operator(e)` for a self-adjoint operator, keeping its custom JVP under reverse mode.

    Linearisation inlines a custom JVP that is applied to a tangent, which makes the next
    derivative silently wrong. It leaves a linear solve whole, so pose the product as the solve
    of [[-L, I], [I, 0]] (p, q) = (0, e), whose solution is (e, L e).
    """
    return jax.lax.custom_linear_solve(
        lambda z: jnp.stack([z[1] - operator(z[0]), z[0]]),
        jnp.stack([jnp.zeros_like(e), e]),
        lambda _, b: jnp.stack([b[1], b[0] + operator(b[1])]),
        symmetric=True,
    )[1]
