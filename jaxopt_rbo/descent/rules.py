"""First-order step rules, as optax transformations whose settings are pytree leaves."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from jaxopt_rbo.descent.flat_rule import CurvedPoint, located
from jaxopt_rbo.linalg.complex import real_entries
from jaxopt_rbo.linalg.dense import divide, norm, safe_sqrt
from jaxopt_rbo.linalg.meshes import in_automatic_axes, varied, varying_along, varying_axes
from jaxopt_rbo.loop.saving import unshared
from jaxopt_rbo.loop.solution import SolverState
from jaxopt_rbo.manifolds.layout import variables_of


def as_transformation(rule: Any) -> optax.GradientTransformationExtraArgs:
    """A module's bound methods are pytrees, so a new setting neither recompiles nor stops vmap."""
    # A solver's own `init` belongs to the protocol of `rbo.core`.
    names = ("optax_init", "optax_update") if hasattr(rule, "optax_init") else ("init", "update")
    return optax.GradientTransformationExtraArgs(*(_Bound(rule, name) for name in names))


class _Bound(eqx.Module):
    """A method that hashes by identity, as a function does, so that `jax.jit` can take it."""

    owner: Any
    name: str = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 2 and _are_swapped(*args[:3]):
            raise TypeError("state and params are swapped: call update(updates, state, params).")
        result = getattr(self.owner, self.name)(*args, **kwargs)
        if self.name.endswith("update"):
            return result
        with varying_along(varying_axes((args, kwargs))):
            return varied(unshared(result, self.owner, args, kwargs))

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


def _are_swapped(updates: PyTree, state: PyTree, params: PyTree) -> bool:
    """Whether the point is a state, or the state looks like the updates and the point does not."""
    if isinstance(params, SolverState):
        return not isinstance(state, SolverState)
    if updates is None or params is None or type(params) is type(updates):
        return False
    forms = [
        (jax.tree.structure(t), list(map(jnp.shape, variables_of(t)))) for t in (updates, state)
    ]
    return isinstance(params, tuple) and forms[0] == forms[1]


class FixedStep(eqx.Module):
    """Step `-learning_rate * G`. A schedule reads the `outer_step` keyword."""

    learning_rate: Array | optax.Schedule

    keeps_direction = True

    def init(self, params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()

    def update(
        self, updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        rate = self.learning_rate
        rate = rate(extra["outer_step"]) if callable(rate) else rate
        return jax.tree.map(lambda g: -jnp.asarray(rate, g.dtype) * g, updates), state


class PowerSchedule(eqx.Module):
    """`initial * (1 + step / delay) ** power`."""

    initial: Array
    delay: Array
    power: float

    def __call__(self, step: Array) -> Array:
        return self.initial * (1 + step.astype(self.delay.dtype) / self.delay) ** self.power


class AdaNormState(NamedTuple):
    accumulated: Array
    """The root of the sum of the squared gradient norms so far."""


class AdaNorm(eqx.Module):
    """First `s^2 += |G|^2`, then step `-G / s`, from `s = initial`. No step is longer than 1."""

    initial: Array

    keeps_direction = True

    def init(self, params: PyTree) -> AdaNormState:
        return AdaNormState(_zero_for(params))

    def update(
        self, updates: PyTree, state: AdaNormState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AdaNormState]:
        accumulated = jnp.hypot(state.accumulated, _length(updates))
        scale = jnp.hypot(accumulated, self.initial.astype(accumulated.dtype))
        steps = jax.tree.map(lambda g: -g / scale.astype(g.dtype), updates)
        return steps, AdaNormState(accumulated)


class DistanceState(NamedTuple):
    accumulated: Array
    """The root of the sum of the squared gradient norms so far."""
    start: PyTree
    farthest: Array


class DistanceOverGradients(eqx.Module):
    """See `rbo.dog`."""

    initial: Array

    def init(self, params: PyTree) -> DistanceState:
        start = jax.tree.map(jnp.copy, eqx.filter(params, eqx.is_array_like))
        return DistanceState(_zero_for(start), start, _zero_for(start))

    def update(
        self, updates: PyTree, state: DistanceState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, DistanceState]:
        if params is None:
            raise TypeError("rbo.dog needs the point: call update(gradients, state, params).")
        points = [p for p in located(params) if not (callable(p) or isinstance(p, str))]
        gaps, extents = zip(
            *map(_way, points, jax.tree.leaves(state.start), strict=True), strict=True
        )
        dtype = state.farthest.dtype
        first = self.initial.astype(dtype) * (1 + _length(extents).astype(dtype))
        least = jnp.where(state.farthest > 0, state.farthest, first)
        farthest = jnp.maximum(least, safe_sqrt(jnp.stack(gaps, dtype=dtype).sum()))
        accumulated = jnp.hypot(state.accumulated, _length(updates).astype(dtype))
        steps = jax.tree.map(lambda g: -divide(farthest, accumulated).astype(g.dtype) * g, updates)
        return steps, DistanceState(accumulated, state.start, farthest)


def _way(point: Array | CurvedPoint, start: Array) -> tuple[Array, Array]:
    """The squared distance from the start, and coordinates as large as the point."""
    if isinstance(point, CurvedPoint):
        return point.manifold.squared_gap(start, point.point).sum(), point.extent()
    return jnp.sum(real_entries(point - start) ** 2), point


def _zero_for(params: PyTree) -> Array:
    return jnp.zeros((), jnp.finfo(jnp.result_type(jnp.float32, *variables_of(params))).dtype)


def _length(tree: PyTree) -> Array:
    if tree is None:
        raise TypeError("This rule takes gradients: call update(gradients, state, params).")

    def length(leaves: list[Array]) -> Array:
        # Leaf by leaf, since joining sharded leaves would gather them.
        dtype = jnp.result_type(jnp.float32, *{jnp.result_type(leaf) for leaf in leaves})
        return norm(jnp.stack([norm(jnp.asarray(leaf, dtype)) for leaf in leaves]))

    return in_automatic_axes(
        length,
        ([*map(real_entries, jax.tree.leaves(tree), strict=True)],),
        lambda _: PartitionSpec(),
    )
