"""Any optax optimiser, on manifolds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.flat_rule import ask_rule, module_of
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import as_real
from jaxopt_rbo.loop.inputs import require_floats
from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Packing


def riemannian(
    tx: optax.GradientTransformation, manifold: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Make an optax optimiser respect manifolds. Euclidean gradients go in, as before.

    `tx` sees each Riemannian gradient in orthonormal coordinates, so its clipping and its momentum
    are in the manifold's metric. Its step is retracted, and the update is the displacement, for
    `optax.apply_updates`. So put clipping and schedules inside: a link that rescales the update
    afterwards takes the point off the manifold. Euclidean leaves are left to `tx` alone.

    Weight decay shrinks a point as far as its manifold allows. Other rules that read the
    parameters, such as trust ratios and `optax.lbfgs`, raise a `TypeError`.

    Args:
        tx: an optax optimiser, or one of ours such as `rbo.lbfgs()`.
        manifold: one manifold for every leaf, a pytree prefix of manifolds, or a rule
            `(path, leaf) -> manifold`. Other leaves are on the manifold that their Equinox module
            declares, or else Euclidean.
    """
    check_optimiser(tx, "tx")
    if isinstance(method := module_of(tx), SelfEvaluating):
        return as_transformation(dataclasses.replace(method, manifold=manifold))
    return as_transformation(Riemannian(tx, manifold))


def bare_rule(tx: Any, name: str) -> optax.GradientTransformation:
    """The step rule in `tx`, for a solver that knows the manifold already."""
    check_optimiser(tx, name)
    if isinstance(module := module_of(tx), SelfEvaluating):
        raise TypeError(f"{name} must be a step rule, not a solver that evaluates the objective.")
    return module.tx if isinstance(module, Riemannian) else tx


def check_optimiser(tx: Any, name: str) -> None:
    if not isinstance(tx, optax.GradientTransformation):
        raise TypeError(
            f"{name} must be the result of calling an optimiser, such as optax.adam(1e-2) or "
            f"rbo.lbfgs(); got {tx!r}."
        )


class Riemannian(eqx.Module):
    """See `riemannian`."""

    tx: optax.GradientTransformation
    manifold: PyTree

    def init(self, params: PyTree) -> optax.OptState:
        leaves = jax.tree.leaves(params)
        require_floats(params, "params")
        for index, (manifold, label) in self._curved(params).items():
            manifold.require(as_real(leaves[index], label), label)
        return self.tx.init(params)

    def update(
        self, updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise TypeError(
                "rbo.riemannian needs the point: call update(gradients, state, params)."
            )
        curved = self._curved(params)
        if not curved:
            return ask_rule(self.tx, updates, state, params, {}, extra_args)
        paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
        given = dict(jax.tree.leaves_with_path(updates))
        moving = {
            paths[i]: (m, as_real(leaves[i], label))
            for i, (m, label) in curved.items()
            if paths[i] in given
        }
        if not moving or any(jnp.shape(given[p]) != x.shape for p, (_, x) in moving.items()):
            raise ValueError("The gradients must have the structure and the shapes of params.")
        manifolds, points = zip(*moving.values(), strict=True)
        packing = Packing.of(manifolds, points)
        pairs = zip(packing.for_packs(manifolds), packing.pack(points), strict=True)
        frames = [manifold.frame(pack) for manifold, pack in pairs]

        def on_curved(fn: Callable[[Frame, Array], Array], tree: PyTree) -> PyTree:
            old = dict(jax.tree.leaves_with_path(tree))
            arrays = [as_real(old[p], "A gradient").astype(x.dtype) for p, (_, x) in moving.items()]
            packs = list(map(fn, frames, packing.pack(arrays)))
            new = dict(zip(moving, packing.unpack(packs), strict=True))
            return jax.tree.map_with_path(new.get, tree)

        gradients = on_curved(lambda frame, e: frame.project(frame.pull(e)), updates)
        by_index = {i: manifold for i, (manifold, _) in curved.items()}
        steps, state = ask_rule(self.tx, gradients, state, params, by_index, extra_args)
        moves = on_curved(lambda frame, m: frame.retract(frame.project(m)) - frame.point, steps)
        return moves, state

    def _curved(self, params: PyTree) -> dict[int, tuple[Manifold, str]]:
        """The manifold and the label of each leaf that is not Euclidean, by its index."""
        leaves = jax.tree.leaves(params)
        if not variables_of(params):
            return {}
        layout = Layout.of(params, self.manifold, "params")
        indices = [i for i, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf)]
        rows = zip(indices, layout.manifolds, layout.labels, strict=True)
        return {i: (manifold, label) for i, manifold, label in rows if is_curved(manifold)}
