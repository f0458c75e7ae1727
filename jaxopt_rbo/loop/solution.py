"""What a run returns."""

import dataclasses
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.loop.status import Status

_POOR_K = 0.7
"""Beyond it, importance sampling cannot correct a fit (Yao et al., arXiv:1802.02538)."""
_POOR_FIT = (
    f"The fit is poor: its Pareto k is above {_POOR_K}, so the posterior has mass where the fit "
    "has little, and its spreads may be too small. Reparametrise the model, pass components=, or "
    "use MCMC."
)


class Counts(NamedTuple):
    """Oracle calls made, those of line searches and of the final certificate included."""

    upper_gradients: Array
    lower_gradients: Array
    hessian_products: Array
    cross_products: Array

    @classmethod
    def zero(cls) -> Counts:
        return cls(*[jnp.int32(0)] * len(cls._fields))

    def plus(self, **calls: ArrayLike) -> Counts:
        return _plus(self, calls)


class MinimizeCounts(NamedTuple):
    """Oracle calls made. A gradient comes with its value; with batches, each batch counts."""

    gradients: Array
    hessian_products: Array

    @classmethod
    def zero(cls) -> MinimizeCounts:
        return cls(jnp.int32(0), jnp.int32(0))

    def plus(self, **calls: ArrayLike) -> MinimizeCounts:
        return _plus(self, calls)


class SearchCounts(NamedTuple):
    """Evaluations made, and how many of them were NaN or infinite."""

    evaluations: Array
    non_finite: Array

    @classmethod
    def zero(cls) -> SearchCounts:
        return cls(jnp.int32(0), jnp.int32(0))

    def plus(self, **calls: ArrayLike) -> SearchCounts:
        return _plus(self, calls)

    def after(self, values: Array) -> SearchCounts:
        return self.plus(evaluations=len(values), non_finite=jnp.sum(~jnp.isfinite(values)))


AnyCounts = Counts | MinimizeCounts | SearchCounts


def _plus(counts: Any, calls: dict[str, ArrayLike]) -> Any:
    added = {name: getattr(counts, name) + jnp.int32(n) for name, n in calls.items()}
    return counts._replace(**added)


class Report(NamedTuple):
    """Where a run stands."""

    steps: Array
    """Moves made; -1 until the start has been evaluated."""
    status: Array
    value: Array
    grad_norm: Array
    counts: Any
    aux: PyTree

    @classmethod
    def start(cls, status: Array, counts: Any, aux: PyTree, dtype: DTypeLike) -> Report:
        unknown = jnp.full((), jnp.nan, dtype)
        return cls(jnp.int32(-1), status, unknown, unknown, counts, aux)

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING


class SolverState(NamedTuple):
    """The optax state of a solver that evaluates the objective itself.

    Attributes:
        steps: the updates made.
        value: the solver's latest estimate of the objective; infinite before any update.
        grad_norm: the same for the norm of its gradient.
        status: the `Status` of the last update: RUNNING unless it converged or met a fault.
        counts: the oracle calls made.
        memory: what the method carries from one step to the next.
    """

    steps: Array
    value: Array
    grad_norm: Array
    status: Array
    counts: AnyCounts
    memory: PyTree

    @classmethod
    def start(cls, counts: AnyCounts, memory: PyTree, dtype: DTypeLike) -> Self:
        unknown = jnp.full((), jnp.inf, dtype)  # A NaN would stop `jax_debug_nans`.
        return cls(jnp.int32(0), unknown, unknown, jnp.int32(Status.RUNNING), counts, memory)

    def after(self, report: Report, memory: PyTree) -> SolverState:
        counts = self.counts.plus(**report.counts._asdict())
        steps = self.steps + 1
        return SolverState(steps, report.value, report.grad_norm, report.status, counts, memory)


