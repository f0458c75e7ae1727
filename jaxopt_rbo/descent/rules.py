"""First-order step rules, as optax transformations whose settings are pytree leaves."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import norm


def as_transformation(rule: Any) -> optax.GradientTransformationExtraArgs:
    """A module's bound methods are pytrees, so a new setting neither recompiles nor stops vmap."""
    return optax.GradientTransformationExtraArgs(rule.init, rule.update)


class FixedStep(eqx.Module):
    """Step `-learning_rate * G`. A schedule reads the `outer_step` keyword."""

    learning_rate: Array | optax.Schedule

    def init(self, params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()

    def update(
        self, updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        rate = self.learning_rate
        rate = rate(extra["outer_step"]) if callable(rate) else rate
        return jax.tree.map(lambda g: -jnp.asarray(rate, g.dtype) * g, updates), state


class AdaNormState(NamedTuple):
    accumulated: Array
    """The root of the sum of the squared gradient norms so far."""


class AdaNorm(eqx.Module):
    """First `s^2 += |G|^2`, then step `-G / s`, from `s = initial`. No step is longer than 1."""

    initial: Array

    def init(self, params: PyTree) -> AdaNormState:
        return AdaNormState(jnp.zeros((), jnp.result_type(*jax.tree.leaves(params))))

    def update(
        self, updates: PyTree, state: AdaNormState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AdaNormState]:
        length = norm(jnp.stack([norm(g) for g in jax.tree.leaves(updates)]))
        accumulated = jnp.hypot(state.accumulated, length)
        scale = jnp.hypot(accumulated, self.initial.astype(accumulated.dtype))
        steps = jax.tree.map(lambda g: -g / scale.astype(g.dtype), updates)
        return steps, AdaNormState(accumulated)
