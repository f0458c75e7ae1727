"""The protocol of a solver, and running one to the end."""

import abc
import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.descent.implicit import run_frozen
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import Progress, State, Task
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop import driver
from jaxopt_rbo.loop.solution import History
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class Solver[AnyOracle: Oracle](eqx.Module):
    """A way to minimise: `init`, and a `step` that evaluates the objective once.

    A solver never decides that it is done. If it cannot go on, it sets the state's `obstacle`.
    """

    together: ClassVar[Together] = Together.ON_SHARED_DATA
    takes_batches: ClassVar[bool] = False
    """Whether it steps on one batch at a time, and can be unrolled."""

    @property
    def any_order(self) -> bool:
        """Whether it never reads a coordinate by its index, so that sharded ones can stay put."""
        return False

    @property
    def needs_gradient(self) -> bool:
        return True

    @property
    def uses_model(self) -> bool:
        """Whether its steps follow the curvature that the termination measures."""
        return False

    @property
    def is_preconditioned(self) -> bool:
        """Whether that curvature speeds it up, in its steps or only in its linear solves."""
        return self.uses_model

    @abc.abstractmethod
    def init(self, oracle: AnyOracle, x: Chart) -> PyTree:
        """The memory before any step."""

    @abc.abstractmethod
    def step(self, oracle: AnyOracle, state: State) -> State:
        """Evaluate one point, move there or not, and plan the next `direction`."""

    def resume(self, state: State) -> State:
        """Go on after a review, which may have set the `model`, the `direction` and the `task`."""
        return state

    def may_stop(self, state: State) -> ArrayLike:
        """Whether a minimum would be a reason to stop."""
        return True

    def finish(self, oracle: AnyOracle, state: State) -> State:
        """The result of a run that has ended."""
        return state


def takes_any_order(settings: PyTree) -> bool:
    """Whether every solver among these settings does."""
    nodes = jax.tree.leaves(settings, is_leaf=lambda node: isinstance(node, Solver))
    return all(node.any_order for node in nodes if isinstance(node, Solver))


def begin(
    solver: Solver,
    oracle: Oracle,
    x: Leaves,
    termination: Termination,
    max_steps: ArrayLike,
    memory: PyTree = None,
    valid: ArrayLike = True,
) -> State:
    """The state before any evaluation. A start that is off its manifold has ended already."""
    valid, chart = oracle.layout.contains(x) & valid, oracle.layout.chart(x, oracle.dtype)
    here, extent = oracle.blank(chart), chart.extent()
    state = State(
        x=chart,
        here=here,
        grad_norm=here.value,
        steps=jnp.int32(-1),
        status=first_status((valid, Status.RUNNING), otherwise=Status.INVALID_START),
        counts=oracle.no_calls(),
        direction=jnp.zeros_like(extent),
        task=jnp.int32(Task.EVALUATE),
        obstacle=jnp.int32(Status.RUNNING),
        progress=Progress.start(oracle.dtype),
        memory=solver.init(oracle, chart) if memory is None else memory,
        tol=jnp.zeros((), oracle.dtype),
        max_steps=jnp.asarray(max_steps, jnp.int32),
        first_size=jnp.maximum(norm(jax.lax.stop_gradient(extent)), 1),
        cache=oracle.empty_cache(),
    )
    return termination.begin(oracle, state)


def run(
    solver: Solver,
    oracle: Oracle,
    termination: Termination,
    state: State,
    history_steps: int | None = None,
    bar: Array | None = None,
    moves: int | None = None,
) -> tuple[State, History | None]:
    """Step until the termination, or an obstacle, ends the run."""
    step = functools.partial(_step, solver, oracle, termination)
    review = functools.partial(termination.review, solver, oracle) if termination.reviews else None
    state, history = driver.run(step, state, history_steps, bar, review, moves)
    return solver.finish(oracle, state), history


def unroll(
    solver: Solver,
    oracle: Oracle,
    termination: Termination,
    state: State,
    steps: int,
    history: bool,
) -> tuple[State, History | None]:
    """`run` for a step rule, in a form that reverse mode can go through. It makes no jumps."""

    def step(state: State) -> State:
        state = _step(solver, oracle, termination, state)
        if not termination.reviews:
            return state
        seen, _ = run_frozen(lambda: termination.review(solver, oracle, state))
        return seen._replace(
            x=state.x, direction=state.direction, memory=state.memory, here=state.here
        )

    state, rows = driver.unroll(step, state, steps, history)
    return solver.finish(oracle, state), rows


def _step(solver: Solver, oracle: Oracle, termination: Termination, before: State) -> State:
    state = solver.step(oracle, before)
    progress, eps = state.progress, oracle.precision.eps
    state = state._replace(progress=progress._replace(evaluations=progress.evaluations + 1))
    # An unrolled derivative must not pass through the tests, whose unused branches hold NaN.
    seen = termination.check(oracle, jax.lax.stop_gradient(state))
    # Only the range of the dtype can tell that a value or a point has run away.
    # A start near a maximum of value 0 has no scale of its own.
    sank = (
        seen.value < -jnp.maximum(jnp.abs(progress.first_value) + progress.first_norm, 1) / eps**2
    )
    fled = norm(seen.x.extent()) > seen.first_size / eps**2
    broken = ~(jnp.isfinite(seen.value) & jnp.isfinite(seen.grad_norm))
    status = first_status(
        (broken & (seen.obstacle == Status.RUNNING), Status.NON_FINITE),
        (sank | fled, Status.DIVERGED),
        (~(seen.is_stuck | (seen.obstacle == Status.RUNNING)), seen.obstacle),
        (~seen.running & solver.may_stop(seen), seen.status),
        otherwise=seen.limit,
    )
    state = state._replace(status=status, record=seen.record, progress=seen.progress)
    return oracle.confirm(before, state)
