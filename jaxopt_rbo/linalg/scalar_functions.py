"""The scalar functions that `spectral` applies to eigenvalues.

Each gives its first divided difference without cancellation, which is all that first and second
derivatives need. Higher ones come from `expand`, a slower form built from matrix products and
Sylvester equations, which JAX differentiates correctly to any order.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.linalg.dense import divide, eye_like, matmul


class ScalarFunction(eqx.Module):
    """A function of one eigenvalue."""

    @abc.abstractmethod
    def value(self, w: Array) -> Array:
        """f(w)."""

    @abc.abstractmethod
    def slope(self, a: Array, b: Array) -> Array:
        """(f(a) - f(b)) / (a - b), or f'(a) at a tie."""

    @abc.abstractmethod
    def second_derivative(self, w: Array) -> Array:
        """f''(w)."""

    @abc.abstractmethod
    def expand(self, matrix: Array, w: Array) -> Array:
        """f(matrix), for a matrix that equals diag(w) in value and carries tangents."""

    def close(self, a: Array, b: Array) -> Array:
        """Whether dividing by a - b loses more than treating a and b as one eigenvalue."""
        return jnp.abs(a - b) <= _close_gap(a) * jnp.maximum(a, b)


def _close_gap(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps) ** (1 / 3)


class Sqrt(ScalarFunction):
    def value(self, w: Array) -> Array:
        return jnp.sqrt(w)

    def slope(self, a: Array, b: Array) -> Array:
        return 1 / (jnp.sqrt(a) + jnp.sqrt(b))

    def second_derivative(self, w: Array) -> Array:
        return -0.25 / (w * jnp.sqrt(w))

    def expand(self, matrix: Array, w: Array) -> Array:
        return _root(matrix, jnp.sqrt(w))


class InverseSqrt(ScalarFunction):
    def value(self, w: Array) -> Array:
        return 1 / jnp.sqrt(w)

    def slope(self, a: Array, b: Array) -> Array:
        p, q = jnp.sqrt(a), jnp.sqrt(b)
        return -1 / (p * q * (p + q))

    def second_derivative(self, w: Array) -> Array:
        return 0.75 / (w * w * jnp.sqrt(w))

    def expand(self, matrix: Array, w: Array) -> Array:
        return jnp.linalg.inv(_root(matrix, jnp.sqrt(w)))


class Log(ScalarFunction):
    def value(self, w: Array) -> Array:
        return jnp.log(w)

    def slope(self, a: Array, b: Array) -> Array:
        low, gap = jnp.minimum(a, b), jnp.abs(a - b)
        return jnp.where(gap == 0, 1 / low, divide(jnp.log1p(gap / low), gap))

    def second_derivative(self, w: Array) -> Array:
        return -1 / (w * w)

    def expand(self, matrix: Array, w: Array) -> Array:
        # Square roots bring the spectrum near 1, where a short quadrature is exact.
        halvings = 5
        centre = jnp.sqrt(w.min(-1, keepdims=True)) * jnp.sqrt(w.max(-1, keepdims=True))

        def halve(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            roots = jnp.sqrt(carry[1])
            return (_root(carry[0], roots), roots), None

        start = (matrix / centre[..., None], w / centre)
        (root, _), _ = jax.lax.scan(halve, start, length=halvings)
        identity = eye_like(matrix)
        offset = root - identity
        nodes, weights = (jnp.asarray(a, w.dtype) for a in np.polynomial.legendre.leggauss(8))
        terms = jax.vmap(lambda s, c: c * jnp.linalg.solve(identity + s * offset, offset))(
            (nodes + 1) / 2, weights / 2
        )
        return 2**halvings * terms.sum(0) + jnp.log(centre)[..., None] * identity


class Exp(ScalarFunction):
    def value(self, w: Array) -> Array:
        return jnp.exp(w)

    def slope(self, a: Array, b: Array) -> Array:
        gap = jnp.abs(a - b)
        return jnp.exp(jnp.maximum(a, b)) * jnp.where(gap == 0, 1, divide(-jnp.expm1(-gap), gap))

    def second_derivative(self, w: Array) -> Array:
        return jnp.exp(w)

    def close(self, a: Array, b: Array) -> Array:
        return jnp.abs(a - b) <= _close_gap(a)

    def expand(self, matrix: Array, w: Array) -> Array:
        # Scaling and squaring on exp - I, which keeps the digits that adding I would round away.
        squarings, degree = 14, 10
        top = w.max(-1, keepdims=True)[..., None]
        identity = eye_like(matrix)
        small = (matrix - top * identity) / 2**squarings
        series, _ = jax.lax.scan(
            lambda total, k: (matmul(small, identity + total) / k, None),
            jnp.zeros_like(matrix),
            jnp.arange(degree, 0, -1, dtype=w.dtype),
        )
        squared, _ = jax.lax.scan(
            lambda y, _: (2 * y + matmul(y, y), None), series, length=squarings
        )
        return jnp.exp(top) * (identity + squared)


class Floor(ScalarFunction):
    """max(w, threshold), with slope 1 at the threshold itself."""

    threshold: Array

    def value(self, w: Array) -> Array:
        return jnp.maximum(w, self.threshold)

    def slope(self, a: Array, b: Array) -> Array:
        secant = divide(self.value(a) - self.value(b), a - b)
        return jnp.where(a == b, (a >= self.threshold).astype(a.dtype), secant)

    def second_derivative(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def close(self, a: Array, b: Array) -> Array:
        # Divided differences vary on the scale of the distance to the threshold.
        a, b = a - self.threshold, b - self.threshold
        return ((a >= 0) == (b >= 0)) & super().close(jnp.abs(a), jnp.abs(b))

    def expand(self, matrix: Array, w: Array) -> Array:
        shifted = matrix - self.threshold * eye_like(matrix)
        return matrix + (_root(matmul(shifted, shifted), jnp.abs(w - self.threshold)) - shifted) / 2


@jax.custom_jvp
def _root(matrix: Array, roots: Array) -> Array:
    """The square root of a matrix whose value is diag(roots**2)."""
    return roots[..., None] * eye_like(matrix)


@_root.defjvp
def _root_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    root, roots = _root(*primals), primals[1]
    tangent = jax.lax.custom_linear_solve(
        lambda z: matmul(root, z) + matmul(z, root),
        tangents[0],
        lambda _, b: b / (roots[..., :, None] + roots[..., None, :]),
        symmetric=True,
    )
    return root, tangent
