"""Bounds and penalties in a user's optax loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.flat_rule import module_of, no_line_search
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.mean_gradient import MeanGradient
from jaxopt_rbo.descent.trust_region import TrustRegion
from jaxopt_rbo.linalg.dense import as_real
from jaxopt_rbo.loop.nonsmooth import as_nonsmooth, require_within
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face
from jaxopt_rbo.manifolds.kinks import Nonsmooth
from jaxopt_rbo.manifolds.layout import Assigned, Layout, Sealed, variables_of
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.programs.cache import call_compiled


def require_faces(method: SelfEvaluating) -> None:
    if not isinstance(method, LineSearchMethod | TrustRegion):
        raise TypeError(
            "This solver takes neither bounds nor a penalty. rbo.lbfgs(), the other line searches, "
            "rbo.trust_region() and optax's rules do."
        )


class ProjectedState(NamedTuple):
    """The state of `riemannian` for a step rule with bounds or a penalty."""

    inner: optax.OptState
    mean: MeanGradient


class Projected(eqx.Module):
    """The rule sees the shortest subgradient, and its step is cut at the kinks."""

    tx: optax.GradientTransformationExtraArgs
    """What `riemannian` gives without bounds or a penalty."""
    given: Sealed
    """Those two."""

    def init(self, params: PyTree) -> optax.OptState:
        state, method = self.tx.init(params), module_of(self.tx)
        if (bounds := self.given.content[0]) is not None:
            require_within(bounds, params, Layout.of(params, method.manifold, "params"))
        _, _, _, leaves = self._kinked(params)
        if isinstance(method, SelfEvaluating):
            require_faces(method)
            return state
        entries = jnp.zeros(sum(leaf.size for leaf in leaves), jnp.result_type(*leaves))
        return ProjectedState(state, MeanGradient.start(entries))

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if isinstance(module_of(self.tx), SelfEvaluating) or params is None:
            return self.tx.update(
                updates, state, params, nonsmooth=self.given.content, **extra_args
            )
        if "value_fn" in extra_args:
            extra_args["value_fn"] = no_line_search
        paths, *problem = self._kinked(params)

        def picked(tree: PyTree) -> Leaves:
            arrays = dict(jax.tree.leaves_with_path(tree))
            return [arrays[path] for path in paths]

        def replaced(tree: PyTree, arrays: Leaves) -> PyTree:
            return jax.tree.map_with_path(dict(zip(paths, arrays, strict=True)).get, tree)

        face, slopes, mean = call_compiled("facing", _facing, *problem, picked(updates), state.mean)
        steps, inner = self.tx.update(replaced(updates, slopes), state.inner, params, **extra_args)
        moves = call_compiled("cut", _cut, face, picked(steps))
        return replaced(steps, moves), ProjectedState(inner, mean)

    def _kinked(self, params: PyTree) -> tuple[list[Any], Assigned, Nonsmooth, Leaves]:
        """The paths of the leaves that have a bound or a penalty, and all about them."""
        layout = Layout.of(params, module_of(self.tx).manifold, "params")
        bounds, penalty = self.given.content
        given = as_nonsmooth(bounds, penalty, params, layout)
        paths = [p for p, a in jax.tree.leaves_with_path(params) if eqx.is_inexact_array(a)]
        chosen = [k for k in range(len(paths)) if given.concerns(k)] or [0]

        def of(items: Any) -> list[Any]:
            return [items[k] for k in chosen]

        leaves = list(map(as_real, of(variables_of(params)), of(layout.labels), strict=True))
        given = Nonsmooth(of(given.lows), of(given.highs), tuple(of(given.penalties)))
        return of(paths), Assigned(tuple(of(layout.manifolds))), given, leaves


def _facing(
    manifolds: Assigned, given: Nonsmooth, x: Leaves, euclidean: Leaves, mean: MeanGradient
) -> tuple[Face, Leaves, MeanGradient]:
    layout = Layout.of(x, manifolds, "params", packed=True)
    x, dtype = layout.pack(x), mean.mean.dtype
    chart = layout.with_kinks(given, x, dtype).chart(x, dtype)
    assert isinstance(chart, Face)
    slopes = chart.flatten(layout.pack(euclidean)) + chart.slope
    face, gradient, mean = mean.facing(chart, Chart.project(chart, slopes))
    return face, layout.packing.unpack(face.parts(gradient)), mean


def _cut(face: Face, steps: Leaves) -> Leaves:
    step = face.flatten(face.packing.pack(steps))
    return face.packing.unpack(face.displacement(face.move(step)))
