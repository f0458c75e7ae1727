"""The bounds and the penalties of a point, as functions of its flat vector of entries."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.dense import divide
from jaxopt_rbo.manifolds.packing import Leaves, Packing
from jaxopt_rbo.manifolds.penalties import Penalty


class Contact(enum.IntEnum):
    """What an entry rests on."""

    NONE = 0
    LOW = 1
    HIGH = 2
    ZERO = 3


class Nonsmooth(NamedTuple):
    """A user's bounds and penalties, matched to the variables of a point."""

    lows: Leaves
    highs: Leaves
    penalties: tuple[Penalty | None, ...]

    def concerns(self, k: int) -> bool:
        """Whether the k-th variable may have a bound or a penalty."""
        sides: list[Any] = [self.lows[k], self.highs[k]]
        is_bounded = any(isinstance(a, jax.core.Tracer) or np.isfinite(a).any() for a in sides)
        return is_bounded or self.penalties[k] is not None


def penalised(value: Array, given: Nonsmooth | None, variables: Sequence[Array]) -> Array:
    """The value of an objective plus that of the penalties."""
    if given is None or not any(given.penalties):
        return value
    return value + jnp.asarray(_total(given.penalties, variables), value.dtype)


class Kinks(eqx.Module):
    """Where the objective of a point is not smooth: at its bounds, and at its penalties' zeros."""

    low: Array
    high: Array
    penalties: tuple[Penalty | None, ...]
    """One for each variable."""
    sharp: Array
    """The entries whose penalty has a kink at zero. With a weight of 0 it has none."""
    packing: Packing = eqx.field(static=True)

    @classmethod
    def of(
        cls, given: Nonsmooth, variables: Sequence[Any], packing: Packing, dtype: jnp.dtype
    ) -> Kinks:
        def flat(sides: Leaves) -> Array:
            pairs = zip(sides, variables, strict=True)
            leaves = [jnp.broadcast_to(a, x.shape).astype(x.dtype).astype(dtype) for a, x in pairs]
            return packing.to_vector(packing.pack(leaves))

        low, high = flat(given.lows), flat(given.highs)
        kinks = cls(low, high, given.penalties, jnp.zeros(low.shape, bool), packing)
        if not kinks.has_penalty:
            return kinks

        def jump(distance: float) -> Array:
            ones = jnp.ones_like(low)
            gap = kinks.slope_beside_zero(distance * ones) - kinks.slope_beside_zero(
                -distance * ones
            )
            return kinks.group_sum(jnp.abs(gap))

        # Across a smooth zero, the slope changes in proportion to the distance.
        return cls(low, high, given.penalties, jump(1) > jump(4) / 2, packing)

    @property
    def has_penalty(self) -> bool:
        return any(penalty is not None for penalty in self.penalties)

    @property
    def has_groups(self) -> bool:
        return any(map(_is_grouped, self.penalties))

    @property
    def grouped(self) -> Array:
        """The entries that reach zero together with others."""
        ones = jnp.ones_like(self.low)
        return self._by_leaf(lambda penalty, a: a * int(_is_grouped(penalty)), ones) > 0

    def contains(self, x: Array) -> Array:
        valid: list[ArrayLike] = [p.is_valid() for p in self.penalties if p is not None]
        return functools.reduce(operator.and_, valid, jnp.all((self.low <= x) & (x <= self.high)))

    def on_bounds(self, x: Array, contact: Array) -> Array:
        """x, with the bound itself for each entry that rests on one."""
        x = jnp.where(contact == Contact.HIGH, self.high, x)
        return jnp.where(contact == Contact.LOW, self.low, x)

    def at_zero(self, x: Array) -> Array:
        """The entries that are on the kink of a penalty."""
        return self.sharp & (self.group_sum(jnp.abs(x)) == 0)

    def slope(self, x: Array) -> Array:
        """The gradient of the penalties; zero on their kinks."""
        if not self.has_penalty:
            return jnp.zeros_like(x)
        return jax.grad(lambda x: _total(self.penalties, self._leaves(x)))(x)

    def slope_beside_zero(self, side: Array) -> Array:
        """The gradient of the penalties just off zero, for a `side` of about unit size."""
        return self.slope(_just_off_zero(side) * side)

    def group_sum(self, a: Array) -> Array:
        if not self.has_groups:
            return a
        return self._by_leaf(lambda penalty, a: a if penalty is None else penalty.group_sum(a), a)

    def unit(self, a: Array) -> Array:
        """Each group of `a` at unit length, or zero."""
        if not self.has_groups:
            return jnp.sign(a)
        a = divide(a, self.group_sum(jnp.abs(a)))
        squares = self.group_sum(a * a)
        return a * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))

    def _leaves(self, vector: Array) -> Leaves:
        return self.packing.unpack(self.packing.from_vector(vector))

    def _by_leaf(self, fn: Callable[[Penalty | None, Array], Array], vector: Array) -> Array:
        pairs = zip(self.penalties, self._leaves(vector), strict=True)
        leaves = [jnp.broadcast_to(fn(penalty, a), a.shape) for penalty, a in pairs]
        return self.packing.to_vector(self.packing.pack(leaves))


def _just_off_zero(like: Array) -> float:
    """A distance whose square does not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.4


def _is_grouped(penalty: Penalty | None) -> bool:
    return penalty is not None and type(penalty).group_sum is not Penalty.group_sum


def _total(penalties: Sequence[Penalty | None], variables: Sequence[Array]) -> Array | float:
    """The sum of the penalties. Its derivatives leave out the entries that are on a kink."""

    def one(penalty: Penalty, x: Array) -> Array:
        is_zero = jnp.broadcast_to(penalty.group_sum(jnp.abs(x)) == 0, x.shape)
        value = jnp.asarray(penalty.value(jnp.where(is_zero, 0, x)))
        if value.shape:
            name = type(penalty).__name__
            raise ValueError(f"{name}.value must return a scalar, not the shape {value.shape}.")
        if not _is_grouped(penalty):
            return value
        # The slope of a norm at zero is NaN, and in reverse mode it would reach the weights.
        nearby = penalty.value(jnp.where(is_zero, _just_off_zero(x), x))
        return nearby + jax.lax.stop_gradient(value - nearby)

    values = [one(p, x) for p, x in zip(penalties, variables, strict=True) if p is not None]
    widest = max((value.dtype for value in values), key=lambda d: d.itemsize, default=None)
    return sum(value.astype(widest) for value in values)
