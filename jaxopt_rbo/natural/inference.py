"""Variational inference by natural gradients, with a Gaussian or a mixture."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.linalg.dense import noise, norm
from jaxopt_rbo.linalg.draws import key_at
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.solution import History, MinimizeCounts, Report, Solution
from jaxopt_rbo.loop.statement import Goal, Start, Statement, run_program
from jaxopt_rbo.loop.status import Status, first_status, is_any
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.natural.ascent import Ascent
from jaxopt_rbo.natural.deflation import deflate
from jaxopt_rbo.natural.density import Target, mirrored
from jaxopt_rbo.natural.gaussian import Gaussian
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.deflated import Deflated, Deflation
from jaxopt_rbo.natural.importance import weigh
from jaxopt_rbo.natural.laplace import first_gaussian
from jaxopt_rbo.natural.mixture import Components, Mixture
from jaxopt_rbo.natural.structures import Diagonal, Probed, Structure, automatic
from jaxopt_rbo.natural.vectors import to_tree

_DENSE_UP_TO, _RANK = 2048, 8
_JUDGING_DRAWS = 1024


class Settings(NamedTuple):
    structure: Structure | None
    components: int | None
    samples: int | None
    scale: Array
    limits: driver.Limits
    key: Array


def run_inference(
    goal: Goal, x0: PyTree, args: tuple[Any, ...], settings: Settings, history_steps: int | None
) -> Solution:
    layout = Layout.of(x0, None, "x0")
    for manifold, label in zip(layout.manifolds, layout.labels, strict=True):
        if is_curved(manifold):
            raise ValueError(f"{label} is on {type(manifold).__name__}, where no Gaussian lives.")
    start = Start(x0, None, "x0")
    solution = run_program(_infer, [goal], [start], args, settings, history_steps)
    q = solution.distribution
    if isinstance(q, Mixture):
        q = Mixture(q.stacked, start.restored(q.like))
    else:
        q = Gaussian(start.restored(q.mean), q.factor)
    return solution.replace(x=start.restored(solution.x), distribution=q)


def _infer(statement: Statement, settings: Settings, history_steps: int | None) -> Solution:
    objective, (x0,) = Objective(statement), statement.points

    def run() -> Solution:
        fit = _Fit(objective, settings)
        q, report, history = fit.run(history_steps)
        weights = weigh(fit.target.whole, q, key_at(fit.key, 0), _JUDGING_DRAWS, paired=False)
        ended_well = is_any(report.status, Status.CONVERGED, Status.MAX_STEPS)
        status = first_status(
            (ended_well & ~jnp.isfinite(weights.elbo), Status.NON_FINITE),
            (ended_well & jax.vmap(_is_rounded)(q.means, q.factors).any(), Status.PRECISION_LIMIT),
            otherwise=report.status,
        )
        report = report._replace(value=weights.elbo, status=status)
        if history is not None:
            is_last = jnp.arange(len(history.value), dtype=jnp.int32) >= report.steps
            history = history._replace(value=jnp.where(is_last, report.value, history.value))
        mixture = Mixture(q, to_tree(x0, q.means[0]))
        fitted = mixture[0] if settings.components is None else mixture
        k = weights.pareto_k() if objective.whole else jnp.full_like(report.value, jnp.nan)
        solution = Solution.of(report, fitted.mean, history)
        return solution.replace(distribution=fitted, value_error=weights.error, pareto_k=k)

    return without_derivatives(run, "rbo.infer cannot be differentiated.")


class _Fit:
    """The family, the start and the run for one log density."""

    def __init__(self, objective: Objective, settings: Settings) -> None:
        chart, limits, dtype = objective.chart(objective.start), settings.limits, objective.dtype
        self.target, self.origin = Target(objective, chart), chart.flatten(objective.start)
        self.settings, self.key, size = settings, varied(settings.key), self.origin.size
        most = int(_DENSE_UP_TO / (settings.components or 1) ** 0.5)
        self.structure = settings.structure or automatic(size, most, _RANK)
        self.plain, self.scale = self.structure.identity(size, dtype), settings.scale.astype(dtype)
        self.tol = jnp.asarray(0.05 + size / 1000 if limits.tol is None else limits.tol, dtype)
        self.limits = limits._replace(tol=self.tol)
        self.farthest = jnp.maximum(norm(self.origin), self.scale) / objective.precision.eps**2

    def run(self, history_steps: int | None) -> tuple[Components, Report, History | None]:
        settings, origin = self.settings, self.origin
        if (count := settings.components) is not None:
            factor = self.plain.scaled(self.scale)
            draws = jax.random.normal(key_at(self.key, 1), (count, origin.size), origin.dtype)
            return self._ascend(self.target, factor.colour(origin, draws), factor, 0, history_steps)
        if settings.structure is not None or origin.size <= _DENSE_UP_TO:
            return self._from_laplace(self.target, origin, self.scale, 0, history_steps)

        centre, deflation, cost = self._deflation()
        target, unit = (
            self.target._replace(centre=centre, deflation=deflation),
            jnp.ones_like(self.scale),
        )
        q, report, history = self._from_laplace(
            target, jnp.zeros_like(origin), unit, cost, history_steps
        )
        factors = jax.vmap(lambda inner: Deflated(inner, deflation))(q.factors)
        q = Components(centre[None] + deflation.colour(q.means), factors, q.log_weights)
        return q, report, history

    def _deflation(self) -> tuple[Array, Deflation, Array]:
        """A point near the mode, coordinates around it, and the gradients taken."""
        density, origin = self.target.whole(jnp.int32(0)), self.origin
        diagonal = Diagonal().identity(origin.size, origin.dtype)
        centre, factor, cost = first_gaussian(
            density, origin, diagonal, self.scale, False, self.farthest
        )
        scales = jnp.sqrt(factor.variances())
        offsets = mirrored((scales * jnp.sign(noise(origin.size, origin.dtype)))[None])
        gradient = density.smoothed_gradient(centre, offsets)
        hessian = density.hessian(centre, offsets, gradient, lambda v: v / scales)
        deflation, products = deflate(
            hessian, scales, _DENSE_UP_TO**2, self.tol, key_at(self.key, 1)
        )
        return centre, deflation, cost + 2 * (products + 1)

    def _from_laplace(
        self,
        target: Target,
        origin: Array,
        scale: Array,
        spent: ArrayLike,
        history_steps: int | None,
    ) -> tuple[Components, Report, History | None]:
        density, placing = target.whole(jnp.int32(0)), isinstance(self.structure, Probed)
        mean, factor, cost = first_gaussian(
            density, origin, self.plain, scale, placing, self.farthest
        )
        return self._ascend(target, mean[None], factor, spent + cost, history_steps)

    def _ascend(
        self,
        target: Target,
        means: Array,
        factor: Factor,
        spent: ArrayLike,
        history_steps: int | None,
    ) -> tuple[Components, Report, History | None]:
        objective, limits, samples = target.objective, self.limits, self.settings.samples
        factors = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(means), *a.shape)), factor)
        q = Components(means, factors, jax.nn.log_softmax(jnp.zeros_like(means[:, 0])))
        status = first_status(
            (~objective.layout.contains(objective.start), Status.INVALID_START),
            (limits.max_steps == 0, Status.MAX_STEPS),
            otherwise=Status.RUNNING,
        )
        counts = MinimizeCounts.zero().plus(gradients=spent * objective.batch_count)
        # A factor with many dense rows needs many draws, and moving it costs as much as they do.
        pairs = samples // 2 if samples else max(4, factor.entries // factor.size // 16)
        ascent = Ascent(target, key_at(self.key, 2), pairs, limits, self.farthest)
        start = ascent.begin(Report.start(status, counts, None, objective.dtype), q)
        end, history = driver.run(ascent.step, start, history_steps, limits.bar)
        q = end.average
        return (
            Components(q.means, q.factors, jax.nn.log_softmax(q.log_weights)),
            end.report,
            history,
        )


def _is_rounded(mean: Array, factor: Factor) -> Array:
    """Whether the rounding of the mean reaches a standard deviation, as in a narrow ridge."""
    rounding = jnp.finfo(mean.dtype).eps * mean * noise(mean.size, mean.dtype)
    return norm(factor.inverse().apply_transposed(rounding)) > 1
