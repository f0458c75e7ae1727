"""Convergence at a kink of F, where an entry of y meets a bound or a zero.

No gradient vanishes there, but a convex combination of those on its two sides does. L-BFGS closes
in on such a point from both sides, so its own trials supply them (Lewis and Overton, 2013).
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.hypergradient import Cache, RefinedHypergradient
from jaxopt_rbo.bilevel.newton import Accuracy
from jaxopt_rbo.bilevel.upper_verdict import UpperVerdict
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import relative_size
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.linalg.branching import fori_loop, select, when
from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, norm, scramble
from jaxopt_rbo.loop.status import Status, first_status, is_any
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Contact

_MOST_TRIALS = 24


class Bundle(NamedTuple):
    """A ring of the latest evaluations."""

    points: Array
    gradients: Array
    pieces: Array
    """A hash of the contacts of y, which names the smooth piece of F."""
    pushed: Array
    sizes: Array
    """The greatest magnitude that each entry of x has had."""
    at_kink: Array
    """Whether the run has converged on one."""
    least: Array
    """The norm of the convex combination there."""


class PiecewiseHypergradient(RefinedHypergradient):
    """For a lower level with bounds or a penalty."""

    def empty_cache(self) -> Cache:
        sizes = self.oracles.x_chart(self.oracles.start[0]).magnitudes()
        rows = jnp.zeros((min(2 * sizes.size + 6, _MOST_TRIALS), sizes.size), self.dtype)
        pieces, zero = jnp.zeros(len(rows), jnp.uint32), jnp.zeros((), self.dtype)
        bundle = Bundle(rows, rows, pieces, jnp.int32(0), sizes, jnp.bool_(False), zero)
        return super().empty_cache()._replace(bundle=bundle)

    def accuracy(self, state: State, step: Array) -> Accuracy:
        # Short steps follow a kink, along which F changes far less than its gradients suggest.
        usual, wanted = super().accuracy(state, step), self.precision.step**0.5
        is_short = relative_size(step, state.cache.bundle.sizes, state.gradient) <= 10 * wanted
        is_short &= (state.steps > 0) & (state.task != Task.FINISH)
        return usual._replace(
            relative=jnp.where(is_short, jnp.minimum(wanted, usual.relative), usual.relative),
            plausible=jnp.where(is_short, jnp.inf, usual.plausible),
        )

    def evaluate(self, state: State, step: Array) -> tuple[Chart, Evaluation, State]:
        x, there, state = super().evaluate(state, step)
        bundle, found = state.cache.bundle, there.inner
        slot = bundle.pushed % len(bundle.points)
        longer = bundle._replace(
            points=bundle.points.at[slot].set(x.flatten(x.point)),
            gradients=bundle.gradients.at[slot].set(found.full_gradient),
            pieces=bundle.pieces.at[slot].set(_piece(found.y)),
            pushed=bundle.pushed + 1,
        )
        bundle = select(found.ok & jnp.isfinite(norm(found.gradient)), longer, bundle)
        return x, there, state._replace(cache=state.cache._replace(bundle=bundle))

    def confirm(self, before: State, state: State) -> State:
        bundle, x, precision = state.cache.bundle, state.x, self.precision
        sizes = jnp.maximum(bundle.sizes, x.magnitudes())
        weights = jnp.abs(bundle.gradients) + jnp.abs(state.gradient)[None]
        gaps = jnp.sum(weights * jnp.abs(bundle.points - x.flatten(x.point)[None]), 1)
        near = gaps <= precision.step * matmul(weights, sizes)
        near &= jnp.arange(len(near), dtype=jnp.int32) < bundle.pushed

        # Without a tol, each entry is measured beside its own size.
        units = jnp.ones_like(sizes) if state.model is None else jnp.where(sizes > 0, sizes, 1)
        rows = jnp.where(near[:, None], bundle.gradients, 0)
        inside = units if x.contact is None else jnp.where(x.contact == Contact.NONE, units, 0)
        shares = _shortest_combination(rows * inside[None], near)
        least = x.facing(Chart.project(x, matmul(shares, rows)))[1]
        longest = jnp.linalg.norm(rows * inside[None], axis=1).max()
        # A run that can get no further has tried the direction that is left, and gained nothing.
        share = jnp.where(state.is_stuck, precision.step**0.25, precision.step**0.5)
        vanishes = norm(units * least) <= (state.tol if state.model is None else share * longest)

        is_kink = jnp.any(near & (bundle.pieces != _piece(state.here.inner.y)))
        ends = Status.RUNNING, Status.CONVERGED, Status.STALLED, Status.PRECISION_LIMIT
        at_kink = is_kink & vanishes & state.here.inner.ok & is_any(state.status, *ends)
        bundle = bundle._replace(sizes=sizes, at_kink=at_kink, least=norm(least))
        state = state._replace(
            status=first_status((at_kink, Status.CONVERGED), otherwise=state.status),
            cache=state.cache._replace(bundle=bundle),
        )
        return super().confirm(before, state)


class PiecewiseVerdict(UpperVerdict):
    """It leaves a kink alone, since differences across one say nothing about curvature."""

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        review = functools.partial(super().review, solver, oracle)
        return when(~state.cache.bundle.at_kink, review, state)


def _piece(y: Chart) -> Array:
    assert y.contact is not None
    places = 4 * jnp.arange(y.contact.size, dtype=jnp.uint32)
    return scramble(places + y.contact.astype(jnp.uint32)).sum(dtype=jnp.uint32)


def _shortest_combination(rows: Array, allowed: Array) -> Array:
    """Convex weights for the allowed rows, by Wolfe's method for the nearest point (1976)."""
    rows = divide(rows, jnp.abs(rows).max())
    gram = matmul(rows, rows.T)
    shift = 8 * float(jnp.finfo(rows.dtype).eps) * jnp.trace(gram) * eye_like(gram)

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shares, is_least = carry
        best = jnp.argmin(jnp.where(allowed, matmul(gram, shares), jnp.inf))
        used = (shares > 0) | (is_least & (jnp.arange(len(rows)) == best))
        system = jnp.where(used[:, None] & used[None], gram + 1 + shift, eye_like(gram))
        target = jnp.linalg.solve(system, used.astype(rows.dtype))
        target /= target.sum()
        room = jnp.where(target < 0, shares / (shares - target), 1)
        moved = jnp.where(
            (target < 0) & (room == room.min()), 0, shares + room.min() * (target - shares)
        )
        return jnp.where(jnp.isfinite(moved).all(), moved, shares), room.min() == 1

    start = (jnp.arange(len(rows)) == jnp.argmax(allowed)).astype(rows.dtype)
    return fori_loop(0, 2 * min(rows.shape) + 2, step, (start, jnp.bool_(True)))[0]
