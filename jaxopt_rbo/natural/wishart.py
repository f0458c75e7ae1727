"""The Wishart distribution, and the optimiser over positive-definite matrices that it gives."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import digamma, multigammaln, polygamma
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.flat_rule import CurvedPoint, located
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import as_real, eye_like, matmul, sym
from jaxopt_rbo.loop.inputs import as_draws, as_setting
from jaxopt_rbo.manifolds.base import is_false
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.spd import SPD
from jaxopt_rbo.natural.groups.dense import Dense


class Wishart(eqx.Module):
    """A distribution over p x p positive-definite matrices. `Wishart.of` builds one.

    Its mean is `K^T K`, and its degrees of freedom are `p - 1 + 2 softplus(shift)`, so no step
    leaves the family.
    """

    factor: Dense
    shift: Array

    @classmethod
    def of(cls, mean: ArrayLike, degrees: ArrayLike) -> Wishart:
        """From its mean, which is `degrees` times the usual scale matrix."""
        mean = as_real(mean, "mean")
        if mean.ndim != 2:
            raise ValueError(f"mean must be one square matrix, got shape {mean.shape}.")
        SPD().check_shape(mean.shape, "mean")
        SPD().require(mean, "mean")
        excess = (as_setting(degrees, "degrees").astype(mean.dtype) - len(mean) + 1) / 2
        if is_false(excess > 0):
            raise ValueError(f"degrees must be above p - 1 = {len(mean) - 1}, got {degrees}.")
        return cls(Dense(jnp.linalg.cholesky(mean).T), excess + jnp.log(-jnp.expm1(-excess)))

    @property
    def mean(self) -> Array:
        return sym(matmul(self.factor.array.T, self.factor.array))

    @property
    def degrees(self) -> Array:
        return self.factor.size - 1 + 2 * jax.nn.softplus(self.shift)

    @property
    def _halves(self) -> Array:
        return (
            jax.nn.softplus(self.shift)
            + jnp.arange(self.factor.size, 0, -1, self.shift.dtype) / 2
            - 0.5
        )

    def sample(self, key: Array, n: int | None = None) -> Array:
        """n matrices, or one, by Bartlett's decomposition. They are differentiable."""
        size, dtype, (key, lead) = self.factor.size, self.factor.dtype, as_draws(key, n)
        for_lengths, for_angles = jax.random.split(key)
        squares = 2 * jax.random.gamma(for_lengths, self._halves, (*lead, size), dtype)
        upper = jnp.triu(jax.random.normal(for_angles, (*lead, size, size), dtype), 1)
        upper += jnp.sqrt(squares)[..., None] * eye_like(upper)
        root = matmul(upper, self.factor.array)
        return sym(matmul(root.mT, root)) / self.degrees

    def log_prob(self, x: ArrayLike) -> Array:
        """The log density at one matrix; minus infinity unless that is positive definite."""
        x, size, n = as_real(x, "x"), self.factor.size, self.degrees
        if x.shape != (size, size):
            raise ValueError(f"x must be one {size} x {size} matrix, got shape {x.shape}.")
        root = jnp.linalg.cholesky(x)
        trace = jnp.sum(self.factor.inverse().apply_transposed(root.T) ** 2)
        value = (n - size - 1) * jnp.log(jnp.diag(root)).sum() - n * trace / 2 - self._log_total()
        return jnp.where(jnp.isnan(value) & jnp.isfinite(x).all(), -jnp.inf, value)

    def entropy(self) -> Array:
        size, n = self.factor.size, self.degrees
        log_det = digamma(self._halves).sum() + 2 * self._log_root()
        return self._log_total() - (n - size - 1) / 2 * log_det + n * size / 2

    def _log_root(self) -> Array:
        """Half the log determinant of twice the scale matrix."""
        return self.factor.log_det() + self.factor.size * (math.log(2) - jnp.log(self.degrees)) / 2

    def _log_total(self) -> Array:
        return self.degrees * self._log_root() + multigammaln(self.degrees / 2, self.factor.size)

    def step(
        self, mean_gradient: ArrayLike, degrees_gradient: ArrayLike, learning_rate: ArrayLike
    ) -> Wishart:
        """One natural-gradient step, from a loss's derivatives in `mean` and in `degrees`."""
        rate, n = as_setting(learning_rate, "learning_rate").astype(self.shift.dtype), self.degrees
        step = _local(self.factor, as_real(mean_gradient, "mean_gradient")) * (rate / n)
        metric = jax.nn.sigmoid(self.shift) * _excess_trigamma(self._halves, n / 2)
        shift = self.shift - 2 * rate * jnp.asarray(degrees_gradient, n.dtype) / metric
        return dataclasses.replace(self, factor=self.factor.moved(step, "precision"), shift=shift)


def _local(factor: Dense, gradient: Array) -> Dense:
    if gradient.shape != factor.array.shape:
        raise ValueError(f"The gradient must have shape {factor.array.shape}: {gradient.shape}.")
    return Dense(sym(matmul(factor.array, gradient.astype(factor.dtype), factor.array.T)))


def _excess_trigamma(halves: Array, first: Array) -> Array:
    """`sum(trigamma(halves) - 1 / first)`, without the cancellation at large arguments."""
    r = 1 / halves
    series = r**2 * (1 / 2 + r / 6 - r**3 / 30 + r**5 / 42 - r**7 / 30)
    beyond = jnp.where(halves > 30, series, polygamma(1, halves) - r)
    return jnp.sum(beyond + jnp.arange(len(halves), dtype=r.dtype) / 2 * r / first)


class _Descent(eqx.Module):
    learning_rate: Array

    def init(self, params: PyTree) -> optax.EmptyState:
        if variables_of(params):
            Layout.of(params, SPD(), "params").require(params)
        return optax.EmptyState()

    def update(
        self, updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        if params is None:
            raise TypeError("Call update(gradients, state, params).")
        if any(isinstance(leaf, CurvedPoint) for leaf in located(params)):
            raise NotImplementedError("wishart_descent keeps to SPD by itself. Give no manifold.")
        return jax.tree.map(self._displacement, updates, params), state

    def _displacement(self, gradient: Array, point: Array) -> Array:
        SPD().check_shape(point.shape, "Each leaf of params")

        def move(gradient: Array, point: Array) -> Array:
            factor = Dense(jnp.linalg.cholesky(point).T)
            step = (_local(factor, gradient) * self.learning_rate).clipped()
            root = factor.moved(step, "precision").array
            return sym(matmul(root.T, root)) - point

        return jnp.vectorize(move, signature="(p,p),(p,p)->(p,p)")(gradient, point)


def wishart_descent(learning_rate: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """The Wishart's natural gradient as an optimiser whose leaves stay positive definite.

    With `Z = (B B^T)^-1` and G the Euclidean gradient, it takes `B <- B h(M)` for
    `M = learning_rate * B^-1 G B^-T`, shortened to a norm of 0.5. It needs no manifold.

    Args:
        learning_rate: the paper's step size divided by the degrees of freedom.
    """
    return as_transformation(_Descent(as_setting(learning_rate, "learning_rate")))
