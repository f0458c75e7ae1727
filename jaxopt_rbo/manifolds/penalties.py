"""Penalties with a kink at zero, which solvers land on exactly."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import beside, safe_sqrt


class Penalty(eqx.Module):
    """A term of the objective that is smooth, except where an entry or a group of entries is zero.

    For your own, write `value` as a sum over the entries of one array. JAX differentiates it on
    either side of zero, so no proximal map is needed. For a sum of functions of groups' Euclidean
    norms, write `group_sum` too. Fields are settings, and solutions have derivatives in them.
    """

    @abc.abstractmethod
    def value(self, x: Array) -> Array:
        """The penalty of one leaf, a scalar."""

    def group_sum(self, a: Array) -> Array:
        """The sum of `a` over each group, in a shape that broadcasts to that of `a`."""
        return a

    def spread(self) -> PyTree:
        """A pytree prefix of penalties whose settings are each for one array."""
        return self

    def check_shape(self, shape: tuple[int, ...], name: str) -> None:
        """Raise if the settings do not fit an array of this shape."""

    def is_valid(self) -> ArrayLike:
        """Whether settings that are traced, and so could raise no error, are in their range."""
        return True


class _Weighted(Penalty):
    weight: PyTree

    def __check_init__(self) -> None:
        for weight in jax.tree.leaves(self.weight):
            if isinstance(weight, jax.core.Tracer):
                continue
            if (given := np.asarray(weight)).dtype.kind not in "biuf":
                raise TypeError(f"{self._name} must hold numbers, got {weight!r}.")
            if (wrong := given[~((given >= 0) & (given < np.inf))]).size:
                raise ValueError(f"{self._name} must be finite and at least 0, got {wrong[0]}.")

    def spread(self) -> PyTree:
        def alone(weight: Any) -> Penalty:
            is_traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(weight))
            return dataclasses.replace(self, weight=(jnp if is_traced else np).array(weight, float))

        return jax.tree.map(alone, self.weight, is_leaf=_is_one_array)

    def is_valid(self) -> Array:
        return jnp.all(self.weight >= 0)

    def _require_fit(self, shape: tuple[int, ...], what: str) -> None:
        given = np.shape(self.weight)
        pairs = zip(reversed(given), reversed(shape), strict=False)
        if len(given) > len(shape) or any(a not in (1, b) for a, b in pairs):
            raise ValueError(f"{self._name} has shape {given}, which does not fit {what} {shape}.")

    def _weighed(self, sizes: Array) -> Array:
        return jnp.sum(beside(jnp.asarray(self.weight, sizes.dtype), sizes) * sizes)

    @property
    def _name(self) -> str:
        return f"The weight of {type(self).__name__}"


class L1(_Weighted):
    """`sum(weight * |x|)`, the lasso's penalty.

    Args:
        weight: at least 0. A number, an array that broadcasts to each leaf, or a pytree prefix of
            those. Leaves with None, or that a dictionary leaves out, are not penalised.
    """

    def value(self, x: Array) -> Array:
        return self._weighed(jnp.abs(x))

    def check_shape(self, shape: tuple[int, ...], name: str) -> None:
        self._require_fit(shape, f"{name}, of shape")


class GroupL1(_Weighted):
    """`sum(weight * norm(x, axis))`, the group lasso's penalty, which zeroes whole groups.

    Args:
        weight: as for `L1`, with one entry for each group: it broadcasts to `norm(x, axis)`.
        axis: the axis or axes along which a group lies; by default each row is one. With None,
            each leaf is one group.
    """

    axis: int | tuple[int, ...] | None = eqx.field(static=True, default=-1)

    def value(self, x: Array) -> Array:
        return self._weighed(safe_sqrt(jnp.sum(x * x, self.axis)))

    def group_sum(self, a: Array) -> Array:
        return jnp.sum(a, self.axis, keepdims=True)

    def check_shape(self, shape: tuple[int, ...], name: str) -> None:
        axes = range(len(shape)) if self.axis is None else np.atleast_1d(self.axis).tolist()
        if not all(isinstance(k, int) and -len(shape) <= k < len(shape) for k in axes):
            raise ValueError(f"GroupL1 has axis={self.axis}, but {name} has shape {shape}.")
        groups = np.delete(shape, list(axes)).tolist()
        self._require_fit(tuple(groups), f"the groups of {name}, of shape")


def require_separable(penalty: Penalty, shape: tuple[int, ...]) -> None:
    """Raise if the slope of one group depends on others, which would make its zeros false."""
    if type(penalty) in (L1, GroupL1):
        return

    def known(setting: Any) -> Any:
        return (
            np.ones(setting.shape, setting.dtype)
            if isinstance(setting, jax.core.Tracer)
            else setting
        )

    with jax.ensure_compile_time_eval():
        penalty, rng = jax.tree.map(known, penalty), np.random.default_rng(0)
        x, ranks = (jnp.asarray(rng.normal(size=shape), float) for _ in range(2))
        ranks = jnp.broadcast_to(penalty.group_sum(ranks), shape)
        kept, slope = ranks >= jnp.median(ranks), jax.grad(lambda x: jnp.sum(penalty.value(x)))
        here, there = (jnp.where(kept, slope(a), 0) for a in (x, jnp.where(kept, x, -3 * x)))
        differs = jnp.any(jnp.abs(here - there) > 1e-3 * jnp.abs(here).max())
    # A value that closes over a traced one cannot be checked.
    if not isinstance(differs, jax.core.Tracer) and differs:
        raise ValueError(
            f"{type(penalty).__name__}.value must be a sum over the entries, or over the groups "
            "that its method group_sum names. Move any smooth part into the objective."
        )


def _is_one_array(node: Any) -> bool:
    """Whether this is a nested list of scalars, which a user means as one array."""
    return isinstance(node, list) and all(
        _is_one_array(item) or (eqx.is_array_like(item) and not np.ndim(item)) for item in node
    )
