"""The oracle of a bilevel problem: F and its gradient, from inexact inner solves."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.hessian_solver import Preconditioner, UserPreconditioner, Work
from jaxopt_rbo.bilevel.newton import (
    CAREFUL,
    CERTIFY,
    FINISH,
    LOOSE,
    MAX_PASSES,
    Accuracy,
    Estimate,
    Newton,
)
from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates

LOOSE_STEPS = 50
"""After so many steps the inner solves are careful for good."""
_TRIAL_PASSES = 60
_MARGIN = 0.9
"""A loose gradient this far below the tolerance is worth a certificate."""


class Cache(NamedTuple):
    preconditioner: Preconditioner | None
    """None where certificates are too rare to keep one."""
    careful: Array
    """Whether loose inner solves have proved too loose."""
    bundle: Any = None
    """The latest evaluations, where F has kinks."""


def as_evaluation(estimate: Estimate) -> Evaluation:
    return Evaluation(estimate.corrected, estimate.aux, estimate.gradient, estimate)


def faced(x: Chart, here: Evaluation) -> Chart:
    """The chart of the entries of x that its bounds leave free."""
    return x.facing(here.inner.full_gradient)[0]


class Hypergradient(Oracle):
    """Newton-CG on y and CG on v, each from where the state's evaluation left them."""

    is_exact = False

    def __init__(self, oracles: Oracles, preconditioner: UserPreconditioner | None = None) -> None:
        self.oracles, self.preconditioner = oracles, preconditioner
        self.layout, self.dtype, self.precision = oracles.x_layout, oracles.dtype, oracles.precision

    def blank(self, x: Chart) -> Evaluation:
        y = self.oracles.start[1]
        return as_evaluation(Estimate.blank(self.oracles, x.point, y, zero_coordinates(y, x.point)))

    def no_calls(self) -> Counts:
        return Counts.zero()

    def empty_cache(self) -> Cache:
        return Cache(None, jnp.bool_(True))

    def evaluate(self, state: State, step: Array) -> tuple[Chart, Evaluation, State]:
        accuracy, x = self.accuracy(state, step), state.x.moved_to(state.x.move(step))
        there, state = self.solve(state, x, accuracy, state.task <= Task.JUMP, state.running)
        return faced(x, there), there, state

    def accuracy(self, state: State, step: Array) -> Accuracy:
        """What the state's task needs of the point that `step` leads to."""
        trying, careful = state.task == Task.TRY, state.cache.careful
        forecast = -dot(state.gradient, step)
        # A jump can change the lower problem so much that nothing less than a certificate holds.
        certifies = (state.task == Task.CERTIFY) | (state.task == Task.JUMP)
        # The verdict takes differences from a certified gradient, so it needs a sharper one.
        sharp = certifies & (state.model is not None)
        finishes, usual = state.task == Task.FINISH, jnp.where(careful, CAREFUL, LOOSE)
        unclaimed = jnp.abs(dot(state.gradient, state.direction))
        return Accuracy(
            level=jnp.where(certifies, CERTIFY, jnp.where(finishes, FINISH, usual)),
            relative=jnp.where(sharp, 0.01, jnp.where(finishes, 1, jnp.where(careful, 0.1, 0.3))),
            tol=jnp.where(state.progress.target < jnp.inf, state.progress.target, 0),
            value=jnp.where(trying, 0.1 * forecast, jnp.where(finishes, unclaimed, jnp.inf)),
            plausible=jnp.where(trying, state.value - 2 * forecast, jnp.inf),
            final=(state.limit != Status.RUNNING) | (state.model is not None),
            max_passes=jnp.where(trying, _TRIAL_PASSES, MAX_PASSES),
        )

    def sample(self, state: State, step: Array) -> tuple[Chart, Evaluation, Counts]:
        x, value = state.x.moved_to(state.x.move(step)), self.precision.cancellation(state.value)
        level = jnp.where(state.task == Task.JUMP, CERTIFY, CAREFUL)
        accuracy = Accuracy(level, 0.01, value=value, final=False, max_passes=_TRIAL_PASSES)
        kept = state.cache.preconditioner
        cache = state.cache._replace(preconditioner=kept and kept.frozen())
        there, aside = self.solve(
            state._replace(counts=Counts.zero(), cache=cache),
            x,
            accuracy,
            True,
            True,
            is_aside=True,
        )
        # After a long step the correction can be all error, and must not pass for a gain.
        there = there._replace(value=jnp.maximum(there.value, there.inner.value))
        return faced(x, there), there, aside.counts

    def solve(
        self,
        state: State,
        x: Chart,
        accuracy: Accuracy,
        is_new: Array | bool,
        enabled: Array | bool,
        is_aside: bool = False,
    ) -> tuple[Evaluation, State]:
        """The evaluation at x, and the state with what the inner solves have spent and learned."""
        base, kept = state.here.inner, state.cache.preconditioner
        start = base._replace(gradient=jnp.where(is_new, jnp.nan, base.gradient))
        work = Work(kept or Preconditioner.identity(base.v.size, self.dtype), state.counts)
        newton = Newton(Slice(self.oracles, x), accuracy, self.preconditioner, is_aside)
        estimate, work = newton.run(start, work, enabled)
        cache = state.cache._replace(preconditioner=kept and work.preconditioner)
        return as_evaluation(estimate), state._replace(counts=work.counts, cache=cache)

    def rounding(self, state: State) -> Array:
        """The change of gradient from rounding one typical entry: no smaller norm is credible."""
        typical = norm(state.x.extent()) / state.gradient.size**0.5
        return self.precision.eps * state.progress.curvature * typical

    def gradient_bound(self, state: State) -> Array:
        found = state.here.inner
        bound = jnp.where(found.ok & found.probed, found.bound + self.rounding(state), jnp.inf)
        return jnp.where(found.certified, bound, state.grad_norm / _MARGIN)


class RefinedHypergradient(Hypergradient):
    """For a line search: it starts loose, and certifies a point before the run may end there."""

    @property
    def _is_dear(self) -> bool:
        return self.oracles.whole[1].cost.is_dear

    def blank(self, x: Chart) -> Evaluation:
        return as_evaluation(super().blank(x).inner.recycling(self.oracles))

    def empty_cache(self) -> Cache:
        return Cache(Preconditioner.of(self.oracles), jnp.bool_(False))

    def confirm(self, before: State, state: State) -> State:
        misled = state.is_stuck & ~before.cache.careful
        checked = state.here.inner.certified | (before.task == Task.CERTIFY)
        failed = (
            (before.task == Task.EVALUATE) & (state.obstacle != Status.RUNNING) & ~state.is_stuck
        )
        certifies = ~state.running & ~checked & ~failed & (state.status != Status.NON_FINITE)
        # A run that is cut short claims nothing, and a certificate may cost more than it did.
        spent = (state.status == Status.MAX_STEPS) & (state.steps > 0) & self._is_dear
        certifies &= ~(spent & (before.task == Task.FINISH))
        state = state.repeated(evaluate=misled, certify=certifies)
        state = state._replace(
            task=jnp.where(certifies & spent, jnp.int32(Task.FINISH), state.task)
        )
        # Far from the end, one careful move is enough to get past a bad estimate.
        early = (state.steps < LOOSE_STEPS) & (state.grad_norm > 1e-3 * state.progress.first_norm)
        relaxes = early & (state.steps > before.steps) & self._is_dear
        careful = (state.cache.careful & ~relaxes) | (state.task != Task.TRY)
        return state._replace(cache=state.cache._replace(careful=careful))
