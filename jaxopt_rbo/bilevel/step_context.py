"""One outer step's view of the problem: its x, its batches and how accurate it must be."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.linalg.dense import scramble
from jaxopt_rbo.manifolds.chart import Chart

LOWER_STEP, HESSIAN, CROSS, LENGTH = range(4)
"""What a random draw is for. Draws for different purposes are independent."""


def draw_seed(step: ArrayLike, purpose: int, index: ArrayLike = 0) -> Array:
    """The seed of the `index`-th draw for a purpose at an outer step."""
    slot = jnp.asarray(index).astype(jnp.uint32) * 4 + purpose
    return scramble(scramble(jnp.asarray(step).astype(jnp.uint32) + 1) + slot)


class StepContext:
    """The problem at one x.

    Attributes:
        step: the outer step.
        accuracy: the norm of the previous hypergradient, or a fraction of it; 0 at the first step.
        enabled: False in a lane of a `vmap` that has stopped.
        exponential: whether steps use the exponential map.
        is_noisy: whether each draw gives another function.
    """

    def __init__(
        self,
        oracles: Oracles,
        x: Chart,
        step: Array,
        accuracy: Array,
        enabled: Array,
        exponential: bool,
        one_batch: bool = False,
        model_state: PyTree = None,
    ) -> None:
        self.oracles, self.x, self.step = oracles, x, step
        self.accuracy, self.enabled, self.exponential = accuracy, enabled, exponential
        self.one_batch, self.model_state = one_batch, model_state
        self.is_noisy = oracles.sampled is not None and not one_batch
        if not self.is_noisy:
            shared = draw_seed(step, LOWER_STEP)
            self._fixed = Slice(oracles, x, None if oracles.sampled is None else (shared, shared))

    def draw(self, purpose: int, index: ArrayLike = 0) -> Slice:
        """The problem on a batch for each level; without noise, always the same one."""
        if not self.is_noisy:
            return self._fixed
        number = draw_seed(self.step, purpose, index)
        return Slice(self.oracles, self.x, (~number, number), self.model_state)

    def random_below(self, bound: Array) -> Array:
        bits = scramble(draw_seed(self.step, LENGTH) ^ self.oracles.seed)
        return (bits % bound.astype(jnp.uint32)).astype(jnp.int32)

    def moved_to(self, x: Chart) -> StepContext:
        settings = self.step, self.accuracy, self.enabled, self.exponential, self.one_batch
        return StepContext(self.oracles, x, *settings, self.model_state)

    def move(self, y: Chart, m: Array) -> Chart:
        return y.moved_to(y.move(m, self.exponential))
