"""A small pattern, in coordinates from which the stiffest directions have been scaled away."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import beside, matmul
from jaxopt_rbo.natural.groups.arrow import Arrow
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import times_transposed


class Deflation(eqx.Module):
    """The matrix `L S`: a diagonal S, and an L that stretches some orthonormal directions."""

    scales: Array
    directions: Array
    """Rows. Those that are not in use are zero, and have a stretch of 1."""
    stretches: Array

    def stretch(self, v: Array) -> Array:
        along = times_transposed(v, self.directions)
        return v + matmul(along * beside(self.stretches - 1, along), self.directions)

    def scale(self, v: Array) -> Array:
        return beside(self.scales, v) * v

    def log_det(self) -> Array:
        return jnp.log(self.scales).sum() + jnp.log(self.stretches).sum()

    def colour(self, v: Array) -> Array:
        return self.scale(self.stretch(v))


class Deflated(Factor):
    """`A L S`, for a fixed `Deflation`. The group's steps are those of A, the inner pattern."""

    inner: Arrow
    deflation: Deflation
    is_inverse: bool = eqx.field(static=True, default=False)
    """Whether it is `S L A` instead."""

    @property
    def size(self) -> int:
        return self.inner.size

    def _with(self, inner: Arrow) -> Self:
        return dataclasses.replace(self, inner=inner)

    def _entrywise(self, fn: Callable[..., Array], *others: Self) -> Self:
        return self._with(self.inner._entrywise(fn, *(other.inner for other in others)))

    def identity(self) -> Self:
        return self._with(self.inner.identity())

    def apply(self, v: Array) -> Array:
        return self._times(self.inner.apply, v, self.is_inverse)

    def apply_transposed(self, v: Array) -> Array:
        return self._times(self.inner.apply_transposed, v, not self.is_inverse)

    def _times(self, inner: Callable[[Array], Array], v: Array, inner_first: bool) -> Array:
        fixed = self.deflation
        return fixed.colour(inner(v)) if inner_first else inner(fixed.stretch(fixed.scale(v)))

    def compose(self, other: Self) -> Self:
        return other._with(self.inner.compose(other.inner))

    def inverse(self) -> Self:
        fixed = self.deflation
        undone = Deflation(1 / fixed.scales, fixed.directions, 1 / fixed.stretches)
        return type(self)(self.inner.inverse(), undone, not self.is_inverse)

    def log_det(self) -> Array:
        return self.inner.log_det() + self.deflation.log_det()

    def variances(self) -> Array:
        fixed, (diagonal, left, right) = self.deflation, self.inner.covariance_terms()
        changes = (fixed.stretches - 1)[:, None] * fixed.directions
        gram = times_transposed(fixed.directions * diagonal[None], fixed.directions)
        own = diagonal * (1 + 2 * jnp.sum(changes * fixed.directions, 0))
        thin = jnp.sum(fixed.stretch(left) * fixed.stretch(right), 0)
        return fixed.scales**2 * (own + jnp.sum(changes * matmul(gram, changes), 0) + thin)

    def outer(self, u: Array, v: Array) -> Self:
        return self._with(self.inner.outer(u, v))

    def unit(self) -> Self:
        return self._with(self.inner.unit())

    def bound(self) -> Array:
        """That of the inner pattern, which is all that a step holds."""
        return self.inner.bound()
