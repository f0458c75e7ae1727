"""The trust-region method, on truncated conjugate gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.line_search import backtrack
from jaxopt_rbo.descent.method import MonitoredMethod, Run
from jaxopt_rbo.descent.objective import Objective, linearize
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.loop.driver import Limits


class _Memory(NamedTuple):
    radius: Array
    """0 until the first step sets it."""
    slope: Array
    curvature: Array
    """The model changes by `slope + curvature / 2` over the step."""


class TrustRegion(MonitoredMethod):
    """See `trust_region`."""

    patience = 10

    def empty_memory(self, size: int, dtype: jnp.dtype) -> _Memory:
        return _Memory(*[jnp.zeros((), dtype)] * 3)

    def tick(self, objective: Objective, limits: Limits, run: Run) -> Run:
        """Evaluate one trial; solve the model there, or shorten the step."""
        precision, base, step = objective.precision, run.report, run.direction
        (radius, slope, curvature), first = run.memory, base.steps < 0
        x = run.x.moved_to(run.x.move(step))
        trial, hessian = linearize(objective, x)
        grad_norm, seen = norm(trial.gradient), run.x.mirror(step, trial.gradient)
        length, relative = norm(step), precision.relative(step, run.x.extent())

        finite = jnp.isfinite(trial.value) & jnp.isfinite(grad_norm)
        rise = jnp.where(finite, trial.value - base.value, jnp.nan)
        hidden = jnp.abs(rise) <= precision.search_noise(base.value, relative)
        rise = jnp.where(hidden, (slope + dot(seen, step)) / 2, rise)
        agreement = jnp.where(rise < 0, rise / (slope + curvature / 2), 0)
        moved = ~first & (agreement > 0.1)
        taken = moved | first

        fraction = backtrack(rise, slope)
        grown = jnp.where(agreement > 0.75, jnp.maximum(radius, 2 * length), radius)
        opening = jnp.where(radius > 0, radius, jnp.maximum(precision.size(x.extent()), 1) / 4)
        radius = jnp.where(first, opening, jnp.where(agreement > 0.25, grown, fraction * length))
        progress = run.progress
        if limits.tol is None:
            change = seen - run.gradient
            progress = progress.tried(step, relative, change, moved, ~first & finite, precision)

        def advance(run: Run) -> Run:
            progress = run.progress.visit(trial.value, grad_norm, precision)
            tol = 0.0 if limits.tol is None else limits.tol
            wanted = taken & finite & (grad_norm > tol) & (base.steps + 1 < limits.max_steps)
            forcing = jnp.clip((grad_norm / progress.first_norm) ** 0.5, precision.eps**0.3, 0.1)
            # Close to the default tolerance, an exact step is the best estimate of the way left.
            exact = (limits.tol is None) & (grad_norm <= precision.gradient * progress.first_norm)
            forcing = jnp.where(exact, precision.eps**0.75, forcing)
            solve = cg(
                hessian,
                -trial.gradient,
                rtol=forcing,
                atol=tol / 2,
                max_steps=jnp.where(wanted, min(2 * step.size + 10, 1000), 0),
                project=x.project,
                radius=radius,
            )
            least = jnp.where(solve.products > 0, jnp.abs(solve.least_curvature), 0)
            progress = progress._replace(
                curvature=jnp.where(progress.curvature > 0, progress.curvature, least)
            )
            assert solve.gain is not None
            slope = dot(trial.gradient, solve.x)
            report = run.report._replace(
                steps=base.steps + 1,
                value=trial.value,
                grad_norm=grad_norm,
                aux=trial.aux,
                counts=run.report.counts.plus(hessian_products=solve.products),
            )
            memory = _Memory(radius, slope, -2 * (slope + solve.gain))
            return Run(report, x, trial.gradient, solve.x, progress, run.first_size, memory)

        shortened = run._replace(
            report=base._replace(counts=base.counts.plus(gradients=1)),
            direction=fraction * step,
            progress=progress,
            memory=_Memory(radius, fraction * slope, fraction**2 * curvature),
        )
        run = when(taken, advance, shortened)
        cornered = ~taken & ~(relative > precision.eps)
        # A radius that rounding has shrunk must not hold back a later update with new data.
        run = run._replace(memory=run.memory._replace(radius=jnp.where(cornered, 0, radius)))
        return self.conclude(run, run.direction, moved, cornered, limits, precision)
