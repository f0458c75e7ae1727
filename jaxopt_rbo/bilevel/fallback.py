"""Going on with a damped hypergradient, where the default solver has found no exact one."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.hypergradient import Hypergradient
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.programs import UNCLAIMED, solution_of
from jaxopt_rbo.bilevel.solver import Job
from jaxopt_rbo.bilevel.tracking import DampedSingleLoop, is_damped, uncertified
from jaxopt_rbo.descent.implicit import independent, run_frozen
from jaxopt_rbo.descent.solver import run
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.loop.status import Status, first_status, is_any

_DEGENERATE = (Status.SINGULAR_HESSIAN, Status.LOWER_NOT_MINIMUM)
_UNSOLVED = (Status.LOWER_NOT_CONVERGED, Status.LINEAR_NOT_CONVERGED)
"""Newton's method also ends so among the kinks of a network."""
FALLS_BACK = (*_DEGENERATE, *_UNSOLVED)


def damped_program(
    statement: Statement, first: Solution, limits: Limits, history_steps: int | None
) -> Solution:
    """The run that spends the rest of the steps, if it is called for and gains; else `first`."""
    method = DampedSingleLoop(None, None, is_patient=True)

    def go_on() -> tuple[Solution, Array]:
        oracles = Oracles(dataclasses.replace(statement, points=(first.x, first.y)))
        job = Job(method, Hypergradient(oracles), uncertified())
        start = job.begin(limits.max_steps - first.steps)
        wanted = is_any(first.status_code, *FALLS_BACK) & (start.max_steps > 0)
        status = first_status((wanted, start.status), otherwise=Status.INVALID_START)
        end, history = run(*job, start._replace(status=status), history_steps, limits.bar)

        sound = is_any(end.status, *UNCLAIMED)
        explained = is_any(first.status_code, *_DEGENERATE) | is_damped(end)
        sound &= end.memory.method.curvature.greatest > 0  # Else y has taken no step.
        found = solution_of(method, end, history)
        # The value of a run that failed at its start belongs to no solution of the lower problem.
        is_unsolved = first.steps == 0
        # Above an ill-conditioned convex problem, a y that lags can fake a small gain.
        margin = jnp.where(is_damped(end), 0, oracles.precision.step**0.5 * jnp.abs(first.value))
        gained = is_unsolved | ~(first.value - margin <= found.value)
        found = found.replace(
            x=oracles.x_layout.rebuild(found.x),
            y=oracles.y_layout.rebuild(found.y),
            steps=first.steps + found.steps,
            status_code=jnp.int32(Status.DAMPED),
            history=history and _joined(first, history),
        )
        return found, sound & explained & gained

    (second, is_better), sources = run_frozen(go_on, method.together)
    second = independent(second, sources, jnp.bool_(False))
    chosen = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), second, first)
    return chosen.replace(counts=first.counts.plus(**second.counts._asdict()))


def _joined(first: Solution, history: PyTree) -> PyTree:
    def joined(early: Array, late: Array) -> Array:
        rows = jax.lax.broadcasted_iota(jnp.int32, early.shape, 0)
        return jnp.where(rows < first.steps, early, jnp.roll(late, first.steps, 0))

    history = history._replace(counts=history.counts.plus(**first.counts._asdict()))
    return jax.tree.map(joined, first.history, history)
