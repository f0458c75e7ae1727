"""What every bilevel solver shares: how it is run to the end, and its optax interface."""

import abc
from typing import Any, ClassVar, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.newton import Estimate
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.problem import Bilevel, LevelBatches, as_level_batches
from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.inputs import as_args, as_params
from jaxopt_rbo.loop.solution import Counts, Report, SolverState
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import zero_coordinates
from jaxopt_rbo.manifolds.packing import Leaves


class Run(Protocol):
    """A solver's state inside the driver."""

    @property
    def report(self) -> Report: ...
    @property
    def x(self) -> Chart: ...
    @property
    def estimate(self) -> Estimate: ...


class BilevelSolver(eqx.Module):
    """A method, as `rbo.solve` runs it and as an optax transformation of the pair (x, y)."""

    default_max_steps: ClassVar[int]
    together: ClassVar[Together] = Together.ALSO_IF_TINY

    @abc.abstractmethod
    def empty_memory(self, x: PyTree, y: PyTree) -> PyTree:
        """The memory before any step, given the variables of the starts."""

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
        x, y = eqx.filter(_as_pair(params), eqx.is_inexact_array)
        return SolverState.start(
            Counts.zero(), self.empty_memory(x, y), zero_coordinates(x, y).dtype
        )

    def update(
        self,
        updates: PyTree,
        state: SolverState,
        params: tuple[PyTree, PyTree] | None = None,
        *,
        problem: Bilevel | None = None,
        args: PyTree = (),
        batches: PyTree = None,
        key: Array | None = None,
        has_aux: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        """The displacements of (x, y). The incoming `updates`, zeros or None, are not read."""
        if not isinstance(problem, Bilevel):
            raise TypeError(
                "Call update(updates, state, (x, y), problem=rbo.Bilevel(...), args=...)."
            )
        (x, y), sources = _as_pair(params), as_level_batches(batches, key)
        moves, state = _update(self, state, x, y, problem, as_args(args), has_aux, sources, key)
        return list(moves) if isinstance(params, list) else moves, state

    def begin(self, oracles: Oracles, x: Leaves, y: Leaves, memory: PyTree) -> Run:
        """`start`, with a status that says whether the points are on their manifolds."""
        valid = oracles.x_layout.contains(x) & oracles.y_layout.contains(y)
        status = first_status((valid, Status.RUNNING), otherwise=Status.INVALID_START)
        report = Report.start(status, Counts.zero(), oracles.blank_aux(), oracles.dtype)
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
    batches: LevelBatches | None,
    key: Array | None,
) -> tuple[tuple[PyTree, PyTree], SolverState]:
    oracles = Oracles(problem, x, y, args, has_aux, batches, key, start_names=("x", "y"))

    def step() -> tuple[Leaves, Leaves, PyTree, Report]:
        return solver.step(
            oracles, solver.begin(oracles, *oracles.start, state.memory), state.steps
        )

    advice = "A bilevel solver's update cannot be differentiated. Differentiate rbo.solve instead."
    *new, memory, report = without_derivatives(step, advice, solver.together)
    dx, dy = jax.tree.map(jnp.subtract, tuple(new), oracles.start)
    moves = oracles.x_layout.tangent_tree(dx), oracles.y_layout.tangent_tree(dy)
    return moves, state.after(report, memory)


def _as_pair(params: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(params, tuple | list) or len(params) != 2:
        raise TypeError(f"params must be the pair (x, y), got {type(params).__name__}.")
    return as_params(params[0], "x"), as_params(params[1], "y")
