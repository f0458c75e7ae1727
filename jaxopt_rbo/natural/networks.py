"""Kronecker-factored natural gradients for neural networks, from gradients alone."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import divide, noise, norm, unfused
from jaxopt_rbo.loop.inputs import as_count, as_setting
from jaxopt_rbo.manifolds.base import is_false
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.composite import Tensor
from jaxopt_rbo.natural.structures import Full, Heisenberg, Structure, check_structure

_DENSE_UP_TO, _RANK = 128, 32
_RATE, _DAMPING, _EAGER_STEPS = 0.1, 0.05, 20


class KroneckerState(NamedTuple):
    steps: Array
    momenta: list[Array]
    factors: list[Factor]


class KroneckerNGD(eqx.Module):
    """See `kronecker_ngd`."""

    learning_rate: Array | optax.Schedule
    weight_decay: Array | None
    momentum: Array
    update_every: Array
    structure: Structure | None = eqx.field(static=True)

    def init(self, params: PyTree) -> KroneckerState:
        leaves = [leaf for leaf in jax.tree.leaves(params) if eqx.is_array_like(leaf)]
        momenta = [jnp.zeros(_matrix_shape(np.shape(a)), _working_dtype(a)) for a in leaves]
        sides = [tuple(self._side(n).identity(n, m.dtype) for n in m.shape) for m in momenta]
        return KroneckerState(jnp.int32(0), momenta, list(map(Tensor, sides)))

    def _side(self, size: int) -> Structure:
        if self.structure is not None or size <= _DENSE_UP_TO:
            return self.structure or Full()
        # Spread out, since neighbouring inputs are often alike, or all unused.
        return Heisenberg(0, np.unique((np.arange(1, _RANK + 1) * 0.618034 % 1 * size).astype(int)))

    def update(
        self, updates: PyTree, state: KroneckerState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, KroneckerState]:
        if self.weight_decay is not None and params is None:
            raise TypeError("Weight decay needs the point: call update(gradients, state, params).")
        leaves, structure = jax.tree.flatten(updates)
        if list(map(np.size, leaves)) != [m.size for m in state.momenta]:
            raise ValueError("The gradients must have the structure of the params given to init.")
        rate = self.learning_rate
        rate = rate(state.steps) if callable(rate) else rate
        directions, state = _directions(self.momentum, self.update_every, leaves, state)

        def finish(direction: Array | None, point: Any = None) -> Array | None:
            if direction is None:
                return None
            if self.weight_decay is not None:
                direction += point * self.weight_decay.astype(direction.dtype)
            return -jnp.asarray(rate, direction.dtype) * direction

        trees = [jax.tree.unflatten(structure, directions)]
        trees += [] if self.weight_decay is None else [params]
        return jax.tree.map(finish, *trees, is_leaf=lambda node: node is None), state


@jax.jit
def _directions(
    momentum: Array, every: Array, leaves: list[Array], state: KroneckerState
) -> tuple[list[Array], KroneckerState]:
    gradients = [
        g.reshape(m.shape).astype(m.dtype) for g, m in zip(leaves, state.momenta, strict=True)
    ]
    factors = jax.lax.cond(
        (state.steps < _EAGER_STEPS) | (state.steps % every == 0),
        lambda: [_learn(k, g, state.steps) for k, g in zip(state.factors, gradients, strict=True)],
        lambda: state.factors,
    )
    momenta = [
        momentum.astype(m.dtype) * m + g for m, g in zip(state.momenta, gradients, strict=True)
    ]
    directions = [
        _unit(k.covariance_times(m.ravel())).reshape(g.shape).astype(g.dtype)
        for k, m, g in zip(factors, momenta, leaves, strict=True)
    ]
    return directions, KroneckerState(optax.safe_increment(state.steps), momenta, factors)


def _learn(factor: Any, gradient: Array, seed: Array) -> Factor:
    """A step towards whitening the gradients. Noise added to them damps as `H + eps I` would."""
    if not gradient.size:
        return factor
    damped = _unit(gradient.ravel()) + _DAMPING**0.5 * noise(gradient.size, gradient.dtype, seed)
    whitened = _unit(factor.apply(unfused(damped)))[None]
    moved = factor.moved(((factor.outer(whitened, whitened) - factor.unit()) * _RATE).clipped())
    # Steps are normalised, so the parts' scales are free, and would otherwise drift.
    return Tensor(tuple(k.scaled(jax.lax.rsqrt(k.variances().mean())) for k in moved.parts))


def _unit(a: Array) -> Array:
    """Scaled to a root mean square of 1."""
    # In this order, since a gradient that has all but underflowed has no finite reciprocal.
    return unfused(divide(a, norm(a))) * a.size**0.5


def _working_dtype(leaf: Any) -> jnp.dtype:
    if not jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating):
        raise TypeError(
            f"params must hold real floats, got {dtype}. Filter them with eqx.is_inexact_array."
        )
    return jnp.promote_types(dtype, jnp.float32)


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A kernel's output channels are its first or its last axis, and longer than its window."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    if shape[0] > shape[-1]:
        return shape[0], math.prod(shape[1:])
    return math.prod(shape[:-1]), shape[-1]


def kronecker_ngd(
    learning_rate: ArrayLike | optax.Schedule,
    *,
    weight_decay: ArrayLike | None = None,
    momentum: ArrayLike = 0.9,
    structure: Structure | None = None,
    update_every: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """A drop-in optimiser for networks: momentum, preconditioned by `K1^T K1 (x) K2^T K2`.

    Each leaf is read as a matrix, and its two factors take natural-gradient steps towards the
    inverse covariance of its gradients (Lin et al., 2021), with no inverse or eigendecomposition.
    The update of every leaf has a root mean square of `learning_rate`. That never shrinks by
    itself, so use a schedule that decays.

    Args:
        learning_rate: a number or a schedule. Start from what suits Adam.
        weight_decay: decoupled, as in `optax.adamw`.
        momentum: the decay of the gradients' running sum.
        structure: that of each factor. By default it is dense up to a side of 128, and has 32 dense
            columns beyond.
        update_every: the steps between updates of the factors, after the first 20.
    """
    check_structure(structure, optional=True)
    if not callable(learning_rate):
        learning_rate = as_setting(learning_rate, "learning_rate", zero_allowed=True)
    decay = (
        None
        if weight_decay is None
        else as_setting(weight_decay, "weight_decay", zero_allowed=True)
    )
    momentum = as_setting(momentum, "momentum", zero_allowed=True)
    if is_false(momentum < 1):
        raise ValueError(f"momentum must be below 1, got {momentum}.")
    every = as_count(update_every, "update_every", least=1)
    return as_transformation(KroneckerNGD(learning_rate, decay, momentum, every, structure))
