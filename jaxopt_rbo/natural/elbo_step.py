"""One natural-gradient step on the ELBO, from draws of a Gaussian or of a mixture's components."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import divide, row_dot
from jaxopt_rbo.manifolds.layout import variables_of
from jaxopt_rbo.natural.density import Density, mirrored
from jaxopt_rbo.natural.groups.base import LONGEST_STEP, Factor
from jaxopt_rbo.natural.groups.dense import Square
from jaxopt_rbo.natural.mixture import Components

_RATE = 0.5
"""Half a Newton step, so that twice the curvature that the fit expects is still stable."""
_LEAST_MOMENTUM = 0.7
"""For the mean, where a pattern leaves some of the conditioning undone."""
_LEAST_WEIGHT = 1e-4


class Estimate(NamedTuple):
    """Means over draws, for each component, in its whitened coordinates."""

    elbos: Array
    gradients: Array
    """Those of the negated ELBO in the means."""
    curvatures: Factor
    """Its natural gradients in the factors."""
    narrowings: Factor
    """Steps that narrow a factor along gradients too large for `curvatures` to use."""
    misfits: Array
    """The mean of `|(Y - I) z|^2`, for the whitened curvature Y."""

    @classmethod
    def zero(cls, q: Components) -> Estimate:
        zeros, still = jnp.zeros_like(q.log_weights), q.factors * 0
        return cls(zeros, jnp.zeros_like(q.means), still, still, zeros)

    def divergences(self, shifts: Array, steps: Factor) -> Array:
        """Half the Fisher product of the natural gradient with a move, for each component."""
        return _divergences((self.gradients, self.curvatures), (shifts, steps)).sum(0)


class Motion(NamedTuple):
    """What one step hands to the next."""

    shifts: Array
    """The last move of each mean, whitened."""
    steps: Factor
    misfits: Array
    """A running mean."""
    radii: Array
    """The most that the means, and the factors, may move, as a KL divergence."""

    @classmethod
    def start(cls, q: Components) -> Motion:
        radii = jnp.full((2, len(q.means)), _usual_radius(q), q.means.dtype)
        return cls(jnp.zeros_like(q.means), q.factors * 0, jnp.zeros_like(q.log_weights), radii)

    def restrained(self) -> Motion:
        """For a second try after a step was undone: at rest, and with an eighth of the reach."""
        return Motion(jnp.zeros_like(self.shifts), self.steps * 0, self.misfits, self.radii / 64)


def estimate(
    density: Density, q: Components, peaks: Array, key: Array, pairs: int, rounds: Array
) -> Estimate:
    """From mirrored pairs of draws, as one of this many rounds that will be averaged.

    It differentiates `log q - log p`, which is constant once q is the target, so the noise dies
    away. A pair's mean gradient moves the mean, and its difference measures the curvature.
    """
    count, size = q.means.shape
    half = jax.random.normal(key, (count, pairs, size), q.means.dtype)
    draws = mirrored(half)
    points = q.colour(draws).reshape(-1, size)
    logs, scores = density.values_and_gradients(points)
    if count > 1:
        own, pull_back = jax.vjp(q.log_prob, points)
        logs, scores = logs - own, scores - pull_back(jnp.ones_like(own))[0]
    slopes = -jax.vmap(lambda k, g: k.apply(g))(q.factors, scores.reshape(draws.shape))
    if count == 1:
        logs, slopes = logs - peaks + jnp.sum(draws[0] ** 2, -1) / 2, slopes - draws
    plus, minus = jnp.split(slopes, 2, 1)
    sums, changes = (plus + minus) / 2, (plus - minus) / 2

    # A matching Gaussian's gradient has a length near `sqrt(size)`. Outliers are cut to twice
    # that; the limit grows with the draws, so that its bias fades.
    limit = 2 * jnp.sqrt((size + 16) * rounds.astype(logs.dtype))
    pulls, lengths = (jnp.sqrt(row_dot(rows, rows)) for rows in (sums, changes))
    far = jnp.maximum(limit, pulls.min(1, keepdims=True))
    kept, along = limit / jnp.maximum(lengths, limit), divide(changes, lengths)

    def for_factor(
        factor: Factor, z: Array, r: Array, along: Array, cut: Array
    ) -> tuple[Factor, Factor]:
        # Stein's identity turns an outlier into a random shear, which widens as much as it narrows.
        # What an outlier does show is that the fit is too wide along it.
        return factor.stein(z, r / pairs), factor.outer(2 * LONGEST_STEP * cut * along, along)

    return Estimate(
        logs.reshape(count, -1).mean(1),
        jnp.mean(sums * (far / jnp.maximum(pulls, far)), 1),
        *jax.vmap(for_factor)(q.factors, half, kept * changes, along, 1 - kept),
        jnp.mean((kept * lengths) ** 2, (1, 2)),
    )


def stepped(
    q: Components, seen: Estimate, motion: Motion, pairs: Array, momentum: Array
) -> tuple[Components, Motion, Array]:
    """The fit after a step; and the ELBO that noise of this size keeps each component short of."""
    count, size = q.means.shape
    misfits = jnp.where(motion.misfits > 0, 0.8 * motion.misfits + 0.2 * seen.misfits, seen.misfits)
    is_whole = isinstance(q.factors, Square) or count > 1
    inertia = momentum if is_whole else jnp.maximum(momentum, _LEAST_MOMENTUM)
    # The root of the misfit bounds the whitened curvature, and so the rate that is stable.
    pulls = jnp.minimum(_RATE, 1.5 / (1 + jnp.sqrt(misfits)))[:, None] * seen.gradients
    pushes = jax.vmap(lambda step, misfit: step.paced(pairs * (1 - momentum), misfit / size))(
        seen.curvatures * _RATE, misfits
    )
    scatter = seen.divergences(pulls / (1 - inertia), pushes * (1 / (1 - momentum))) / 2

    shifts = inertia * motion.shifts - pulls
    steps = jax.vmap(lambda step: step.limited())(
        motion.steps * momentum + pushes + seen.narrowings
    )
    divergences = _divergences((shifts, steps), (shifts, steps))
    shares = jnp.sqrt(motion.radii / jnp.maximum(divergences, motion.radii))
    shifts, steps = shifts * shares[0, :, None], jax.vmap(lambda a, b: a * b)(steps, shares[1])
    # A step may be twice as long as the one before, so a long way takes few of them.
    usual = jnp.minimum(4 * motion.radii, _usual_radius(q))
    radii = jnp.maximum(4 * shares**2 * divergences, usual)
    factors = jax.vmap(lambda factor, step: factor.moved(step))(q.factors, steps)
    new = Components(q.colour(shifts[:, None])[:, 0], factors, q.log_weights)
    return new, Motion(shifts, steps, misfits, radii), scatter


def reweighted(q: Components, elbos: Array) -> Array:
    """A mixture's log weights after a step."""
    surplus = jnp.clip(elbos - q.mean_of(elbos), -1, 1)
    floor = jnp.log(_LEAST_WEIGHT / len(elbos)).astype(elbos.dtype)
    return jax.nn.log_softmax(jnp.maximum(q.log_weights + _RATE * surplus, floor))


def _divergences(one: tuple[Array, Factor], other: tuple[Array, Factor]) -> Array:
    """Half the Fisher products of the means' shifts, and of the factors' steps, by component.

    That of a move with itself is its KL divergence, to second order.
    """
    blocks = zip(variables_of(one[1]), variables_of(other[1]), strict=True)
    of_factors = sum(jnp.sum(a * b, tuple(range(1, a.ndim))) for a, b in blocks)
    return jnp.stack([jnp.sum(one[0] * other[0], 1) / 2, of_factors])


def _usual_radius(q: Components) -> float:
    """One standard deviation in all, and a quarter of one in each entry."""
    return 1 / 2 + q.means.shape[1] / 32
