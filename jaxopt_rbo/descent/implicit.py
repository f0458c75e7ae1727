"""Derivatives of a minimiser and of a minimum, by the implicit function theorem.

Each rule takes a solution that has been found already, and calls itself for the point at which it
works. So its own derivative, and with it every higher one, is right too. A derivative that cannot
be trusted is NaN. That NaN is made inside a linear solve, and only for a right-hand side that is
not zero: a `where` would give zero in reverse mode, and a product would spoil masked lanes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together, run_lanes
from jaxopt_rbo.descent.autodiff import NO_RULE, linearize, value_and_gradient
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import CGFlag, Operator, cg, probe
from jaxopt_rbo.linalg.complex import real_entries
from jaxopt_rbo.linalg.costs import FREE, Cost
from jaxopt_rbo.linalg.curvature import Curvature, Hessian
from jaxopt_rbo.linalg.dense import dot, noise
from jaxopt_rbo.linalg.meshes import symmetric_solve, typed_like, varying_along, varying_axes
from jaxopt_rbo.loop.tracing import full_precision
from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face
from jaxopt_rbo.manifolds.interleaving import Interleaving
from jaxopt_rbo.manifolds.kinks import Contact, Kinks
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves, Packing

Parametric = Callable[[PyTree, Leaves], Array]
"""An objective of (data, x). It must not close over traced values."""


class Found(NamedTuple):
    """A point that a solver returned. Nothing in it carries derivatives."""

    point: Leaves
    manifolds: tuple[Manifold, ...]
    trusted: Array
    is_strict: bool = False
    """Whether the Hessian is already known to be positive definite."""
    packing: Packing | None = None
    """The order of the coordinates, if the packs are not just joined."""
    cost: Cost = FREE
    kinks: Kinks | None = None
    contact: Array | None = None
    """The `Contact` of each entry with those. The rule moves only the entries that have none."""

    @classmethod
    def at(
        cls,
        point: Leaves,
        layout: Layout,
        trusted: Array,
        cost: Cost = FREE,
        contact: Array | None = None,
    ) -> Found:
        is_joined = contact is None and not isinstance(layout.packing, Interleaving)
        packing, manifolds = None if is_joined else layout.packing, _frozen(layout.pack_manifolds)
        arrays, rest = eqx.partition(layout.kinks, eqx.is_array)
        kinks = eqx.combine(jax.lax.stop_gradient(arrays), rest)
        return cls(point, manifolds, trusted, False, packing, cost, kinks, contact)

    def chart(self, x: Leaves) -> Chart:
        chart = Chart.at(self.manifolds, x, jnp.result_type(*x), self.packing)
        if self.kinks is None or self.contact is None:
            return chart
        return Face.around(chart, self.kinks).with_free(self.contact == Contact.NONE)


def on_bounds(x: Leaves, kinks: Kinks | None, contact: Array | None) -> Leaves:
    """x, with each entry that rests on a bound replaced by that, so that the two move together."""
    if kinks is None or contact is None:
        return x
    entries = kinks.packing.to_vector([pack.astype(kinks.low.dtype) for pack in x])
    packs = kinks.packing.from_vector(kinks.on_bounds(entries, contact))
    return [new.astype(old.dtype) for new, old in zip(packs, x, strict=True)]


@eqx.filter_custom_jvp
def minimiser(data: PyTree, found: Found, *, fn: Parametric) -> Leaves:
    """`found.point`, as a function of the data."""
    return found.point


def _as_in_a_run(rule: Callable[..., Any]) -> Callable[..., Any]:
    """JAX calls a rule later, outside the settings under which its run was traced."""

    @functools.wraps(rule)
    def wrapped(primals: Any, tangents: Any, *, fn: Parametric) -> Any:
        with full_precision(), varying_along(varying_axes(primals[1])):
            return rule(primals, tangents, fn=fn)

    return wrapped


@minimiser.def_jvp
@_as_in_a_run
def _minimiser_jvp(primals: Any, tangents: Any, *, fn: Parametric) -> tuple[Leaves, Leaves]:
    data, found = primals
    x = minimiser(data, found, fn=fn)
    chart, _, hessian = linearize(lambda x: (fn(data, x), None), found.chart(x), faced=True)

    def gradient(data: PyTree) -> Leaves:
        return value_and_gradient(lambda x: (fn(data, x), None), x)[1]

    try:
        shift = _along(gradient, data, tangents[0])
    except NO_RULE:
        # Without second derivatives x has none, but the minimum's must still get through.
        return x, _spoiled(x, [None] * len(x), tangents[0], jnp.bool_(False))

    def operator(m: Array) -> Array:
        # The identity on the null space of the projection, which turns as the point moves.
        tangential = chart.project(m)
        return chart.project(hessian(tangential)) + (m - tangential)

    model, is_definite = run_frozen(lambda: _model(hessian, chart, found))[0]
    solve = functools.partial(_solve, hessian, chart.project, model, found, is_definite)
    step = symmetric_solve(operator, -chart.gradient(shift), solve)
    return x, chart.tangent(chart.project(step))


@eqx.filter_custom_jvp
def minimum(data: PyTree, x: Leaves, value: Array, trusted: Array, *, fn: Parametric) -> Array:
    """`value`, as a function of the data, given the differentiable minimiser x.

    Its first derivative needs no Hessian, so it exists also where minimisers are not isolated.
    """
    return value


@minimum.def_jvp
@_as_in_a_run
def _minimum_jvp(primals: Any, tangents: Any, *, fn: Parametric) -> tuple[Array, Array]:
    data, x, value, trusted = primals
    change = _along(lambda data: fn(data, x), data, tangents[0])
    return minimum(*primals, fn=fn), _unless(trusted, change.astype(value.dtype), keep=1)


def run_frozen(
    run: Callable[[], PyTree], together: Together | None = None
) -> tuple[PyTree, list[Array]]:
    """The result of `run()` with no derivatives, and the float values that it closed over.

    With `together`, the lanes of a `vmap` may run in turn.
    """
    traced, shapes, static = eqx.filter_make_jaxpr(run)()
    constants = jax.lax.stop_gradient(list(traced.consts))
    if together is None:
        leaves = jax.core.eval_jaxpr(traced.jaxpr, constants)
    else:
        leaves = run_lanes(traced.jaxpr, constants, together)
    result = eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), leaves), static)
    return result, [a for a in traced.consts if eqx.is_inexact_array(a)]


def independent(tree: PyTree, sources: PyTree, trusted: Array) -> PyTree:
    """`tree`, whose dependence on `sources` was cut. If not `trusted`, that derivative is NaN."""
    sources = [a for a in jax.tree.leaves(sources) if eqx.is_inexact_array(a)]
    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(_independent(floats, sources, trusted), rest) if sources else tree


@eqx.filter_custom_jvp
def _independent(tree: PyTree, sources: list[Array], trusted: Array) -> PyTree:
    return tree


@_independent.def_jvp
def _independent_jvp(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    (tree, _, trusted), (changes, moves, _) = primals, tangents
    return _independent(*primals), _spoiled(tree, changes, moves, trusted)


def _spoiled(tree: PyTree, changes: PyTree, moves: PyTree, trusted: Array) -> PyTree:
    """The changes of a tree, which unless `trusted` are NaN wherever the moves are not zero."""
    # Random weights, so that the entries of a tangent do not cancel.
    reals = map(real_entries, jax.tree.leaves(moves), strict=True)
    sums = [dot(noise(t.size, t.dtype).reshape(t.shape), t) for t in reals]

    def spoil(leaf: Array, change: Array | None) -> Array:
        change = jnp.zeros_like(leaf) if change is None else change
        if not sums:
            return change
        total = sum(typed_like(s.astype(leaf.dtype), leaf) for s in sums)
        total = jnp.broadcast_to(total, leaf.shape)
        return change + _unless(trusted, total, keep=0)

    return jax.tree.map(spoil, tree, changes)


def _frozen(manifolds: tuple[Manifold, ...]) -> tuple[Manifold, ...]:
    """The manifolds; differentiating their settings raises, since the rules hold them still."""
    return _refusing(
        manifolds,
        "A solution cannot be differentiated in the settings of its manifold. If they do not "
        "change the set of points, wrap them in jax.lax.stop_gradient; otherwise move them "
        "into the objective by a change of variables.",
    )


def without_derivatives(
    run: Callable[[], PyTree], message: str, together: Together = Together.ALSO_IF_TINY
) -> PyTree:
    """`run()`; differentiating it raises, where its loops would give a plausible wrong number."""
    result, sources = run_frozen(run, together)
    return independent(result, _refusing(sources, message), jnp.bool_(False))


def _refusing(tree: PyTree, message: str) -> PyTree:
    @jax.custom_jvp
    def identity(arrays: PyTree) -> PyTree:
        return arrays

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(message)

    arrays, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(identity(arrays), rest) if jax.tree.leaves(arrays) else tree


def _along(fn: Callable[[PyTree], PyTree], data: PyTree, tangents: PyTree) -> PyTree:
    """The derivative of `fn` along tangents that are None where the data does not move."""
    moving, fixed = eqx.partition(
        data, jax.tree.map(lambda _, tangent: tangent is not None, data, tangents)
    )
    return jax.jvp(lambda moving: fn(eqx.combine(moving, fixed)), (moving,), (tangents,))[1]


def _unless(trusted: Array, tangent: Array, keep: int) -> Array:
    """`keep * tangent` if trusted; otherwise NaN wherever the tangent is not zero."""

    def solve(_: Any, b: Array) -> Array:
        return jnp.where(trusted | (b == 0), b if keep else jnp.zeros_like(b), jnp.nan)

    return jax.lax.custom_linear_solve(lambda b: b, tangent, solve, symmetric=True)


def _model(hessian: Operator, chart: Chart, found: Found) -> tuple[Curvature, Array]:
    """A preconditioner, and whether the Hessian has passed a probe on the way.

    Where products are dear, a short probe comes first. If it shows a Hessian that is well
    conditioned as it is, no model is built.
    """
    products = Hessian.of(hessian, chart.project, chart.dtype, chart.held)
    model = Curvature.identity(chart.packing.shapes, chart.dtype, cost=found.cost)
    if not model.leaves:
        return model.rebuilt(products)[0], jnp.bool_(False)
    cap = model.price(found.cost)
    pilot = probe(
        functools.partial(cg, hessian, max_steps=cap, project=chart.project), model.factor
    )
    is_easy = (pilot.flag == CGFlag.SOLVED) & (pilot.condition <= cap**2)
    return when(~is_easy, lambda model: model.rebuilt(products)[0], model), is_easy


def _solve(
    hessian: Operator,
    project: Operator,
    model: Curvature,
    found: Found,
    is_definite: Array,
    b: Array,
) -> Array:
    eps = float(jnp.finfo(b.dtype).eps)
    cap = jnp.where(found.trusted, min(50 * b.size + 100, 50_000), 0)
    solve = functools.partial(cg, hessian, project=project, precondition=model.apply)
    result = solve(b, max_steps=cap, rtol=eps**0.75, verify=eps ** (1 / 3), units=model.units())
    ok = found.trusted & (result.flag == CGFlag.SOLVED)
    if not found.is_strict:
        solve = functools.partial(solve, max_steps=jnp.where(is_definite, 0, cap))
        ok &= is_definite | (probe(solve, model.units()).flag == CGFlag.SOLVED)
    return jnp.where(ok, result.x + (b - project(b)), jnp.where(jnp.all(b == 0), 0, jnp.nan))
