"""Kronecker-factored natural gradients for neural networks, from gradients alone."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.branching import cond
from jaxopt_rbo.linalg.dense import divide, matmul, noise, norm, unfused
from jaxopt_rbo.linalg.meshes import in_automatic_axes, spec_of
from jaxopt_rbo.loop.inputs import as_count, as_setting
from jaxopt_rbo.loop.saving import with_modules, without_modules
from jaxopt_rbo.manifolds.base import is_false
from jaxopt_rbo.natural.groups.arrow import Arrow
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.composite import Tensor
from jaxopt_rbo.natural.structures import Full, Heisenberg, Structure, check_structure

_DENSE_UP_TO, _RANK = 128, 32
_RATE, _DAMPING, _EAGER_STEPS = 0.1, 0.05, 20


class KroneckerState(NamedTuple):
    steps: Array
    momenta: list[Array]
    factors: list[Any]


class KroneckerNGD(eqx.Module):
    """See `kronecker_ngd`."""

    learning_rate: Array | optax.Schedule
    weight_decay: Array | None
    momentum: Array
    update_every: Array
    structure: Structure | None = eqx.field(static=True)

    def init(self, params: PyTree) -> KroneckerState:
        leaves = [leaf for leaf in jax.tree.leaves(params) if eqx.is_array_like(leaf)]

        def fresh(leaves: list[Any]) -> tuple[list[Array], list[Tensor]]:
            # Like the weights, so that they are sharded alike.
            momenta = [_as_matrix(jnp.zeros_like(a, _working_dtype(a))) for a in leaves]
            return momenta, self._identities(momenta)

        specs = list(map(_matrix_spec, leaves))
        momenta, factors = in_automatic_axes(
            fresh,
            (leaves,),
            lambda result: (specs, list(map(_factor_specs, result[1], specs, strict=True))),
        )
        return KroneckerState(jnp.int32(0), momenta, without_modules(factors))

    def _identities(self, momenta: list[Array]) -> list[Tensor]:
        return [Tensor(tuple(self._side(n).identity(n, m.dtype) for n in m.shape)) for m in momenta]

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
        factors = with_modules(
            state.factors, jax.eval_shape(lambda: self._identities(state.momenta))
        )
        specs = jax.tree.map(spec_of, (leaves, state.momenta))
        directions, momenta, factors = in_automatic_axes(
            _directions,
            (self.momentum, self.update_every, leaves, state._replace(factors=factors)),
            lambda _: (*specs, jax.tree.map(spec_of, factors)),
        )
        state = KroneckerState(optax.safe_increment(state.steps), momenta, without_modules(factors))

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
) -> tuple[list[Array], list[Array], list[Tensor]]:
    gradients = [
        g.reshape(m.shape).astype(m.dtype) for g, m in zip(leaves, state.momenta, strict=True)
    ]
    factors = cond(
        (state.steps < _EAGER_STEPS) | (state.steps % every == 0),
        lambda: [_learn(k, g, state.steps) for k, g in zip(state.factors, gradients, strict=True)],
        lambda: state.factors,
    )
    momenta = [
        momentum.astype(m.dtype) * m + g for m, g in zip(state.momenta, gradients, strict=True)
    ]
    directions = [
        _unit(_preconditioned(k, m)).reshape(g.shape).astype(g.dtype)
        for k, m, g in zip(factors, momenta, leaves, strict=True)
    ]
    return directions, momenta, factors


def _preconditioned(factor: Tensor, matrix: Array) -> Array:
    """`K1^T K1 matrix K2^T K2`. A wide leaf is never transposed, which costs more than the rest."""
    left, right = factor.parts
    if isinstance(right, Arrow):
        diagonal, a, b = map(unfused, right.covariance_terms())
        matrix = matrix * diagonal[None] + unfused(matmul(matmul(matrix, unfused(a.T)), b))
    else:
        matrix = right.covariance_times(matrix)
    if not isinstance(left, Arrow):
        return left.covariance_times(matrix.T).T
    diagonal, a, b = map(unfused, left.covariance_terms())
    return diagonal[:, None] * matrix + unfused(matmul(unfused(b.T), matmul(a, matrix)))


def _learn(factor: Tensor, gradient: Array, seed: Array) -> Tensor:
    """A step towards whitening the gradients. Noise added to them damps as `H + eps I` would."""
    if not gradient.size:
        return factor
    dither = noise(gradient.size, gradient.dtype, seed).reshape(gradient.shape)
    whitened = _unit(factor.apply_to_matrix(unfused(_unit(gradient) + _DAMPING**0.5 * dither)))
    step = factor.outer_of_matrices(whitened, whitened) - factor.unit()
    moved = factor.moved((step * _RATE).clipped())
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


def _as_matrix(a: Array) -> Array:
    rows = _row_axes(a.shape)
    return a.reshape(math.prod(a.shape[:rows]), math.prod(a.shape[rows:]))


def _row_axes(shape: tuple[int, ...]) -> int:
    """A kernel's output channels are its first or its last axis, and longer than its window."""
    return 0 if len(shape) < 2 else 1 if shape[0] > shape[-1] else len(shape) - 1


def _matrix_spec(leaf: Any) -> PartitionSpec:
    """A side of the matrix is sharded as the first of its axes is."""
    spec, rows = (*spec_of(leaf), None), _row_axes(np.shape(leaf))
    return PartitionSpec(spec[0] if rows else None, spec[rows])


def _factor_specs(factor: Tensor, spec: PartitionSpec) -> PyTree:
    """A factor of a few dense rows is sharded as its side of the matrix is; a dense one is not."""

    def side(part: Factor, names: Any) -> PyTree:
        whole = jax.tree.map(lambda _: PartitionSpec(), part)
        if not isinstance(part, Arrow):
            return whole
        long = PartitionSpec(None, names)
        return dataclasses.replace(whole, rows=long, columns=long, middle=PartitionSpec(names))

    return Tensor(tuple(map(side, factor.parts, spec, strict=True)))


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
