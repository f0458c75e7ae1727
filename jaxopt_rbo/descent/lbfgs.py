"""The L-BFGS recursion."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.dense import divide, dot, norm


class Pairs(NamedTuple):
    """A ring of recent steps and changes of gradient.

    Pairs stay in the coordinates they were made in. Frames vary smoothly, so projecting the final
    direction is a vector transport, at a fraction of the cost of carrying every pair.
    """

    steps: Array
    changes: Array
    """Each pair is scaled so that its dot product is 1."""
    pushed: Array
    scale: Array
    """The inverse curvature assumed for directions that no pair covers; 0 until one is known."""

    @classmethod
    def empty(cls, memory: int, size: int, dtype: DTypeLike) -> "Pairs":
        rows = jnp.zeros((memory, size), dtype)
        return cls(rows, rows, jnp.int32(0), jnp.zeros((), dtype))

    def push(self, step: Array, change: Array, wanted: Array) -> "Pairs":
        """Add a pair, if it is wanted and shows positive curvature."""
        length = norm(change)
        along = dot(step, divide(change, length))
        keep = wanted & (along > jnp.sqrt(jnp.finfo(step.dtype).eps) * norm(step))
        root = jnp.sqrt(along) * jnp.sqrt(length)
        slot = self.pushed % len(self.steps)

        def store(rows: Array, row: Array) -> Array:
            return rows.at[slot].set(jnp.where(keep, row / root, rows[slot]))

        return Pairs(
            store(self.steps, step),
            store(self.changes, change),
            self.pushed + keep.astype(jnp.int32),
            jnp.where(keep, along / length, self.scale),
        )

    def newest(self) -> tuple[Array, Array]:
        """The last step and change."""
        slot = (self.pushed - 1) % len(self.steps)
        return self.steps[slot], self.changes[slot]

    def forget(self, wanted: Array) -> "Pairs":
        return self._replace(pushed=jnp.where(wanted, 0, self.pushed))

    def direction(self, gradient: Array, length: Array) -> Array:
        """The quasi-Newton direction; with no curvature known, `length` down the gradient."""
        memory = len(self.steps)
        used = jnp.minimum(self.pushed, memory)

        def newest_first(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            q, weights = carry
            slot = (self.pushed - 1 - age) % memory
            weight = dot(self.steps[slot], q)
            return q - weight * self.changes[slot], weights.at[slot].set(weight)

        start = (-gradient, jnp.zeros(memory, gradient.dtype))
        q, weights = jax.lax.fori_loop(jnp.int32(0), used, newest_first, start)

        def oldest_first(index: Array, r: Array) -> Array:
            slot = (self.pushed - used + index) % memory
            return r + (weights[slot] - dot(self.changes[slot], r)) * self.steps[slot]

        scale = jnp.where(self.scale > 0, self.scale, divide(length, norm(gradient)))
        return jax.lax.fori_loop(jnp.int32(0), used, oldest_first, scale * q)
