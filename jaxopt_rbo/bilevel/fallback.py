"""Going on with a damped hypergradient, where the default solver has found no exact one."""

import dataclasses
import operator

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
from jaxopt_rbo.linalg.branching import scan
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
    """The run that spends the rest of the steps, if it is called for and gains; else `first`.

    A y that has tracked x can sit in a minimum that no solve from `y0` would reach. So a second
    run holds the new x still and starts from `y0`, and its value decides.
    """
    budget = limits.max_steps - first.steps

    def attempt(carry: PyTree, moves_x: Array) -> tuple[PyTree, tuple[Solution, Array]]:
        points, wanted = carry
        method = DampedSingleLoop(None, None, moves_x=moves_x)
        oracles = Oracles(dataclasses.replace(statement.interleaved(), points=points))
        job = Job(method, Hypergradient(oracles), uncertified())
        start = job.begin(budget)
        status = first_status((wanted, start.status), otherwise=Status.INVALID_START)
        end, history = run(*job, start._replace(status=status), history_steps, limits.bar)
        found = solution_of(method, end, history)
        x, y = oracles.x_layout.rebuild(found.x), oracles.y_layout.rebuild(found.y)
        # With no curvature at all, y has taken no step.
        sound = is_any(end.status, *UNCLAIMED) & (end.memory.method.curvature.greatest > 0)
        explained = is_any(first.status_code, *_DEGENERATE) | is_damped(end) | ~moves_x
        # Above an ill-conditioned convex problem, a y that lags can fake a small gain.
        margin = jnp.where(is_damped(end), 0, oracles.precision.step**0.5 * jnp.abs(first.value))
        gained = ~(first.value - margin <= found.value)
        following = (x, statement.points[1]), sound & explained
        return following, (found.replace(x=x, y=y), sound & gained)

    def go_on() -> tuple[Solution, Array]:
        wanted = is_any(first.status_code, *FALLS_BACK) & (budget > 0)
        _, (both, gains) = scan(attempt, ((first.x, first.y), wanted), jnp.array([True, False]))
        moving, afresh = (jax.tree.map(operator.itemgetter(k), both) for k in (0, 1))
        found = afresh.replace(
            steps=first.steps + moving.steps,
            status_code=jnp.int32(Status.DAMPED),
            counts=moving.counts.plus(**afresh.counts._asdict()),
            history=moving.history and _joined(first, moving.history),
        )
        return found, gains[1]

    (second, is_better), sources = run_frozen(go_on, DampedSingleLoop.together)
    second = independent(second, sources, jnp.bool_(False))
    chosen = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), second, first)
    return chosen.replace(counts=first.counts.plus(**second.counts._asdict()))


def _joined(first: Solution, history: PyTree) -> PyTree:
    def joined(early: Array, late: Array) -> Array:
        rows = jax.lax.broadcasted_iota(jnp.int32, early.shape, 0)
        return jnp.where(rows < first.steps, early, jnp.roll(late, first.steps, 0))

    history = history._replace(counts=history.counts.plus(**first.counts._asdict()))
    return jax.tree.map(joined, first.history, history)
