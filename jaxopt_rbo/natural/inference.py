"""Variational inference by natural gradients, with a Gaussian or a mixture."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.descent.objective import Objective, Smooth
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import norm, row_dot
from jaxopt_rbo.linalg.draws import normal, seed_at, seed_from
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.solution import MinimizeCounts, Report, Solution
from jaxopt_rbo.loop.statement import Goal, Start, Statement, run_program, with_constants
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.natural.gaussian import Gaussian, log_density
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import Square
from jaxopt_rbo.natural.laplace import first_gaussian, is_resolved
from jaxopt_rbo.natural.mixture import Components, Mixture
from jaxopt_rbo.natural.pace import Pace, Trend
from jaxopt_rbo.natural.recentring import recentre
from jaxopt_rbo.natural.structures import Structure
from jaxopt_rbo.natural.vectors import to_tree

_MOMENTUM = 0.7
"""For the mean, where a pattern leaves some of the conditioning undone."""
_MAX_FAILURES, _CLEAN_STEPS = 60, 200
_FIRST_RECENTRING = 256
_LEAST_WEIGHT, _WEIGHTS_FROM = 1e-4, 100


class Settings(NamedTuple):
    structure: Structure | None
    components: int | None
    samples: int
    scale: Array
    limits: driver.Limits
    key: Array


class _Run(NamedTuple):
    report: Report
    q: Components
    velocity: Array
    misfit: Array
    scatter: Array
    """A running mean of the variance of `log q - log p`."""
    of_means: Pace
    of_factors: Pace
    trend: Trend
    failures: Array
    clean: Array
    """Steps since a sample was last NaN or infinite."""


class _Fit:
    """The steps for one log density. A Gaussian is a mixture of one."""

    def __init__(self, objective: Objective, x0: PyTree, settings: Settings) -> None:
        self.objective, self.x0, self.settings = objective, x0, settings
        self.seed = seed_from(settings.key)
        self.chart = objective.chart(objective.start)
        self.origin = self.chart.flatten(objective.start)
        usual = 0.05 + self.origin.size / 1000
        self.tol = jnp.asarray(
            usual if settings.limits.tol is None else settings.limits.tol, objective.dtype
        )

    def begin(self) -> _Run:
        objective, settings, x = self.objective, self.settings, self.objective.start
        if (count := settings.components) is None:
            whole = objective if objective.whole else objective.at_step(jnp.int32(0))

            def loss(x: Leaves) -> tuple[Array, None]:
                return -whole(x)[0], None

            negated = Smooth(loss, objective.layout, objective.dtype, objective.precision)
            mean, factor, counts = first_gaussian(negated, x, settings.structure, settings.scale)
            means, counts = mean[None], jax.tree.map(lambda n: n * objective.batch_count, counts)
        else:
            factor, counts = (
                Gaussian(self.x0, settings.structure, settings.scale).factor,
                MinimizeCounts.zero(),
            )
            draws = normal(self.seed, (count, factor.size), factor.dtype)
            means = factor.colour(self.origin, draws)
        factors = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(means), *a.shape)), factor)
        q = Components(means, factors, jax.nn.log_softmax(jnp.zeros_like(means[:, 0])))
        status = first_status(
            (~objective.layout.contains(x), Status.INVALID_START),
            (settings.limits.max_steps == 0, Status.MAX_STEPS),
            otherwise=Status.RUNNING,
        )
        report = Report.start(status, counts, None, objective.dtype)
        of_means = Pace.start(means.size, objective.dtype)
        of_factors = Pace.start(len(means) * factor.entries, objective.dtype)
        clean = jnp.int32(_CLEAN_STEPS)
        return _Run(
            report,
            q,
            jnp.zeros_like(means),
            jnp.zeros_like(means[:, :1]),
            jnp.zeros((), means.dtype),
            of_means,
            of_factors,
            Trend.start(objective.dtype),
            jnp.int32(0),
            clean,
        )

    def _sample(self, q: Components, step: Array) -> tuple[Array, Array, Array]:
        """Noise; and at its points, `log q - log p` and the whitened gradient of that.

        Both are constant once q is the target, so the noise in the steps dies away.
        """
        count, size = q.means.shape
        seed = seed_at(self.seed, step)
        half = normal(seed, (count, self.settings.samples // 2, size), q.means.dtype)
        draws, fn = jnp.concatenate([half, -half], 1), self.objective.at_step(step)

        def total(points: Array) -> tuple[Array, Array]:
            losses = -jax.vmap(lambda w: fn(self.chart.parts(w))[0])(points)
            losses += q.log_prob(points) if count > 1 else 0
            return losses.sum(), losses

        points = q.colour(draws).reshape(-1, size)
        slopes, losses = with_quick_products(jax.grad(total, has_aux=True), points)
        whitened = jax.vmap(lambda k, g: k.apply(g))(q.factors, slopes.reshape(draws.shape))
        if count > 1:
            return draws, losses.reshape(count, -1), whitened
        return draws, losses[None] + jax.vmap(log_density)(q.factors, draws), whitened - draws

    def step(self, run: _Run) -> _Run:
        report, q, steps = run.report, run.q, run.report.steps + 1
        draws, losses, slopes = self._sample(q, steps)
        usable = jnp.isfinite(losses.sum()) & jnp.isfinite(norm(slopes))
        counts = report.counts.plus(gradients=losses.size)
        # A sample with no density may lie beyond an edge that a narrower q would keep clear of.
        narrower = jax.vmap(lambda factor: factor.scaled(0.7))(q.factors)
        failed = run._replace(
            q=Components(q.means, narrower, q.log_weights),
            failures=run.failures + 1,
            clean=jnp.int32(0),
        )
        new = select(usable, self._step(run, draws, losses, slopes), failed)
        extent = jnp.maximum(norm(self.origin), self.settings.scale.astype(losses.dtype))
        widest = jnp.max(jax.vmap(lambda factor: factor.bound())(new.q.factors))
        ran_away = ~(widest + norm(new.q.means) < extent / self.objective.precision.eps**2)
        run = select(ran_away, run, new)
        run = run._replace(report=run.report._replace(steps=steps, counts=counts))
        run, settled = self._checked(run, self._seems_settled(run))

        ended, is_clean = steps >= self.settings.limits.max_steps, run.clean >= _CLEAN_STEPS
        resolved = jax.vmap(is_resolved)(run.q.means, run.q.factors).all()
        status = first_status(
            (ran_away, Status.DIVERGED),
            (usable & ~resolved, Status.PRECISION_LIMIT),
            (settled & is_clean, Status.CONVERGED),
            ((run.failures >= _MAX_FAILURES) | (ended & ~is_clean), Status.NON_FINITE),
            (ended, Status.MAX_STEPS),
            otherwise=Status.RUNNING,
        )
        return run._replace(report=run.report._replace(status=status))

    def _seems_settled(self, run: _Run) -> Array:
        # The whole divergence is about half the variance of log q - log p, once that is small.
        gap = jnp.minimum(run.of_means.gap + run.of_factors.gap, 10 * run.scatter)
        # Only at the end of a window, or noise would soon pass the test by chance.
        settled = (run.of_factors.steps == 0) & (run.trend.rise <= self.tol / 3) & (gap <= self.tol)
        return settled & ((len(run.q.means) == 1) | (run.report.steps > 3 * _WEIGHTS_FROM // 2))

    def _checked(self, run: _Run, settled: Array) -> tuple[_Run, Array]:
        """The run after any `recentre` that is due, and whether it is still settled."""
        if (
            isinstance(run.q.factors, Square)
            or self.settings.components
            or not self.objective.whole
        ):
            return run, settled
        q, report, steps = run.q, run.report, run.report.steps
        due = settled | ((steps >= _FIRST_RECENTRING) & (steps & (steps - 1) == 0))

        def check(_: object) -> tuple[_Run, Array]:
            factor, seed = jax.tree.map(lambda a: a[0], q.factors), seed_at(~self.seed, steps)
            mean, gain, cost = recentre(self.objective, self.chart, q.means[0], factor, seed, due)
            cost = jax.tree.map(lambda n: n * self.objective.batch_count, cost)
            worthwhile = gain > self.tol
            moved = Components(jnp.where(worthwhile, mean, q.means), q.factors, q.log_weights)
            counted = report._replace(counts=report.counts.plus(**cost._asdict()))
            return run._replace(report=counted, q=moved), settled & ~worthwhile

        return when(due, check, (run, settled))

    def _step(self, run: _Run, draws: Array, losses: Array, slopes: Array) -> _Run:
        q, (count, samples, size) = run.q, draws.shape
        weights, rate, gradients = jnp.exp(q.log_weights), run.of_factors.rate, slopes.mean(1)
        momentum = 0 if isinstance(q.factors, Square) or count > 1 else _MOMENTUM
        # A pair's gradients differ by (Y - I) z, whose length bounds the whitened curvature Y.
        misfit = jnp.mean(jnp.sum((slopes - gradients[:, None]) ** 2, -1), 1, keepdims=True)
        misfit = run.misfit + (misfit - run.misfit) / jnp.minimum(run.trend.steps + 1, 10)
        pull = jnp.minimum(run.of_means.rate, 1.5 / (1 + jnp.sqrt(misfit)))
        velocity = momentum * run.velocity - pull * gradients
        longest = max(1, size**0.5 / 4)
        velocity *= longest * jax.lax.rsqrt(jnp.maximum(row_dot(velocity, velocity), longest**2))

        def step_of(factor: Factor, z: Array, v: Array) -> tuple[Factor, Array]:
            step = (factor.stein(z, v) * (rate / samples)).clipped()
            return factor.moved(step), ravel_pytree(eqx.filter(step, eqx.is_inexact_array))[
                0
            ] / rate

        factors, pulls = jax.vmap(step_of)(q.factors, draws, slopes)
        means = q.colour(velocity[:, None])[:, 0]
        each = losses.mean(1)
        elbo, log_weights = -jnp.sum(weights * each), q.log_weights
        if count > 1:
            # Until the components have settled, a low weight would only say that one is late.
            shift = jnp.where(
                run.report.steps > _WEIGHTS_FROM, rate * jnp.clip(each + elbo, -1, 1), 0
            )
            floor = jnp.log(_LEAST_WEIGHT / count).astype(shift.dtype)
            log_weights = jax.nn.log_softmax(jnp.maximum(log_weights - shift, floor))
        roots, trend = jnp.sqrt(weights)[:, None], run.trend.after(elbo)
        return _Run(
            run.report._replace(value=trend.recent, grad_norm=norm(roots * gradients)),
            Components(means, factors, log_weights),
            velocity,
            misfit,
            run.scatter + (jnp.var(losses) - run.scatter) / jnp.minimum(trend.steps, 50),
            run.of_means.after((roots * gradients).ravel() / (1 - momentum) ** 0.5, self.tol / 3),
            run.of_factors.after((roots * pulls).ravel() * 2**0.5, 2 * self.tol / 3),
            trend,
            run.failures,
            run.clean + 1,
        )


def run_inference(
    goal: Goal, x0: PyTree, args: tuple[Any, ...], settings: Settings, history_steps: int | None
) -> Solution:
    layout = Layout.of(x0, None, "x0")
    for manifold, label in zip(layout.manifolds, layout.labels, strict=True):
        if is_curved(manifold):
            raise ValueError(f"{label} is on {type(manifold).__name__}, where no Gaussian lives.")
    solution = run_program(_infer, [goal], [Start(x0, None, "x0")], args, settings, history_steps)
    q = solution.distribution
    if isinstance(q, Mixture):
        q = Mixture(q.stacked, with_constants(q.like, x0))
    else:
        q = Gaussian(with_constants(q.mean, x0), q.factor)
    return solution.replace(x=with_constants(solution.x, x0), distribution=q)


def _infer(statement: Statement, settings: Settings, history_steps: int | None) -> Solution:
    objective, (x0,) = Objective(statement), statement.points

    def run() -> Solution:
        fit = _Fit(objective, x0, settings)
        end, history = driver.run(fit.step, fit.begin(), history_steps, settings.limits.bar)
        mixture = Mixture(end.q, to_tree(x0, end.q.means[0]))
        q = mixture[0] if settings.components is None else mixture
        return Solution.of(end.report, q.mean, history).replace(distribution=q)

    return without_derivatives(run, "rbo.infer cannot be differentiated.")
