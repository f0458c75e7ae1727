"""Any optax optimiser, on manifolds."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from jaxopt_rbo.descent.flat_rule import ask_rule, is_curved, module_of
from jaxopt_rbo.descent.interface import SelfEvaluating
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import as_real
from jaxopt_rbo.loop.inputs import require_floats
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.layout import Layout, variables_of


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
        frames = {i: (m, m.frame(as_real(leaves[i], label))) for i, (m, label) in curved.items()}
        by_path = {paths[i]: frame for i, (_, frame) in frames.items()}
        if not by_path.keys() & dict(jax.tree.leaves_with_path(updates)).keys():
            raise ValueError("The gradients must have the structure of params.")

        def pull(path: Any, euclidean: Any) -> Any:
            if (frame := by_path.get(path)) is None:
                return euclidean
            return frame.project(
                frame.pull(as_real(euclidean, "A gradient").astype(frame.point.dtype))
            )

        def displace(path: Any, step: Any) -> Any:
            if (frame := by_path.get(path)) is None:
                return step
            return frame.retract(frame.project(step.astype(frame.point.dtype))) - frame.point

        gradients = jax.tree.map_with_path(pull, updates)
        steps, state = ask_rule(self.tx, gradients, state, params, frames, extra_args)
        return jax.tree.map_with_path(displace, steps), state

    def _curved(self, params: PyTree) -> dict[int, tuple[Manifold, str]]:
        """The manifold and the label of each leaf that is not Euclidean, by its index."""
        leaves = jax.tree.leaves(params)
        if not variables_of(params):
            return {}
        layout = Layout.of(params, self.manifold, "params")
        indices = [i for i, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf)]
        rows = zip(indices, layout.manifolds, layout.labels, strict=True)
        return {i: (manifold, label) for i, manifold, label in rows if is_curved(manifold)}
