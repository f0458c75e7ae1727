"""Any optax optimiser, on manifolds."""

import contextlib
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.flat_rule import ask_rule, module_of
from jaxopt_rbo.descent.projected import Projected
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.linalg.dense import is_half, norm, widened
from jaxopt_rbo.linalg.meshes import in_automatic_axes, in_turn, spec_of
from jaxopt_rbo.loop.inputs import require_floats
from jaxopt_rbo.loop.symmetry import as_quotients
from jaxopt_rbo.manifolds.base import ROUGH_TOLERANCE, Frame, Manifold, is_false, roughly
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, Sealed, variables_of
from jaxopt_rbo.manifolds.packing import Packing
from jaxopt_rbo.manifolds.real_form import RealForm, conjugated
from jaxopt_rbo.programs.cache import call_compiled

_PASSING_WRAPPERS = "._accumulation", "._combining", "._conditionality", "._inject", "._masking"
"""The modules of optax whose wrappers pass an update on as it is, or as zeros."""


def riemannian(
    tx: optax.GradientTransformation,
    manifold: PyTree = None,
    *,
    bounds: Any = None,
    penalty: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Make an optax optimiser respect manifolds. Euclidean gradients go in, as before.

    `tx` sees each Riemannian gradient in orthonormal coordinates, so its clipping and its momentum
    are in the manifold's metric. Its step is retracted, and the update is the displacement, for
    `optax.apply_updates`. So put clipping and schedules inside. Euclidean leaves are left to `tx`.

    Pass complex gradients as `jax.grad` gives them: they are conjugated here, for every leaf.

    A weight that has drifted slightly off its manifold is brought back. One that is far off raises,
    or under `jit` gets an update of NaN. Weights in half precision are stepped in float32.

    Weight decay shrinks a point as far as its manifold allows. Other rules that read the
    parameters, such as trust ratios and `optax.lbfgs`, raise a `TypeError`.

    Args:
        tx: an optax optimiser, or one of ours such as `rbo.lbfgs()`.
        manifold: one manifold for every leaf, a pytree prefix of manifolds, or a rule
            `(path, leaf) -> manifold`. Other leaves are on the manifold that their Equinox module
            declares, or else Euclidean.
        bounds: as for `rbo.minimize`. Each step is cut at them.
        penalty: as for `rbo.minimize`. Leave it out of the loss that you differentiate.
    """
    check_optimiser(tx, "tx")
    if any(map(eqx.is_array, jax.tree.leaves(manifold))):
        manifold = Sealed(manifold)
    if isinstance(method := module_of(tx), SelfEvaluating):
        tx = as_transformation(dataclasses.replace(method, manifold=manifold))
    else:
        tx = as_transformation(Riemannian(tx, manifold))
    if bounds is None and penalty is None:
        return tx
    return as_transformation(Projected(tx, Sealed((bounds, penalty))))


def bare_rule(tx: Any, name: str) -> optax.GradientTransformation:
    """The step rule in `tx`, for a solver that knows the manifold already."""
    check_optimiser(tx, name)
    if isinstance(module := module_of(tx), SelfEvaluating):
        raise TypeError(f"{name} must be a step rule, not a solver that evaluates the objective.")
    if isinstance(module, Projected):
        raise TypeError(f"{name} cannot have bounds or a penalty. Give them to rbo.Bilevel.")
    return module.tx if isinstance(module, Riemannian) else tx


def check_optimiser(tx: Any, name: str) -> None:
    if not isinstance(tx, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(
            f"{name} must be the result of calling an optimiser, such as optax.adam(1e-2) or "
            f"rbo.lbfgs(); got {tx!r}."
        )


class HalfState(NamedTuple):
    """The state of `riemannian` if some weights on a manifold have half precision.

    Attributes:
        inner: the state of the optimiser, which sees those weights in float32.
        residuals: what rounding has left out of each. Without these, small steps would be lost.
    """

    inner: optax.OptState
    residuals: list[Array]


class Riemannian(eqx.Module):
    """See `riemannian`."""

    tx: optax.GradientTransformation
    manifold: PyTree

    def init(self, params: PyTree) -> optax.OptState:
        require_floats(params, "params")
        params, _, manifolds, labels = self._curved(params)
        (leaves, structure), residuals = jax.tree.flatten(params), []
        if manifolds:
            _refuse_wrappers(params)
        for i, manifold in manifolds.items():
            x = widened(leaves[i], labels[i])
            if is_half(leaves[i]):
                leaves[i] = _mended(manifold, x)
                residuals.append(leaves[i] - x)
            _require(manifold, widened(leaves[i], labels[i]), labels[i])
        state = self.tx.init(jax.tree.unflatten(structure, leaves))
        return HalfState(state, residuals) if residuals else state

    def update(
        self, updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise TypeError(
                "rbo.riemannian needs the point: call update(gradients, state, params)."
            )
        params, form, manifolds, labels = self._curved(params)
        updates = form.encode(conjugated(updates))
        if not manifolds:
            return ask_rule(self.tx, updates, state, params, {}, extra_args)
        job = self.tx, manifolds, updates, state, params, extra_args
        # A Python number that changes at each step must not compile a program at each.
        arrays = jax.tree.leaves((updates, state, extra_args))
        if all(eqx.is_array(a) and not isinstance(a, jax.core.Tracer) for a in arrays):
            moves, state, is_near = call_compiled(
                "riemannian", _step_on_mesh, *job, quick_to_trace=True
            )
        else:
            moves, state, is_near = _step_on_mesh(*job)
        if is_false(is_near):
            _report_drift(manifolds, labels, jax.tree.leaves(params))
        return form.decode(moves), state

    def _curved(
        self, params: PyTree
    ) -> tuple[PyTree, RealForm, dict[int, Manifold], dict[int, str]]:
        """The point in real form, the way back, and each curved leaf's manifold and label by index.

        Complex Euclidean leaves stay complex, as optax has them.
        """
        if not variables_of(params):
            return params, RealForm(), {}, {}
        layout = Layout.of(params, self.manifold, "params")
        form = RealForm.of(params, layout).only_curved(layout)
        # No objective is at hand to show that factors share a symmetry.
        params, spaces = form.encode(params), as_quotients(form.manifolds(layout), False).manifolds
        indices = [
            i for i, leaf in enumerate(jax.tree.leaves(params)) if eqx.is_inexact_array(leaf)
        ]
        manifolds = {i: m for i, m in zip(indices, spaces, strict=True) if is_curved(m)}
        return params, form, manifolds, dict(zip(indices, form.kept(layout.labels), strict=True))


def _step_on_mesh(*job: Any) -> tuple[PyTree, optax.OptState, Array]:
    _, _, updates, state, params, _ = job

    def specs(result: PyTree) -> PyTree:
        known = dict(jax.tree.leaves_with_path((updates, state)))
        known |= dict(jax.tree.leaves_with_path((params,)))
        return jax.tree.map_with_path(
            lambda path, _: spec_of(known[path]) if path in known else PartitionSpec(), result
        )

    return in_automatic_axes(_step, job, specs)


def _step(
    tx: optax.GradientTransformation,
    manifolds: dict[int, Manifold],
    updates: PyTree,
    state: optax.OptState,
    params: PyTree,
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState, Array]:
    """The displacements, the state, and whether every weight was near its manifold."""
    paths, stored = zip(*jax.tree.leaves_with_path(params), strict=True)
    leaves = [widened(a, "params") if i in manifolds else a for i, a in enumerate(stored)]
    halves, residuals = [i for i in manifolds if is_half(stored[i])], {}
    if bool(halves) != isinstance(state, HalfState):
        raise TypeError("The weights on manifolds must keep the precision that they had at init.")
    if halves:
        state, residuals = state.inner, dict(zip(halves, state.residuals, strict=True))
    for i, residual in residuals.items():
        leaves[i] += residual

    given = dict(jax.tree.leaves_with_path(updates))
    moving = [i for i in manifolds if paths[i] in given]
    if not moving or any(jnp.shape(given[paths[i]]) != leaves[i].shape for i in moving):
        raise ValueError(
            "The gradients must have the structure and the shapes of params. For dpsgd, put "
            "optax.contrib.differentially_private_aggregate before rbo.riemannian in a chain."
        )
    spaces, points = [manifolds[i] for i in moving], [leaves[i] for i in moving]
    packing = Packing.of(spaces, points)
    pairs = zip(packing.for_packs(spaces), packing.pack(points), strict=True)
    frames = [manifold.frame(pack) for manifold, pack in pairs]

    def packs_of(tree: PyTree) -> list[Array]:
        arrays = dict(jax.tree.leaves_with_path(tree))
        return packing.pack(
            [widened(arrays[paths[i]], "A gradient").astype(leaves[i].dtype) for i in moving]
        )

    def replaced(tree: PyTree, arrays: Iterable[Array]) -> PyTree:
        by_path = dict(zip((paths[i] for i in moving), arrays, strict=True))
        return jax.tree.map_with_path(by_path.get, tree)

    def pull(manifold: Manifold, frame: Frame, euclidean: Array) -> tuple[Array, Array]:
        with roughly():
            return frame.project(frame.pull(euclidean)), jnp.all(manifold.contains(frame.point))

    def displacement(frame: Frame, m: Array, is_near: Array) -> Array:
        # A retraction also takes a point that is slightly off its manifold back to it.
        return jnp.where(is_near, frame.retract(frame.project(m)) - frame.point, jnp.nan)

    pulled = in_turn(pull, packing.for_packs(spaces), frames, packs_of(updates))
    slopes, near = zip(*pulled, strict=True)
    gradients = replaced(updates, packing.unpack(slopes))
    point = jax.tree.unflatten(jax.tree.structure(params), leaves)
    steps, state = ask_rule(tx, gradients, state, point, manifolds, extra_args)
    packs = in_turn(displacement, frames, packs_of(steps), near)
    moves = dict(zip(moving, packing.unpack(packs), strict=True))
    for i in residuals.keys() & moves.keys():
        moves[i], residuals[i] = _rounded(stored[i], residuals[i] + moves[i])
    state = HalfState(state, list(residuals.values())) if halves else state
    return replaced(steps, moves.values()), state, jnp.stack(near).all()


def _rounded(weight: Array, move: Array) -> tuple[Array, Array]:
    """An update in the weight's half precision, and what adding it leaves of the move."""
    info, start = jnp.finfo(weight.dtype), weight.astype(move.dtype)
    # XLA may skip the rounding of a plain cast.
    rounded = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=info.nmant)
    update = rounded(move).astype(weight.dtype)
    return update, move - (rounded(start + update.astype(move.dtype)) - start)