class History(NamedTuple):
    """The solver's own estimates after 0, 1, ..., `max_steps` steps, along the first axis.

    Rows after the run has stopped repeat its last estimates.
    """

    value: Array
    grad_norm: Array
    counts: AnyCounts
    aux: PyTree


class Solution(eqx.Module):
    """The result of a run.

    Attributes:
        x: the last good point, in the structure of the start.
        y: the lower solution at that x. It and the two residuals are None for `minimize`.
        value: the objective there.
        grad_norm: the norm of its Riemannian gradient; infinite for `search`, which has none.
        lower_grad_norm: the norm of the lower objective's gradient in y.
        linear_residual: the norm of the residual of the linear system behind the hypergradient.
        steps: the outer steps taken.
        status_code: `status` as an integer array.
        counts: the oracle calls made.
        aux: the objective's second output, with `has_aux=True`.
        history: one row a step, with `history=True`.
        distribution: what `infer` has fitted.
        model_state: the last one, if `solve` was given one.
        value_error: the standard error of the ELBO that `infer` reports as `value`.
        pareto_k: how heavy the tail of that fit's importance weights is. Above 0.7 the fit is poor.
    """

    x: PyTree
    value: Array
    grad_norm: Array
    steps: Array
    status_code: Array
    counts: Any
    aux: PyTree
    history: History | None
    y: PyTree = None
    lower_grad_norm: Array | None = None
    linear_residual: Array | None = None
    distribution: Any = None
    model_state: PyTree = None
    value_error: Array | None = None
    pareto_k: Array | None = None

    @classmethod
    def of(cls, report: Report, x: PyTree, history: History | None) -> Self:
        steps = jnp.maximum(report.steps, 0)
        return cls(
            x,
            report.value,
            report.grad_norm,
            steps,
            report.status,
            report.counts,
            report.aux,
            history,
        )

    def __str__(self) -> str:
        if isinstance(self.status_code, jax.core.Tracer):
            return repr(self)
        facts: dict[str, Any] = {"value": self.value, "gradient norm": self.grad_norm}
        facts |= {"steps": self.steps}
        if self.distribution is not None:
            facts = {"ELBO": self.value, "its standard error": self.value_error}
            facts |= {"Pareto k": self.pareto_k, "steps": self.steps}
        elif isinstance(self.counts, SearchCounts):
            del facts["gradient norm"]
        facts |= {name.replace("_", " "): n for name, n in self.counts._asdict().items()}
        verdict = self.message if self.status_code.ndim else f"{self.status}: {self.message}"
        width = max(map(len, facts))
        return "\n".join([verdict, *(f"  {k:{width}}  {_summary(v)}" for k, v in facts.items())])

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def converged(self) -> Array:
        """Whether the gradient, and every inner solve behind it, was checked at this point."""
        return self.status_code == Status.CONVERGED

    @property
    def status(self) -> Status | Array:
        """Why the run stopped: a `Status`, or an array of them under `jit` or for a batch."""
        code = self.status_code
        return code if isinstance(code, jax.core.Tracer) or code.ndim else Status(int(code))

    @property
    def message(self) -> str:
        """What the status means and what to try; for a batch, a line for each status in it."""
        poor = 0 if self.pareto_k is None else np.sum(np.asarray(self.pareto_k) > _POOR_K)
        if not self.status_code.ndim:
            return Status(int(self.status_code)).message + (f" {_POOR_FIT}" if poor else "")
        codes, lanes = np.unique(self.status_code, return_counts=True)
        lines = [f"{n} x {s}: {s.message}" for n, s in zip(lanes, map(Status, codes), strict=True)]
        return "\n".join(lines + [f"{poor} x {_POOR_FIT}"] * bool(poor))


def _summary(values: Array) -> str:
    """A number, or the range of a batch."""
    array = np.asarray(values)
    ends = np.unique([np.fmin.reduce(array, None), np.fmax.reduce(array, None)])
    return " to ".join(f"{end:.7g}" if array.dtype.kind == "f" else f"{end:,}" for end in ends)
