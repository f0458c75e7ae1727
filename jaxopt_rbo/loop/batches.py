"""Where each step's minibatch comes from."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.equations import footprint
from jaxopt_rbo.linalg.dense import scramble
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.inputs import as_data
from jaxopt_rbo.loop.tracing import check_signature
from jaxopt_rbo.manifolds.layout import is_number_list
from jaxopt_rbo.programs.traced import Traced

_BYTES_AT_ONCE = 2**26


class Stacked(eqx.Module):
    """Arrays with one batch at each index of their first axis. A key shuffles each epoch."""

    arrays: PyTree
    key: Array | None

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    def at(self, step: Array) -> PyTree:
        epoch, index = jnp.divmod(step, self.count)
        if self.key is not None:
            index = _shuffled(index, self.count, jax.random.fold_in(self.key, epoch))
        return jax.tree.map(lambda array: array[index], self.arrays)

    def traced(self) -> Stacked:
        return self

    def example(self) -> PyTree:
        """The shapes and dtypes of a batch."""
        return jax.eval_shape(_first, self.arrays)

    def draw(self, seed: Array) -> PyTree:
        """A batch at random, independently for each seed."""
        index = scramble(seed ^ seed_of(self.key)) % jnp.uint32(self.count)
        return jax.tree.map(lambda array: array[index], self.arrays)

    def average(self, fn: Callable[[PyTree], PyTree]) -> PyTree:
        """The mean of `fn` over the batches.

        Unless all of them together take little memory, it and its derivatives hold one at a time.
        """
        traced = jax.make_jaxpr(fn)(_first(self.arrays))
        if self.count * footprint(traced.jaxpr) <= _BYTES_AT_ONCE:
            rows = jax.vmap(fn)(self.arrays)
        else:
            rows = jax.lax.map(jax.checkpoint(fn), self.arrays)
        return jax.tree.map(lambda column: column.mean(0), rows)


class Sampled(eqx.Module):
    """A fresh batch at each step, from a function of a key."""

    sample: Callable[[Array], PyTree]
    key: Array
    name: str = eqx.field(static=True, default="batches")

    def traced(self) -> Sampled:
        """These batches, with a trace in place of the user's function."""
        check_signature(self.sample, self.name, ("key",), 0)
        traced = Traced.of(self.sample, (self.key,))
        jaxpr: Any = traced.code.jaxpr
        if not any(var.aval.size for var in jaxpr.outvars):
            raise ValueError(f"{self.name} returns an empty batch. Draw at least one row.")
        read = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
        if not any(var is jaxpr.invars[-1] for var in read):
            raise TypeError(
                f"{self.name} ignores its key. It is traced, so it must draw with jax.random."
            )
        return Sampled(traced, self.key, self.name)

    def example(self) -> PyTree:
        """The shapes and dtypes of a batch."""
        assert isinstance(self.sample, Traced)
        return self.sample.code.forms()

    def at(self, step: Array) -> PyTree:
        return self.sample(jax.random.fold_in(self.key, step))

    def draw(self, seed: Array) -> PyTree:
        return self.at(seed)


Batches = Stacked | Sampled


def _first(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], arrays)


def averageable(tree: PyTree) -> PyTree:
    """The tree in the dtypes that its mean over batches will have."""
    return jax.tree.map(lambda leaf: 1.0 * jnp.asarray(leaf), tree)


def seed_of(key: Array | None) -> Array:
    return jnp.uint32(0) if key is None else jax.random.bits(key, dtype=jnp.uint32)


def as_batches(batches: PyTree, key: Array | None) -> Batches | None:
    key = None if key is None else as_key(key)
    if batches is None:
        return None
    if callable(batches):
        if key is None:
            raise TypeError("batches is a function of a key, so pass key=jax.random.key(0) too.")
        return Sampled(batches, key)
    arrays = jax.tree.map(_as_array, batches, is_leaf=is_number_list)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(arrays)}
    if isinstance(batches, list) and not is_number_list(batches):
        raise TypeError(
            "batches is a list. Stack a list of batches with "
            "jax.tree.map(lambda *parts: jnp.stack(parts), *batches), or pass arrays in a tuple."
        )
    if len(lengths) != 1 or lengths == {()} or not all(a.size for a in jax.tree.leaves(arrays)):
        shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
        raise ValueError(
            f"batches must hold arrays that are not empty and whose first axis, of one length, "
            f"runs over the batches; got the shapes {shapes}. For the two levels of a bilevel "
            "problem, use rbo.LevelBatches."
        )
    return Stacked(arrays, key)


def _as_array(leaf: object) -> Array:
    if not (isinstance(leaf, Array | np.ndarray) or is_number_list(leaf)):
        raise TypeError(
            f"batches must be stacked arrays or a function of a key, got a {type(leaf).__name__}. "
            "To read from an iterator, step rbo.riemannian(...) in a loop of your own."
        )
    return jnp.asarray(as_data(leaf, "batches"))


def _shuffled(index: Array, count: int, key: Array) -> Array:
    """The index-th entry of a random permutation, without forming it.

    Odd multipliers and shifted xors permute the integers below a power of two. Repeating them
    until the result is below `count` permutes those.
    """
    bits = max((count - 1).bit_length(), 1)
    mask, secrets = jnp.uint32(2**bits - 1), jax.random.bits(key, (4, 2), jnp.uint32)

    def scramble(value: Array) -> Array:
        for multiplier, offset in secrets:
            value = (value * (multiplier | 1) + offset) & mask
            value ^= value >> (bits + 1) // 2
        return value

    return jax.lax.while_loop(lambda v: v >= count, scramble, scramble(index.astype(jnp.uint32)))
