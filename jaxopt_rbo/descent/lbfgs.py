"""The L-BFGS recursion."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, dot, matmul, norm, unfused


class Pairs(NamedTuple):
    """A ring of recent steps and changes of gradient.

    Pairs stay in the coordinates they were made in. Frames vary smoothly, so projecting the final
    direction is a vector transport, at a fraction of the cost of carrying every pair.
    """

    steps: Array
    changes: Array
    """Each pair is scaled so that its dot product is 1."""
    weights: Array
    """The inverse of the matrix of each step's products with its own and all later changes.

    With it, each loop of the recursion is two products with a matrix (Byrd, Nocedal and Schnabel,
    1994). It is zero for pairs that are not in use.
    """
    pushed: Array
    scale: Array
    """The inverse curvature assumed for directions that no pair covers; 0 until one is known."""

    @classmethod
    def empty(cls, memory: int, size: int, dtype: DTypeLike) -> Pairs:
        rows = jnp.zeros((memory, size), dtype)
        return cls(
            rows, rows, jnp.zeros((memory, memory), dtype), jnp.int32(0), jnp.zeros((), dtype)
        )

    def push(self, step: Array, change: Array, wanted: Array) -> Pairs:
        """Add a pair, if it is wanted and shows positive curvature."""
        length = norm(change)
        unit = divide(change, length)
        along, terms = dot(step, unit), dot(jnp.abs(step), jnp.abs(unit))
        keep = wanted & (along > jnp.sqrt(jnp.finfo(step.dtype).eps) * terms)
        root = jnp.sqrt(along) * jnp.sqrt(length)
        slot = self.pushed % len(self.steps)

        def store(rows: Array, row: Array) -> Array:
            return rows.at[slot].set(jnp.where(keep, row / root, rows[slot]))

        # Without its oldest row and column, a triangular inverse is still the inverse of the rest.
        steps, changes = store(self.steps, step), store(self.changes, change)
        is_new = jnp.arange(len(steps), dtype=slot.dtype) == slot
        others = jnp.where(is_new[:, None] | is_new[None], 0, self.weights)
        column = jnp.where(is_new, 1, -matmul(others, matmul(steps, change) / root))
        return Pairs(
            steps,
            changes,
            jnp.where(keep, jnp.where(is_new[None], column[:, None], others), self.weights),
            self.pushed + keep.astype(jnp.int32),
            jnp.where(keep, along / length, self.scale),
        )

    def newest(self) -> tuple[Array, Array]:
        """The last step and change."""
        slot = (self.pushed - 1) % len(self.steps)
        return self.steps[slot], self.changes[slot]

    def forget(self, wanted: Array) -> Pairs:
        return self._replace(
            weights=jnp.where(wanted, 0, self.weights), pushed=jnp.where(wanted, 0, self.pushed)
        )

    def direction(self, gradient: Array, length: Array) -> Array:
        """The quasi-Newton direction; with no curvature known, `length` down the gradient."""
        scale = jnp.where(self.scale > 0, self.scale, divide(length, norm(gradient)))
        return self.direction_from(lambda v: scale * v, gradient)

    def direction_from(self, first_guess: Operator, gradient: Array) -> Array:
        """The direction if the pairs correct this inverse Hessian."""
        first = matmul(self.weights, matmul(self.steps, gradient))
        scaled = unfused(first_guess(gradient - unfused(matmul(first, self.changes))))
        second = matmul(first - matmul(self.changes, scaled), self.weights)
        return -scaled - unfused(matmul(second, self.steps))
