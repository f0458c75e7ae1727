"""Whether objectives depend on low-rank factors only through their products."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.base import Manifold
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
    if not any(
        isinstance(m, LowRank) and m.is_quotient for each in manifolds for m in each.manifolds
    ):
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

    def is_symmetric(k: int) -> Array:
        leaves, structure = jax.tree.flatten(points[k])

        def values(scale: Array, is_moved: Array) -> Array:
            def probe(manifold: Manifold, x: Array) -> Array:
                if not isinstance(manifold, LowRank):
                    return x
                return scale.astype(x.dtype) * jnp.where(is_moved, manifold.equivalent(x), x)

            changed = list(map(probe, manifolds[k].manifolds, leaves, strict=True))
            inputs = *points[:k], jax.tree.unflatten(structure, changed), *points[k + 1 :]
            return jnp.stack([f(*inputs, *e)[0] for f, e in zip(objectives, extras, strict=True)])

        # Off the start, residuals no longer cancel. Far off, terms show that a tiny start hides.
        probes = np.float32([2, 2, 2**10, 2**10]), np.arange(4) % 2 == 1
        table = jax.lax.map(lambda probe: values(*probe), probes)
        here, there = table[::2], table[1::2]
        agree = jnp.abs(there - here) <= jnp.finfo(here.dtype).eps ** 0.7 * jnp.abs(here)
        return jnp.all(agree[0] & (agree[1] | ~jnp.isfinite(here[1])))

    return [is_symmetric(k) for k in range(len(points))]
