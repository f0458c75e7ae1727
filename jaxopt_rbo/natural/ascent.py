"""The run of variational inference: steps that can be undone, and their average over an epoch."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import fori_loop, select, switch, when
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.linalg.draws import key_at
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Report
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.natural.density import Target
from jaxopt_rbo.natural.elbo_step import Estimate, Motion, estimate, reweighted, stepped
from jaxopt_rbo.natural.epochs import Epoch
from jaxopt_rbo.natural.groups.dense import Square
from jaxopt_rbo.natural.importance import weigh
from jaxopt_rbo.natural.laplace import is_resolved
from jaxopt_rbo.natural.mixture import Components
from jaxopt_rbo.natural.recentring import recentre

_CHECKING_DRAWS = 256
_MAX_FAILURES = 60
_WEIGHTS_FROM = 56
"""Until a mixture's components have settled, a low weight would only say that one is late."""
_RECENTRING_FROM = 128
"""The length of an epoch that costs about as much as a Newton step for the mean."""


class Run(NamedTuple):
    report: Report
    q: Components
    before: Components
    """The fit before the last step."""
    average: Components
    motion: Motion
    epoch: Epoch
    jitter: Array
    """A running mean of how much the ELBO's estimate changes from step to step."""
    can_undo: Array
    drawn: Array
    """The rounds of draws used so far."""
    failures: Array


