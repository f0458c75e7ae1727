"""A strategy with a large population, evaluated a small batch at a time."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.strategy import Strategy, Turn, View
from jaxopt_rbo.linalg.branching import cond
from jaxopt_rbo.loop.status import Status


class Gathering(NamedTuple):
    inner: PyTree
    offsets: Array
    values: Array
    told: Array


class Gathered(Strategy):
    inner: Strategy
    batches: int = eqx.field(static=True)

    def population(self, size: int) -> int:
        return self.inner.population(size) // self.batches

    def begin(self, view: View) -> Gathering:
        offsets = jnp.zeros((self.batches, self.population(view.size), view.size), view.dtype)
        return Gathering(self.inner.begin(view), offsets, offsets[..., 0], jnp.int32(0))

    def ask(self, memory: Gathering, view: View, seed: Array) -> tuple[Array, Gathering]:
        def draw(memory: Gathering) -> Gathering:
            offsets, inner = self.inner.ask(memory.inner, view, seed)
            return memory._replace(inner=inner, offsets=offsets.reshape(memory.offsets.shape))

        memory = cond(memory.told == 0, draw, lambda memory: memory, memory)
        return memory.offsets[memory.told], memory

    def tell(self, memory: Gathering, view: View, offsets: Array, values: Array) -> Turn:
        told = (memory.told + 1) % self.batches
        memory = memory._replace(values=memory.values.at[memory.told].set(values), told=told)

        def learn() -> Turn:
            offsets, values = memory.offsets.reshape(-1, view.size), memory.values.ravel()
            turn = self.inner.tell(memory.inner, view, offsets, values)
            return turn._replace(memory=memory._replace(inner=turn.memory))

        def wait() -> Turn:
            return Turn(memory, jnp.zeros_like(offsets[0]), jnp.int32(Status.RUNNING))

        return cond(told == 0, learn, wait)
