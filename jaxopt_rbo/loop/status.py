"""Why a run stopped."""

import enum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.cg import CGFlag


class Status(enum.IntEnum):
    """How a run ended. Batched and traced statuses are integer arrays that compare with these."""

    CONVERGED = 0
    RUNNING = 1
    MAX_STEPS = 2
    PRECISION_LIMIT = 3
    STALLED = 4
    DIVERGED = 5
    NON_FINITE = 6
    INVALID_START = 7
    LOWER_NOT_CONVERGED = 8
    LOWER_DIVERGED = 9
    LOWER_NOT_MINIMUM = 10
    SINGULAR_HESSIAN = 11
    LINEAR_NOT_CONVERGED = 12
    LINEAR_DIVERGED = 13
    BUDGET_SPENT = 14
    SETTLED = 15
    LOWER_LAGGING = 16
    DAMPED = 17

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


_MESSAGES = {
    Status.CONVERGED: "The run reached a minimum, or met its tolerance or target.",
    Status.RUNNING: "The solver has not stopped, and has met no fault.",
    Status.MAX_STEPS: (
        "The steps ran out. Raise max_steps or tol, or continue from this point. On batches, it "
        "may help more to bring the unknowns to like scales. A run also crawls at a kink, as of "
        "abs or clip: state those with penalty= and bounds=."
    ),
    Status.PRECISION_LIMIT: (
        "Rounding hides any further progress, and this point may not be a minimum. Use float64 if "
        "this was float32, or raise tol if you gave one."
    ),
    Status.STALLED: (
        "The run stopped making progress. It may have met a kink, as of abs, clip or maximum, or "
        "the edge of a domain: state those with penalty= and bounds=. Otherwise lower the learning "
        "rate, if there is one, and check that the estimator, if you chose one, is accurate "
        "enough. For a search, try another scale."
    ),
    Status.DIVERGED: (
        "The iterates ran away. Lower the learning rate, if there is one; check the objective's "
        "sign, and that it has a minimum (a log density, a finite mass)."
    ),
    Status.NON_FINITE: (
        "An objective or a derivative is NaN or infinite. Check the data and the starting point, "
        "and that the objective is defined wherever steps or samples can go."
    ),
    Status.INVALID_START: "A starting point is not finite, off its manifold, or out of bounds.",
    Status.LOWER_NOT_CONVERGED: (
        "The lower solve did not converge. Give it more steps, and check that the lower objective "
        "is smooth and has a minimum."
    ),
    Status.LOWER_DIVERGED: "The lower steps raised the lower objective. Make them smaller.",
    Status.LOWER_NOT_MINIMUM: (
        "The lower Hessian has negative curvature, so y is not a minimum. Start y elsewhere, and "
        "check that the lower objective is bounded below."
    ),
    Status.SINGULAR_HESSIAN: (
        "The lower Hessian is singular to working precision, so x does not determine y. Add a "
        "small penalty on all of y, or use float64 if this was float32."
    ),
    Status.LINEAR_NOT_CONVERGED: (
        "The linear system in the lower Hessian did not converge. Give it more steps or a "
        "preconditioner, or rescale y."
    ),
    Status.LINEAR_DIVERGED: "The steps on the linear system blew up. Lower their step size.",
    Status.BUDGET_SPENT: (
        "The evaluations ran out; this is the best point seen. Raise budget, or search again from "
        "here with a smaller scale."
    ),
    Status.SETTLED: (
        "x has settled within the noise of its batches, which certify nothing more. For a sharper "
        "x, use larger batches."
    ),
    Status.LOWER_LAGGING: (
        "y is still on its way, so x may be wrong. Standardise the data, give the solver a faster "
        "lower optimiser, or raise max_steps (for rbo.unrolling, its steps)."
    ),
    Status.DAMPED: (
        "The lower Hessian is singular or indefinite, so the run went on with a damped "
        "hypergradient, and nothing is certified. Judge x by solving the lower problem afresh. For "
        "an exact result, penalise all of y, or use float64 if this was float32."
    ),
}


def first_status(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike) -> Array:
    """The status of the first case whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, value in reversed(cases):
        status = jnp.where(condition, jnp.asarray(value, jnp.int32), status)
    return status


def is_any(status: Array, *members: Status) -> Array:
    return jnp.isin(status, jnp.array(members, jnp.int32))


def linear_status(flag: Array) -> Array:
    """The status that a linear solve in the lower Hessian gives; RUNNING if it was solved."""
    statuses = {
        CGFlag.SOLVED: Status.RUNNING,
        CGFlag.UNFINISHED: Status.LINEAR_NOT_CONVERGED,
        CGFlag.SINGULAR: Status.SINGULAR_HESSIAN,
        CGFlag.INDEFINITE: Status.LOWER_NOT_MINIMUM,
        CGFlag.NON_FINITE: Status.NON_FINITE,
    }
    return jnp.array([statuses[key] for key in CGFlag], jnp.int32)[flag]