class Ascent:
    """The steps for one log density. A Gaussian is a mixture of one.

    Args:
        target: the log density.
        key: seeds the draws.
        pairs: the mirrored pairs in a round of draws.
        limits: with the tolerance in nats.
        farthest: a mean or a width this large has run away.
    """

    def __init__(
        self, target: Target, key: Array, pairs: int, limits: Limits, farthest: Array
    ) -> None:
        self.target = target
        self.pairs, self.max_steps, self.farthest = pairs, limits.max_steps, farthest
        self.tol = jnp.asarray(limits.tol)
        self.step_key, self.check_key = key_at(key, 0), key_at(key, 1)

    def begin(self, report: Report, q: Components) -> Run:
        zero, none = jnp.zeros((), q.means.dtype), jnp.int32(0)
        epoch = Epoch.first(zero.dtype)
        return Run(report, q, q, q, Motion.start(q), epoch, zero, jnp.bool_(False), none, none)

    def step(self, run: Run) -> Run:
        seen, report, no = self._estimate(run), run.report, jnp.bool_(False)
        elbo = run.q.mean_of(seen.elbos)
        divergence = run.q.mean_of(seen.divergences(seen.gradients, seen.curvatures))
        finite = jnp.isfinite(elbo + divergence + seen.misfits.sum())
        fell = run.can_undo & ~(finite & (elbo > report.value - 6 * run.jitter - 1))

        def undo() -> Run:
            # The same draws are used again. To drop them would hide the rare ones that matter most.
            return run._replace(q=run.before, motion=run.motion.restrained(), can_undo=no)

        def narrow() -> Run:
            # A draw with no density may lie beyond an edge that a narrower fit would keep clear of.
            factors = jax.vmap(lambda factor: factor.scaled(0.7))(run.q.factors)
            q = Components(run.q.means, factors, run.q.log_weights)
            drawn, failures = run.drawn + run.epoch.rounds, run.failures + 1
            return run._replace(q=q, epoch=run.epoch.restarted(), drawn=drawn, failures=failures)

        choices = [undo, narrow, lambda: self._advanced(run, seen, elbo, divergence)]
        new = switch(jnp.where(fell, 0, jnp.where(finite, 2, 1)), choices)
        widest = jnp.max(jax.vmap(lambda factor: factor.bound())(new.q.factors))
        ran_away = ~(widest + norm(new.q.means) < self.farthest)
        counts = report.counts.plus(gradients=2 * self.pairs * len(run.q.means) * run.epoch.rounds)
        run = select(ran_away, run, new)
        run = run._replace(report=run.report._replace(steps=report.steps + 1, counts=counts))
        run, done = when(run.epoch.steps >= run.epoch.length, self._next_epoch, (run, no))
        resolved = jax.vmap(is_resolved)(run.q.means, run.q.factors).all()
        status = first_status(
            (ran_away, Status.DIVERGED),
            (finite & ~resolved, Status.PRECISION_LIMIT),
            (done | run.epoch.is_exact(self.tol), Status.CONVERGED),
            (run.failures >= _MAX_FAILURES, Status.NON_FINITE),
            (run.report.steps >= self.max_steps, Status.MAX_STEPS),
            otherwise=Status.RUNNING,
        )
        return run._replace(report=run.report._replace(status=status))

    def _estimate(self, run: Run) -> Estimate:
        rounds, peaks = run.epoch.rounds, run.q.peaks

        def add(k: Array, mean: Estimate) -> Estimate:
            density, key = self.target.at_step(run.drawn + k), key_at(self.step_key, run.drawn + k)
            return _mean_with(mean, estimate(density, run.q, peaks, key, self.pairs, rounds), k + 1)

        return fori_loop(jnp.int32(0), rounds, add, Estimate.zero(run.q))

    def _advanced(self, run: Run, seen: Estimate, elbo: Array, divergence: Array) -> Run:
        report, epoch = run.report, run.epoch
        pairs = (self.pairs * epoch.rounds).astype(elbo.dtype)
        q, motion, scatter = stepped(run.q, seen, run.motion, pairs, epoch.momentum)
        if len(q.means) > 1:
            logs = jnp.where(report.steps < _WEIGHTS_FROM, q.log_weights, reweighted(q, seen.elbos))
            q = Components(q.means, q.factors, logs)
        change = jnp.nan_to_num(jnp.abs(elbo - report.value))
        slope = jnp.sqrt(q.mean_of(jnp.sum(seen.gradients**2, 1)))
        return Run(
            report._replace(value=elbo, grad_norm=slope),
            q,
            run.q,
            _mean_with(run.average, q, epoch.steps + 1),
            motion,
            epoch.after(divergence, q.mean_of(scatter)),
            _mean_with(run.jitter, change, jnp.clip(report.steps + 1, 1, 8)),
            jnp.bool_(True),
            run.drawn + epoch.rounds,
            run.failures,
        )

    def _next_epoch(self, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        """The run with twice the work ahead of it, and whether it is done."""
        run = carry[0]
        elbo = weigh(self.target.at_step, run.average, self.check_key, _CHECKING_DRAWS, True).elbo
        following, done = run.epoch.following(elbo, self.tol)
        if len(run.q.means) > 1:
            done &= run.report.steps > 2 * _WEIGHTS_FROM
        elif self.target.objective.whole and not isinstance(run.q.factors, Square):
            due = done | (run.epoch.length >= _RECENTRING_FROM)
            run, done = when(due, self._recentred, (run, done))
        return run._replace(epoch=following), done

    def _recentred(self, carry: tuple[Run, Array]) -> tuple[Run, Array]:
        run, done = carry
        fit, report = jax.tree.map(lambda a: a[0], run.average), run.report
        density, key = self.target.whole(report.steps), key_at(self.check_key, -report.steps)
        shift, gain, cost = recentre(density, fit.means, fit.factors, key)
        worthwhile = gain > self.tol
        counts = report.counts.plus(gradients=cost * self.target.objective.batch_count)
        means = jnp.where(worthwhile, run.average.means + shift[None], run.q.means)
        q = Components(means, run.q.factors, run.q.log_weights)
        return run._replace(report=report._replace(counts=counts), q=q), done & ~worthwhile


def _mean_with[Tree](mean: Tree, new: Tree, count: Array) -> Tree:
    """A running mean of pytrees, after its `count`-th item."""

    def update(a: Array, b: Array) -> Array:
        if not eqx.is_inexact_array(a):
            return b
        return jnp.where(count > 1, a + (b - a) / count.astype(a.dtype), b)

    return jax.tree.map(update, mean, new)
