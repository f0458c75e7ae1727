"""What a structured matrix can do, and the update that all of them share."""

import abc
import operator
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.branching import fori_loop, in_groups
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import beside, divide, matmul, noise, norm
from jaxopt_rbo.manifolds.layout import variables_of

LONGEST_STEP = 0.5
"""The polynomial map stays invertible beyond this, but stops being monotone soon after."""
_TAYLOR_TERMS, _TAYLOR_RADIUS = 12, 0.25


class Factor(eqx.Module):
    """A matrix K of some pattern, which stands for the covariance `K^T K`.

    K is the inverse of the paper's precision factor B and has the same pattern. Holding it rather
    than B makes sampling and preconditioning plain products. A step M in local coordinates has that
    pattern too, and so the same type. Vectors lie along the last axis.
    """

    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def identity(self) -> Self: ...

    @abc.abstractmethod
    def apply(self, v: Array) -> Array:
        """`K v`, which whitens a gradient."""

    @abc.abstractmethod
    def apply_transposed(self, v: Array) -> Array:
        """`K^T v`, which colours standard normal noise."""

    @abc.abstractmethod
    def compose(self, other: Self) -> Self:
        """The matrix product."""

    @abc.abstractmethod
    def inverse(self) -> Self: ...

    @abc.abstractmethod
    def log_det(self) -> Array:
        """The logarithm of the determinant's magnitude."""

    @abc.abstractmethod
    def variances(self) -> Array:
        """The diagonal of `K^T K`."""

    @abc.abstractmethod
    def outer(self, u: Array, v: Array) -> Self:
        """The natural gradient `C * X` of `X = sym(u^T v)`, given rows u and v; X is not formed.

        The mask C is the inverse Fisher matrix: 1/2 where the pattern is symmetric, else 1.
        """

    @abc.abstractmethod
    def bound(self) -> Array:
        """A number no less than the spectral norm."""

    @property
    def dtype(self) -> jnp.dtype:
        return variables_of(self)[0].dtype

    @property
    def entries(self) -> int:
        return sum(leaf.size for leaf in variables_of(self))

    def __add__(self, other: Self) -> Self:
        return self._entrywise(operator.add, other)

    def __sub__(self, other: Self) -> Self:
        return self._entrywise(operator.sub, other)

    def __mul__(self, scalar: ArrayLike) -> Self:
        return self._entrywise(lambda a: a * jnp.asarray(scalar, a.dtype))

    def _entrywise(self, fn: Callable[..., Array], *others: Self) -> Self:
        def combine(a: Any, *rest: Any) -> Any:
            return fn(a, *rest) if eqx.is_inexact_array(a) else a

        return jax.tree.map(combine, self, *others)

    def stein(self, draws: Array, gradients: Array) -> Self:
        """`outer` for noisy rows, with less noise where the pattern allows, and the same zeros."""
        return self.outer(draws, gradients)

    def unit(self) -> Self:
        """The natural gradient of `X = I`."""
        return self.identity() * 0.5

    def scaled(self, scalar: ArrayLike) -> Self:
        """The matrix times a positive number."""
        return self * scalar

    def clipped(self) -> Self:
        """This step, shortened to a spectral norm of about `LONGEST_STEP`."""
        return self * (LONGEST_STEP / jnp.maximum(self.bound(), LONGEST_STEP))

    def limited(self) -> Self:
        """`clipped`, by a closer estimate of that norm where the pattern has large dense parts."""
        return self.clipped()

    def paced(self, pairs: Array, misfit: Array) -> Self:
        """This step from `stein`, slowed where its noise would feed on itself.

        Args:
            pairs: the rows that it was estimated from.
            misfit: the mean square of the entries of their gradients.
        """
        return self

    def from_diagonal(self, scales: Array) -> Self:
        """The matrix of this pattern that is nearest to a diagonal one."""
        return self.identity().scaled(jnp.exp(jnp.log(scales).mean()))

    def polynomial(self) -> Self:
        """`h(M) = I + M + M^2 / 2`, which is invertible for every step M."""
        return self.identity() + self + self.compose(self) * 0.5

    def exponential(self) -> Self:
        """`expm(M)`, by scaling and squaring inside the group."""
        halvings = jnp.ceil(jnp.log2(jnp.fmax(self.bound() / _TAYLOR_RADIUS, 1))).clip(max=100)
        small, identity = self * 0.5**halvings, self.identity()

        def horner(k: Array, rest: Self) -> Self:
            return identity + small.compose(rest) * (1 / (_TAYLOR_TERMS - k))

        root = fori_loop(0, _TAYLOR_TERMS, horner, identity)
        return fori_loop(0, halvings.astype(jnp.int32), lambda _, a: a.compose(a), root)

    def moved(self, step: Self, form: str = "covariance", map: str = "polynomial") -> Self:
        """The factor after a step M, which raises the precision where it is positive.

        The precision form is `B <- B h(M)`, and the covariance form `K <- h(-M) K`. They agree to
        second order, and exactly if h is `expm`. Only the first takes an inverse.
        """
        if map == "expm":
            return (step * -1).exponential().compose(self)
        if form == "precision":
            return step.polynomial().inverse().compose(self)
        return (step * -1).polynomial().compose(self)

    def moved_along(self, rows: Array, weights: Array) -> Self:
        """`moved` by the natural gradient of `sum_i weights_i rows_i rows_i^T`."""
        return self.moved(self.outer(weights[:, None] * rows, rows).clipped())

    def colour(self, mean: Array, noise: Array) -> Array:
        """Standard normal noise as samples around this mean."""
        return beside(mean, noise) + self.apply_transposed(noise)

    def covariance_times(self, v: Array) -> Array:
        return self.apply_transposed(self.apply(v))

    def matrix(self) -> Array:
        """K, written out."""
        return self.apply_transposed(jnp.eye(self.size, dtype=self.dtype))

    def whiten(self, hessian: Operator, rows: Array) -> Array:
        """`K H K^T` times each row."""
        return self.apply(in_groups(jax.vmap(hessian), self.apply_transposed(rows)))

    def products(self, probes: int) -> int:
        """The Hessian products that `curvature` takes."""
        return min(probes, self.size)

    def fit_cost(self, probes: int) -> int:
        """The Hessian products that `fitted` takes."""
        return self.products(probes)

    def curvature(self, hessian: Operator, probes: int, seed: ArrayLike) -> Self:
        """The natural gradient of `K H K^T`, without bias; exact if `probes` is the size."""
        rows = self.probe_rows(probes, seed)
        return self.outer(rows, self.whiten(hessian, rows))

    def probe_rows(self, probes: int, seed: ArrayLike) -> Array:
        """Random signs, dealt in turn to the rows. Near neighbours then add no noise."""
        count = min(probes, self.size)
        owned = jnp.arange(self.size)[None] % count == jnp.arange(count)[:, None]
        return jnp.where(owned, jnp.sign(noise(self.size, self.dtype, seed)), 0)

    def fitted(self, hessian: Operator, probes: int, seed: ArrayLike, rate: Array) -> Self:
        """A factor whose precision is nearer to H, or to `|H|` where that is indefinite.

        What is estimated from random probes moves at this rate.
        """
        rows = self.probe_rows(probes, seed)
        products = self.whiten(hessian, rows)
        signs = jnp.where(jnp.sum(rows * products, -1, keepdims=True) < 0, -1, 1)
        return self.moved((self.outer(rows, signs * products - rows) * rate).clipped())


def pace_of(rows: int, size: int, pairs: Array, misfit: Array) -> Array:
    """The pace of dense rows. Each gathers the noise of a whole gradient, and then adds to it."""
    return jnp.minimum(2 * pairs / (rows + size * misfit), 1)


def limited(block: Array) -> Array:
    """A matrix, shortened to a spectral norm of about `LONGEST_STEP` by power iteration."""
    if not block.size:
        return block

    def iterate(_: Array, v: Array) -> Array:
        return matmul(matmul(block, divide(v, norm(v))), block)

    length = jnp.sqrt(norm(fori_loop(0, 5, iterate, noise(block.shape[1], block.dtype))))
    return block * (LONGEST_STEP / jnp.maximum(length, LONGEST_STEP))
