"""What every bilevel solver shares: how it is run to the end, and its optax interface."""

import abc
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.newton import Estimate
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.loop.driver import Report
from jaxopt_rbo.loop.inputs import as_args
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart, Leaves
from jaxopt_rbo.manifolds.layout import as_point, variables_of


class Limits(NamedTuple):
    tol: Array | None
    max_steps: Array


class Run(Protocol):
    """A solver's state inside the driver."""

    @property
    def report(self) -> Report: ...
    @property
    def x(self) -> Chart: ...
    @property
    def estimate(self) -> Estimate: ...


class SolverState(NamedTuple):
    """The optax state of a bilevel solver.

    Attributes:
        steps: the updates made.
        value: the solver's latest estimate of the objective.
        grad_norm: the same for the norm of the hypergradient.
        status: the `Status` of the last update: RUNNING unless it converged or met a fault.
        counts: the oracle calls made.
        memory: what the method carries from one step to the next.
    """

    steps: Array
    value: Array
    grad_norm: Array
    status: Array
    counts: Counts
    memory: PyTree


class BilevelSolver(eqx.Module):
    """A method, as `rbo.solve` runs it and as an optax transformation of the pair (x, y)."""

    default_max_steps: ClassVar[int]

    @abc.abstractmethod
    def empty_memory(self, x: Array, y: Array) -> PyTree:
        """The memory before any step, given zero coordinates of x and of y."""

    @abc.abstractmethod
    def start(self, oracles: Oracles, x: Leaves, y: Leaves, memory: PyTree, report: Report) -> Run:
        """The state from which the driver ticks."""

    @abc.abstractmethod
    def tick(self, oracles: Oracles, limits: Limits, run: Any) -> Any:
        """Advance a run, and give it a final status once it has one."""

    @abc.abstractmethod
    def step(
        self, oracles: Oracles, run: Any, steps: Array
    ) -> tuple[Leaves, Leaves, PyTree, Report]:
        """One step from a fresh run, after `steps` others: the new x, y, memory and report."""

    def init(self, params: tuple[PyTree, PyTree]) -> SolverState:
        x, y = (variables_of(point) for point in _as_pair(params))
        dtype = jnp.result_type(*x, *y)
        memory = self.empty_memory(*(jnp.zeros(sum(a.size for a in z), dtype) for z in (x, y)))
        unknown = jnp.full((), jnp.nan, dtype)
        running = jnp.int32(Status.RUNNING)
        return SolverState(jnp.int32(0), unknown, unknown, running, Counts.zero(), memory)

    def update(
        self,
        updates: PyTree,
        state: SolverState,
        params: tuple[PyTree, PyTree] | None = None,
        *,
        problem: Bilevel | None = None,
        args: PyTree = (),
        has_aux: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        """The displacements of (x, y). The incoming `updates`, zeros or None, are not read."""
        if not isinstance(problem, Bilevel):
            raise TypeError(
                "Call update(updates, state, (x, y), problem=rbo.Bilevel(...), args=...)."
            )
        moves, state = _update(self, state, *_as_pair(params), problem, as_args(args), has_aux)
        return list(moves) if isinstance(params, list) else moves, state

    def begin(self, oracles: Oracles, x: Leaves, y: Leaves, memory: PyTree) -> Run:
        """`start`, with a status that says whether the points are on their manifolds."""
        valid = oracles.x_layout.contains(x) & oracles.y_layout.contains(y)
        status = first_status((valid, Status.RUNNING), otherwise=Status.INVALID_START)
        report = Report.start(status, oracles.blank_aux(), oracles.dtype)
        return self.start(oracles, x, y, memory, report)


@eqx.filter_jit
def _update(
    solver: BilevelSolver,
    state: SolverState,
    x: PyTree,
    y: PyTree,
    problem: Bilevel,
    args: tuple[Any, ...],
    has_aux: bool,
) -> tuple[tuple[PyTree, PyTree], SolverState]:
    oracles = Oracles(problem, x, y, args, has_aux)
    old = variables_of(x), variables_of(y)
    run = solver.begin(oracles, *old, state.memory)
    *new, memory, report = solver.step(oracles, run, state.steps)
    dx, dy = jax.tree.map(jnp.subtract, tuple(new), old)
    moves = oracles.x_layout.tangent_tree(dx), oracles.y_layout.tangent_tree(dy)
    counts = state.counts.plus(**report.counts._asdict())
    steps = state.steps + 1
    return moves, SolverState(steps, report.value, report.grad_norm, report.status, counts, memory)


def _as_pair(params: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(params, tuple | list) or len(params) != 2:
        raise TypeError(f"params must be the pair (x, y), got {type(params).__name__}.")
    pair = as_point(params[0], "x"), as_point(params[1], "y")
    floats = sum(isinstance(a, float) or eqx.is_inexact_array(a) for a in jax.tree.leaves(params))
    if floats != len(variables_of(pair)):
        raise TypeError(
            "params must hold float arrays: optax.apply_updates would round the steps of integers, "
            "and cannot add an array to a list. Use jnp.asarray(value, float)."
        )
    return pair
