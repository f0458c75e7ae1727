"""Block-diagonal matrices and Kronecker products: groups made of other groups."""

import abc
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.natural.groups.base import Factor


class Composite(Factor):
    """A product of groups. Each part takes its own step."""

    parts: tuple[Factor, ...]

    @abc.abstractmethod
    def _lift(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """A function of one matrix, as a function of one of `parts`."""

    def _each(self, fn: Callable[..., Factor], *others: Self) -> Self:
        parts = map(self._lift(fn), self.parts, *(other.parts for other in others), strict=True)
        return dataclasses.replace(self, parts=tuple(parts))

    def identity(self) -> Self:
        return self._each(lambda part: part.identity())

    def compose(self, other: Self) -> Self:
        return self._each(lambda a, b: a.compose(b), other)

    def inverse(self) -> Self:
        return self._each(lambda part: part.inverse())

    def polynomial(self) -> Self:
        return self._each(lambda part: part.polynomial())

    def exponential(self) -> Self:
        return self._each(lambda part: part.exponential())

    def clipped(self) -> Self:
        return self._each(lambda part: part.clipped())

    def limited(self) -> Self:
        return self._each(lambda part: part.limited())

    def paced(self, pairs: Array, misfit: Array) -> Self:
        return self._each(lambda part: part.paced(pairs, misfit))

    def bound(self) -> Array:
        return jnp.stack([self._lift(lambda p: p.bound())(p).sum() for p in self.parts]).sum()


class Blocks(Composite):
    """Each part is a stack of dense blocks of one size, which follow each other on the diagonal."""

    def _lift(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(fn)

    @property
    def _shapes(self) -> list[tuple[int, int]]:
        return [(jax.tree.leaves(part)[0].shape[-3], part.size) for part in self.parts]

    @property
    def size(self) -> int:
        return sum(count * size for count, size in self._shapes)

    def _split(self, v: Array) -> list[Array]:
        ends = list(itertools.accumulate(count * size for count, size in self._shapes))
        pairs = zip(jnp.split(v, ends[:-1], -1), self._shapes, strict=True)
        return [piece.reshape(*v.shape[:-1], *shape) for piece, shape in pairs]

    def _blockwise(self, fn: Callable[[Factor, Array], Array], v: Array) -> Array:
        pieces = map(jax.vmap(fn, (0, -2), -2), self.parts, self._split(v), strict=True)
        return jnp.concatenate([jax.lax.collapse(piece, v.ndim - 1) for piece in pieces], -1)

    def apply(self, v: Array) -> Array:
        return self._blockwise(lambda block, v: block.apply(v), v)

    def apply_transposed(self, v: Array) -> Array:
        return self._blockwise(lambda block, v: block.apply_transposed(v), v)

    def log_det(self) -> Array:
        return jnp.stack([jax.vmap(lambda b: b.log_det())(part).sum() for part in self.parts]).sum()

    def variances(self) -> Array:
        return jnp.concatenate([part.variances().ravel() for part in self.parts])

    def outer(self, u: Array, v: Array) -> Blocks:
        outer = jax.vmap(lambda block, u, v: block.outer(u, v), (0, 1, 1))
        return Blocks(tuple(map(outer, self.parts, self._split(u), self._split(v), strict=True)))

    def from_diagonal(self, scales: Array) -> Blocks:
        each = jax.vmap(lambda block, scales: block.from_diagonal(scales))
        return Blocks(tuple(map(each, self.parts, self._split(scales), strict=True)))

    def products(self, probes: int) -> int:
        return min(max(probes, *(size for _, size in self._shapes)), self.size)

    def probe_rows(self, probes: int, seed: ArrayLike) -> Array:
        """As many as a block is wide, so that a Hessian of this pattern gives no noise."""
        return super().probe_rows(self.products(probes), seed)


class Tensor(Composite):
    """The Kronecker product of two parts, which act on the rows and columns of a matrix."""

    def _lift(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    @property
    def size(self) -> int:
        return self.parts[0].size * self.parts[1].size

    def _as_matrix(self, v: Array) -> Array:
        return v.reshape(*v.shape[:-1], self.parts[0].size, self.parts[1].size)

    def apply(self, v: Array) -> Array:
        return self.apply_to_matrix(self._as_matrix(v)).reshape(v.shape)

    def apply_transposed(self, v: Array) -> Array:
        left, right = self.parts
        matrix = right.apply_transposed(self._as_matrix(v))
        return left.apply_transposed(matrix.mT).mT.reshape(v.shape)

    def apply_to_matrix(self, a: Array) -> Array:
        left, right = self.parts
        return left.apply(right.apply(a).mT).mT

    def log_det(self) -> Array:
        left, right = self.parts
        return right.size * left.log_det() + left.size * right.log_det()

    def variances(self) -> Array:
        return jnp.kron(*(part.variances() for part in self.parts))

    def unit(self) -> Self:
        return self._each(lambda part: part.unit() * 0.5)

    def scaled(self, scalar: ArrayLike) -> Self:
        return self._each(lambda part: part.scaled(jnp.sqrt(scalar)))

    def outer(self, u: Array, v: Array) -> Tensor:
        return self.outer_of_matrices(self._as_matrix(u), self._as_matrix(v))

    def outer_of_matrices(self, a: Array, b: Array) -> Tensor:
        def averaged(part: Factor, a: Array, b: Array) -> Factor:
            total = part.outer(a.reshape(-1, part.size), b.reshape(-1, part.size))
            return total * (part.size / self.size)

        left, right = self.parts
        apart = Tensor((averaged(left, a.mT, b.mT), averaged(right, a, b)))
        # Both parts can change the overall scale, so each leaves half of that to the other.
        return apart - self.unit() * (jnp.sum(a * b) / self.size)