def _mended(manifold: Manifold, x: Array) -> Array:
    """The point that x is a rounding of; x itself if there is none."""

    def mend(x: Array) -> Array:
        point = manifold.retract(x, jnp.zeros_like(x))
        with contextlib.suppress(NotImplementedError):
            # Rounding can also leave a matrix indefinite, which no retraction mends.
            point = manifold.nearest(x) if is_false(manifold.contains(point).all()) else point
        return jnp.where(norm(point - x) <= ROUGH_TOLERANCE * norm(x), point, x)

    return in_automatic_axes(mend, (x,), lambda _: spec_of(x))


def _require(manifold: Manifold, x: Array, label: str) -> None:
    def is_near(x: Array) -> Array:
        with roughly():
            return jnp.all(manifold.contains(x))

    if is_false(in_automatic_axes(is_near, (x,), lambda _: PartitionSpec())):
        manifold.require(jax.device_get(x), label)


def _report_drift(manifolds: dict[int, Manifold], labels: dict[int, str], leaves: Any) -> None:
    """Raise for a finite weight that is far off its manifold. NaN passes, as it does in optax."""
    try:
        for i, manifold in manifolds.items():
            if jnp.isfinite(leaves[i]).all():
                _require(manifold, widened(leaves[i], labels[i]), labels[i])
    except ValueError as error:
        error.add_note("If a link after rbo.riemannian changes the updates, move it inside.")
        raise


def _refuse_wrappers(params: PyTree) -> None:
    """Raise if the caller is an optax wrapper that averages or rescales the updates."""
    culprits = ["lookahead"] * isinstance(params, optax.LookaheadParams)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("jaxopt_rbo.", "equinox.", "optax.")):
            break
        if module.startswith("optax.") and not module.endswith(_PASSING_WRAPPERS):
            culprits.append(frame.f_code.co_qualname.partition(".")[0])
    if culprits:
        raise TypeError(
            f"{culprits[0]} changes the updates of rbo.riemannian as if space were flat, which "
            "takes weights off their manifold. Keep it to the other leaves with optax.partition."
        )
