"""What all estimators of the hypergradient share, and their pairing with a lower solver."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.lower_solvers import LowerSolver
from jaxopt_rbo.bilevel.newton import Estimate
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.step_context import StepContext
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class Visit(NamedTuple):
    """What the inner work at one x has found."""

    estimate: Estimate
    memory: PyTree
    counts: Counts
    lower_finished: Array

    @property
    def usable(self) -> Array:
        finite = jnp.isfinite(self.estimate.value) & jnp.isfinite(norm(self.estimate.gradient))
        return (
            finite & self.estimate.y.is_sound() & (self.estimate.status != Status.LINEAR_DIVERGED)
        )

    def explained(self) -> Visit:
        """With NON_FINITE as the status of an unusable visit, unless it names a level already."""
        status = self.estimate.status
        vague = (status == Status.RUNNING) | (status == Status.LINEAR_NOT_CONVERGED)
        status = first_status((vague & ~self.usable, Status.NON_FINITE), otherwise=status)
        return self._replace(estimate=self.estimate._replace(status=status))


class Estimator(eqx.Module):
    """A way to estimate the hypergradient, which runs the lower solver as it needs to."""

    def empty_memory(self, y: Leaves, v: Array) -> PyTree:
        """What it carries between outer steps besides y and v."""
        return None

    @abc.abstractmethod
    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        """Estimate, from the y, v and memory in `blank`. Its counts are zero."""


class InnerMemory(NamedTuple):
    v: Array
    estimator: PyTree
    cold_start: Leaves | None
    previous_norm: Array
    slack: Array
    """The default inner tolerance, relative to `previous_norm`."""


class Inner(eqx.Module):
    """All the work at one x: a lower solver and an estimator."""

    lower: LowerSolver
    estimator: Estimator
    exponential: bool = eqx.field(static=True)
    warm_start: bool = eqx.field(static=True)
    one_batch: bool = eqx.field(static=True, default=False)
    """Whether both levels keep one batch for a whole outer step."""

    def empty_memory(self, y: Leaves, v: Array) -> InnerMemory:
        cold_start = None if self.warm_start else [jnp.copy(leaf) for leaf in y]
        own, zero = self.estimator.empty_memory(y, v), jnp.zeros((), v.dtype)
        return InnerMemory(v, own, cold_start, zero, zero + 1)

    def visit(
        self, oracles: Oracles, x: Chart, y: Chart, memory: InnerMemory, step: Array, enabled: Array
    ) -> Visit:
        accuracy = memory.slack * memory.previous_norm
        context = StepContext(oracles, x, step, accuracy, enabled, self.exponential, self.one_batch)
        start = Estimate.blank(oracles, x.point, y.point, memory.v)._replace(y=y)
        cold_start = memory.cold_start if oracles.fresh is None else oracles.fresh.at(step)
        if cold_start is not None:
            start = start._replace(y=y.moved_to(oracles.y_layout.pack(cold_start)))
        blank = Visit(start, memory.estimator, Counts.zero(), jnp.bool_(False))
        found = self.estimator.visit(context, self.lower, blank).explained()
        found = found._replace(estimate=found.estimate.with_gradient(x, found.estimate.gradient))

        # Inner errors can sustain an oscillation whose size keeps their own tolerance up.
        grad_norm = norm(found.estimate.gradient)
        rose = (grad_norm >= memory.previous_norm) & (memory.previous_norm > 0)
        slack = jnp.clip(jnp.where(rose, 0.8 * memory.slack, 1.02 * memory.slack), 1e-3, 1)
        if self.warm_start:
            memory = memory._replace(v=found.estimate.v, estimator=found.memory)
        return found._replace(memory=memory._replace(previous_norm=grad_norm, slack=slack))
