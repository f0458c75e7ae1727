"""When a search distribution has found its minimum, or is getting nowhere."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.blackbox.strategy import NOTHING, View, spread_of
from jaxopt_rbo.loop.status import Status, first_status

_TIES, _BLIND = 8, 40


class Watch(NamedTuple):
    record: Array
    """The least mean that a batch has had."""
    first_spread: Array
    """That of the first batch whose values differed; 0 until then."""
    idle: Array
    ties: Array
    """Batches in a row whose values differed by no more than rounding."""

    @classmethod
    def start(cls, dtype: DTypeLike) -> Watch:
        return cls(jnp.full((), jnp.inf, dtype), jnp.zeros((), dtype), jnp.int32(0), jnp.int32(0))

    def after(self, view: View, offsets: Array, values: Array) -> tuple[Watch, Array]:
        """The watch after a batch, and its verdict."""
        precision, finite = view.precision, values < jnp.inf
        reach = view.reach(offsets, NOTHING / precision.last_digits)
        least, spread = values.min(), spread_of(values)
        typical = jnp.sum(jnp.where(finite, values, 0)) / finite.sum(dtype=values.dtype)
        improved = typical < self.record
        new = Watch(
            jnp.where(improved, typical, self.record),
            jnp.where(self.first_spread > 0, self.first_spread, spread),
            jnp.where(improved, 0, self.idle + 1),
            jnp.where(spread > 8 * precision.eps * jnp.abs(least), 0, self.ties + 1),
        )
        informed = new.first_spread > 0
        tied = new.ties >= jnp.where(informed & finite.any(), _TIES, _BLIND)
        idle = new.idle >= 120 + 60 * view.size // len(values)
        # Around a minimum the values draw together as the points do. At a cliff or a pole, not.
        level = spread <= precision.step * jnp.maximum(new.first_spread, jnp.abs(least))
        # The result is the best point seen, so a verdict on a worse one says nothing of it.
        level &= (
            least - view.best <= precision.step * jnp.abs(least) + precision.eps * new.first_spread
        )
        # While values still improve, only an entry's own digits say that it has been found.
        is_spent = (tied | idle) & (view.reach(offsets) <= 3 * precision.step)
        small = is_spent | (reach <= precision.last_digits)
        status = first_status(
            (tied & ~finite.any(), Status.NON_FINITE),
            (
                ~(reach < jnp.inf) | (jnp.abs(offsets).max() > view.space.scale / precision.eps**2),
                Status.DIVERGED,
            ),
            (small & informed & level & (2 * finite.sum() > len(values)), Status.CONVERGED),
            (
                informed & (tied | (idle & (spread <= precision.eps * new.first_spread))),
                Status.PRECISION_LIMIT,
            ),
            (tied | idle | (reach <= precision.eps), Status.STALLED),
            otherwise=Status.RUNNING,
        )
        return new, status

    def rescaling(self, view: View, values: Array, usual: Array) -> Array:
        """The factor for a step size: wider on a plateau, narrower if only NaN lies around."""
        lost = jnp.all(values == jnp.inf)
        blind = jnp.where(self.first_spread > 0, usual, 1.3)
        return jnp.where(lost & (view.best < jnp.inf), 0.5, blind)
