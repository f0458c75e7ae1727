"""One vector of coordinates for sharded leaves, in an order that leaves each entry on its device.

Leaves that are joined end to end would each have to be gathered. Here every large leaf is cut into
a block for each device, and the vector holds all first blocks, then all second ones, and so on.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.manifolds.packing import Leaves, Packing

_LARGE = 1024


@dataclasses.dataclass(frozen=True)
class Interleaving(Packing):
    """Each leaf is a pack."""

    axes: tuple[int | None, ...]
    """The axis along which each leaf is cut; None for one that stays whole."""
    blocks: int

    @classmethod
    def along(cls, leaves: Sequence[Array], axes: Sequence[int]) -> Packing:
        """For leaves that may be sharded along these axes."""
        apart, blocks = Packing.apart(leaves), jax.device_count()
        cut = tuple(
            axis if leaf.size >= max(_LARGE, blocks**2) and leaf.size % blocks == 0 else None
            for leaf, axis in zip(leaves, axes, strict=True)
        )
        if blocks == 1 or all(axis is None for axis in cut):
            return apart
        return cls(apart.shapes, apart.packs, cut, blocks)

    def to_vector(self, packs: Sequence[Array]) -> Array:
        pairs, blocks = list(zip(packs, self.axes, strict=True)), self.blocks
        cut = [jnp.moveaxis(a, k, 0).reshape(blocks, -1) for a, k in pairs if k is not None]
        body = jnp.concatenate(cut, 1)
        # The small leaves are dealt out too. With a few entries of the others beside them, they
        # reach the last block, so that the padding lies at the very end and can be dropped.
        small = [a.ravel() for a, k in pairs if k is None]
        rest = jnp.concatenate([body[:, -blocks:].ravel(), *small])
        rest = jnp.pad(rest, (0, -rest.size % blocks)).reshape(blocks, -1)
        return jnp.concatenate([body[:, :-blocks], rest], 1).ravel()[: sum(a.size for a in packs)]

    def from_vector(self, vector: Array) -> Leaves:
        pairs, blocks = list(zip(self.shapes, self.axes, strict=True)), self.blocks
        widths = [math.prod(shape) // blocks for shape, k in pairs if k is not None]
        sizes = [blocks**2, *(math.prod(shape) for shape, k in pairs if k is None)]
        rows = jnp.pad(vector, (0, -vector.size % blocks)).reshape(blocks, -1)
        body, rest = jnp.split(rows, [sum(widths) - blocks], 1)
        lent, *small, _ = jnp.split(rest.ravel(), list(itertools.accumulate(sizes)))
        body = jnp.concatenate([body, lent.reshape(blocks, blocks)], 1)
        cut, whole = iter(jax.lax.split(body, widths, 1)), iter(small)
        return [
            next(whole).reshape(shape)
            if k is None
            else jnp.moveaxis(next(cut).reshape(shape[k], *shape[:k], *shape[k + 1 :]), 0, k)
            for shape, k in pairs
        ]
