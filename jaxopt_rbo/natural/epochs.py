"""How variational inference divides its work, and when it is done.

Steps keep one size, so slow directions keep moving. The result is the average over an epoch,
which has less noise than any iterate. Each epoch takes twice the draws of the one before.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

_FIRST_LENGTH = 8
_MAX_ROUNDS = 64
_MAX_MOMENTUM = 0.9
_MOST_SCATTER = 16
"""In units of the tolerance. Iterates that stray further no longer average to the optimum."""


class Epoch(NamedTuple):
    length: Array
    rounds: Array
    """How many times a step draws its samples."""
    momentum: Array
    elbo: Array
    """That of the previous epoch's average, on draws that are the same for all epochs."""
    gain: Array
    """What the previous epoch added to it."""
    steps: Array
    sums: Array
    """Over those steps: the divergence of a whole natural-gradient step, and the scatter."""

    @classmethod
    def first(cls, dtype: DTypeLike) -> Epoch:
        zero, length = jnp.zeros((), dtype), jnp.int32(_FIRST_LENGTH)
        unknown = zero - jnp.inf, zero + jnp.inf
        return cls(length, jnp.int32(1), zero, *unknown, jnp.int32(0), jnp.zeros(2, dtype))

    def after(self, divergence: Array, scatter: Array) -> Epoch:
        return self._replace(
            steps=self.steps + 1, sums=self.sums + jnp.stack([divergence, scatter])
        )

    def restarted(self) -> Epoch:
        return self._replace(steps=jnp.zeros_like(self.steps), sums=jnp.zeros_like(self.sums))

    def is_exact(self, tol: Array) -> Array:
        """Whether even the noise of the steps is negligible, as when the fit is the target."""
        return (self.steps >= 2) & (100 * self.sums[0] < tol)

    def following(self, elbo: Array, tol: Array) -> tuple[Epoch, Array]:
        """The next epoch, given the ELBO of this one's average, and whether the run is done."""
        length, gain = self.length.astype(elbo.dtype), elbo - self.elbo
        # Near the optimum a gradient is all noise, of which the average keeps this many nats.
        noise, scatter = self.sums[0] / length**2, self.sums[1] / length
        # What is left falls as one over the work, so it is about what the last doubling gained.
        # The doubling before must agree, since a slow drift can hide in the noise of one.
        was_large = (self.gain > 4 * tol) & (self.gain < jnp.inf)
        done = (noise <= tol) & (gain <= 2 * tol) & ~was_large
        # Heavy tails make the noise look dearer than it is.
        done |= (noise <= 3 * tol) & (jnp.abs(gain) + jnp.abs(self.gain) <= 2 * tol)
        strays = (scatter > _MOST_SCATTER * tol) & (self.rounds < _MAX_ROUNDS)
        is_calm = (3 * scatter < _MOST_SCATTER * tol) & (self.rounds > 1)
        rounds = jnp.where(
            strays, 2 * self.rounds, jnp.where(is_calm, self.rounds // 2, self.rounds)
        )
        # A gain that less noise does not explain is a drift, as of a hierarchy's scale.
        friction = (1 - self.momentum) * jnp.where(
            (gain > 3 * noise + tol) & (gain < jnp.inf), 0.5, 2
        )
        momentum = jnp.clip(1 - friction, 0, _MAX_MOMENTUM)
        following = Epoch(
            2 * self.length * self.rounds // rounds,
            rounds,
            momentum,
            elbo,
            gain,
            self.steps,
            self.sums,
        )
        return following.restarted(), done
