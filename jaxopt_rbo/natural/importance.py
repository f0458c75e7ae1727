"""What the importance weights `p / q` of fresh draws say about a fit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import noise
from jaxopt_rbo.linalg.draws import key_at
from jaxopt_rbo.natural.density import Density, mirrored
from jaxopt_rbo.natural.mixture import Components

_GROUP = 32


class Weights(NamedTuple):
    logs: Array
    """By group, component and draw. A component's draws come from it alone."""
    shares: Array
    """The weight of each component in the fit."""

    @property
    def elbo(self) -> Array:
        return jnp.sum(self.shares * self.logs.mean((0, 2)))

    @property
    def error(self) -> Array:
        """The standard error of the ELBO, from the groups, each of which may have its own batch."""
        groups = jnp.sum(self.shares[None] * self.logs.mean(2), 1)
        return jnp.std(groups, ddof=1) / len(groups) ** 0.5

    def pareto_k(self) -> Array:
        """That of draws from the whole fit: each component gives its share of its own."""
        logs = jnp.moveaxis(self.logs, 1, 0).reshape(len(self.shares), -1)
        places = (jnp.arange(logs.shape[1], dtype=logs.dtype) + 0.5) / logs.shape[1]
        owners = jnp.sum(places[None] > jnp.cumsum(self.shares)[:-1, None], 0)
        logs = jnp.take_along_axis(logs, owners[None], 0)[0]
        # The estimate has no scale, so it finds heavy tails among weights that hardly differ.
        # Weights with a real tail of shape k have a relative spread of about k, or more.
        return jnp.minimum(pareto_k(logs), 2 * jnp.std(len(logs) * jax.nn.softmax(logs)))


def weigh(
    density_at: Callable[[Array], Density], q: Components, key: Array, draws: int, paired: bool
) -> Weights:
    """The weights of this many draws from each component. `density_at` takes a group's number."""
    count, size = q.means.shape
    log_q = q.log_prob_function() if count > 1 else None
    peak = q.peaks

    def group(number: Array) -> Array:
        shape = count, _GROUP // (1 + paired), size
        z = jax.random.normal(key_at(key, number), shape, q.means.dtype)
        z = mirrored(z) if paired else z
        points = q.colour(z)
        own = peak[:, None] - jnp.sum(z**2, -1) / 2 if log_q is None else log_q(points)
        return jax.lax.map(density_at(number).values, points) - own

    logs = jax.lax.map(group, jnp.arange(draws // _GROUP, dtype=jnp.int32))
    return Weights(logs, jnp.exp(q.log_weights))


def pareto_k(log_weights: Array) -> Array:
    """The shape of a generalised Pareto distribution, fitted to the largest weights.

    The tail's length and the weak prior are those of Vehtari et al. (arXiv:1507.02646), and the
    estimate is the posterior mean of Zhang and Stephens (2009).
    """
    count, dtype = len(log_weights), log_weights.dtype
    length = math.ceil(min(count / 5, 3 * count**0.5))
    # The weights of an exact fit tie. Spread over their rounding, they have a bounded tail.
    rounding = 4 * jnp.finfo(dtype).eps * (jnp.abs(log_weights.max()) + 1)
    logs = log_weights - log_weights.max() + rounding * noise(count, dtype)
    tail = jnp.sort(logs)[-length - 1 :]
    excess = jnp.exp(tail[1:]) * -jnp.expm1(tail[0] - tail[1:])
    excess = excess / excess[-1]
    quartile = jnp.maximum(excess[int(length / 4 + 0.5) - 1], jnp.finfo(dtype).tiny ** 0.5)
    points = 30 + int(length**0.5)
    rates = 1 + (1 - jnp.sqrt(points / (jnp.arange(points, dtype=dtype) + 0.5))) / (3 * quartile)
    shapes = jnp.log1p(-rates[:, None] * excess[None]).mean(1)
    likelihoods = length * (jnp.log(-rates / shapes) - shapes - 1)
    rate = jnp.sum(rates * jax.nn.softmax(jnp.nan_to_num(likelihoods, nan=-jnp.inf)))
    return (jnp.log1p(-rate * excess).sum() + 5) / (length + 10)
