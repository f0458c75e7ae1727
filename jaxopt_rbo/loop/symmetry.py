"""Whether objectives depend on low-rank factors only through their products."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.layout import Assigned
from jaxopt_rbo.manifolds.low_rank import LowRank
from jaxopt_rbo.programs.cache import call_compiled


def with_symmetry_checked(
    manifolds: Sequence[Assigned],
    points: Sequence[PyTree],
    objectives: Sequence[Callable[..., Any]],
    extras: Callable[[], list[tuple[Any, ...]]],
) -> tuple[Assigned, ...]:
    """The manifolds, on which factors move freely unless every objective shares their symmetry.

    `extras` gives each objective's inputs after the points.
    """
    if not any(isinstance(m, LowRank) for each in manifolds for m in each.manifolds):
        return tuple(manifolds)
    arrays, rest = eqx.partition((manifolds, points, objectives, extras()), eqx.is_array)
    inputs = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    verdicts = call_compiled("symmetry", _are_symmetric, *inputs)
    return tuple(map(as_quotients, manifolds, verdicts, strict=True))


def as_quotients(assigned: Assigned, wanted: Array | bool) -> Assigned:
    return Assigned(
        tuple(
            dataclasses.replace(m, is_quotient=wanted) if isinstance(m, LowRank) else m
            for m in assigned.manifolds
        )
    )


def _are_symmetric(
    manifolds: Sequence[Assigned],
    points: Sequence[PyTree],
    objectives: Sequence[Callable[..., Any]],
    extras: list[tuple[Any, ...]],
) -> list[Array]:
    """For each point, whether other factors with the same products give the same values."""

    def values(points: Sequence[PyTree]) -> Array:
        return jnp.stack([f(*points, *more)[0] for f, more in zip(objectives, extras, strict=True)])

    def is_symmetric(k: int) -> Array:
        leaves, structure = jax.tree.flatten(points[k])
        pairs = zip(manifolds[k].manifolds, leaves, strict=True)
        leaves = [m.equivalent(x) if isinstance(m, LowRank) else x for m, x in pairs]
        there = values([*points[:k], jax.tree.unflatten(structure, leaves), *points[k + 1 :]])
        return jnp.all(jnp.abs(there - here) <= jnp.finfo(here.dtype).eps ** 0.75 * jnp.abs(here))

    here = values(points)
    return [is_symmetric(k) for k in range(len(points))]
