"""A Gaussian process on a few dozen points, with a length scale for each coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.branching import fori_loop
from jaxopt_rbo.linalg.dense import dot, eye_like, matmul, solve_lower

_FITTING_STEPS = 6
USUAL_NOISE = -5.0
"""The prior's mean for the log of the noise's share of the variance."""


class Hyperparameters(NamedTuple):
    """As logarithms. Lengths are relative to the points' spread, and noise to the signal."""

    lengths: Array
    noise: Array

    @classmethod
    def usual(cls, size: int, dtype: DTypeLike) -> Hyperparameters:
        # Distances grow with the root of the size, so lengths must too (Hvarfner et al., 2024).
        return cls(
            jnp.full(size, jnp.log(1.5 * size**0.5), dtype), jnp.full((), USUAL_NOISE, dtype)
        )


class Process(NamedTuple):
    points: Array
    used: Array
    """Which of the rows count."""
    settings: Hyperparameters
    root: Array
    """The inverse of the Cholesky factor of the points' correlations."""
    level: Array
    weights: Array
    variance: Array

    @classmethod
    def of(cls, points: Array, values: Array, used: Array, settings: Hyperparameters) -> Process:
        matrix = _matrix(points, used, settings)
        root, ones = (
            solve_lower(jnp.linalg.cholesky(matrix), eye_like(matrix)),
            used.astype(values.dtype),
        )
        constant, data = matmul(root, ones), matmul(root, ones * values)
        level = dot(constant, data) / dot(constant, constant)
        residuals = data - level * constant
        variance = dot(residuals, residuals) / ones.sum() + jnp.finfo(values.dtype).eps
        return cls(points, used, settings, root, level, matmul(residuals, root), variance)

    @classmethod
    def fitted(cls, points: Array, values: Array, used: Array, start: Hyperparameters) -> Process:
        """With settings a few steps nearer to their posterior's mode."""
        usual = Hyperparameters.usual(points.shape[1], points.dtype)

        def improve(k: Array, old: Process) -> Process:
            inverse = matmul(old.root.T, old.root)
            pull = (jnp.outer(old.weights, old.weights) / old.variance - inverse) / 2
            (slope,) = jax.vjp(lambda s: _matrix(points, used, s), old.settings)[1](pull)
            # The priors are normal: for a length, of spread 1; for the noise, of spread 4.
            slope = Hyperparameters(
                slope.lengths - (old.settings.lengths - usual.lengths),
                slope.noise - (old.settings.noise - usual.noise) / 16,
            )
            # The first round only factorises, so that one copy of that is compiled.
            rate = jnp.where(k > 0, 0.4 * 0.7 ** (k - 1).astype(points.dtype), 0)
            settings = jax.tree.map(lambda a, g: a + rate * jnp.tanh(g), old.settings, slope)
            return cls.of(points, values, used, settings)

        one = jnp.ones((), points.dtype)
        blank = cls(
            points,
            used,
            start,
            jnp.zeros((len(used),) * 2, one.dtype),
            one,
            jnp.zeros_like(values),
            one,
        )
        return fori_loop(0, _FITTING_STEPS, improve, blank)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of the function, without its noise."""
        near = jnp.where(self.used[None], _correlations(points, self.points, self.settings), 0)
        left = 1 - jnp.sum(matmul(near, self.root.T) ** 2, 1)
        spread = jnp.sqrt(self.variance * jnp.maximum(left, jnp.finfo(left.dtype).eps))
        return self.level + matmul(near, self.weights), spread

    def improvement(self, points: Array, best: Array) -> Array:
        """The expected one. Where that would underflow, a negative number in the same order."""
        mean, spread = self.predict(points)
        z = (best - mean) / spread
        return jnp.where(z > -4, spread * (z * norm.cdf(z) + norm.pdf(z)), z)


def squared_distances(a: Array, b: Array) -> Array:
    return jnp.sum((a[:, None] - b[None]) ** 2, -1)


def _correlations(a: Array, b: Array, settings: Hyperparameters) -> Array:
    """Matérn's of order 5/2."""
    squares = squared_distances(*(rows * jnp.exp(-settings.lengths)[None] for rows in (a, b)))
    r = jnp.sqrt(5 * squares + jnp.finfo(a.dtype).eps ** 2)
    return (1 + r + r**2 / 3) * jnp.exp(-r)


def _matrix(points: Array, used: Array, settings: Hyperparameters) -> Array:
    noise = jnp.exp(settings.noise) + len(used) * 4 * jnp.finfo(points.dtype).eps
    pairs = jnp.where(used[:, None] & used[None], _correlations(points, points, settings), 0)
    return pairs + jnp.diag(jnp.where(used, noise, 1))
