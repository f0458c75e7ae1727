"""What every bilevel solver shares: how it is run to the end, and its optax interface."""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.hypergradient import Hypergradient
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.problem import Bilevel, as_level_batches
from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.descent.solver import Solver, begin
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.complex import real_entries
from jaxopt_rbo.loop.inputs import as_args, as_params
from jaxopt_rbo.loop.solution import Counts, Report, SolverState
from jaxopt_rbo.loop.statement import Statement, run_program
from jaxopt_rbo.manifolds.layout import zero_coordinates
from jaxopt_rbo.manifolds.packing import Leaves


class Job(NamedTuple):
    """The three parts of a run."""

    solver: Solver
    oracle: Hypergradient
    termination: Termination

    def begin(self, max_steps: Array | int) -> State:
        (x, y), y_layout = self.oracle.oracles.start, self.oracle.oracles.y_layout
        return begin(
            self.solver, self.oracle, x, self.termination, max_steps, valid=y_layout.contains(y)
        )


class BilevelSolver(eqx.Module):
    """A method, as `rbo.solve` runs it and as an optax transformation of the pair (x, y)."""

    default_max_steps: ClassVar[int]
    together: ClassVar[Together] = Together.ALSO_IF_TINY
    takes_model_state: ClassVar[bool] = False

    @abc.abstractmethod
    def empty_memory(self, x: PyTree, y: PyTree) -> PyTree:
        """The memory before any step, given the variables of the starts."""

    @abc.abstractmethod
    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        """How to run the method on this problem."""

    @abc.abstractmethod
    def advance(
        self, oracles: Oracles, saved: SolverState
    ) -> tuple[Leaves, Leaves, PyTree, Report]:
        """One step of an optax loop: the new x, y and memory, and a report."""

    @property
    def takes_fresh_starts(self) -> bool:
        """Whether each outer step can begin from a newly drawn y."""
        return False

    def model_state(self, state: State) -> PyTree:
        """The last state of a model that has one."""
        return None

    def optax_init(self, params: tuple[PyTree, PyTree]) -> SolverState:
        pair = eqx.filter(_as_pair(params), eqx.is_inexact_array)
        x, y = jax.tree.map(real_entries, pair)
        return SolverState.start(
            Counts.zero(), self.empty_memory(x, y), zero_coordinates(x, y).dtype
        )

    def optax_update(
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
        goals, starts = problem.goals(has_aux, sources), problem.starts(x, y, "x", "y")
        forms = [start.form() for start in starts]
        if any(form.pairs for form in forms):
            # `init` sees no manifold, so its state treats the two factors as two variables.
            raise TypeError("For a pair on LowRank, use rbo.solve or rbo.hypergradient_link.")
        moves, state = run_program(_update, goals, starts, as_args(args), self, state, key)
        moves = tuple(form.decode(move) for form, move in zip(forms, moves, strict=True))
        return list(moves) if isinstance(params, list) else moves, state


def _update(
    statement: Statement, solver: BilevelSolver, state: SolverState, key: Array | None
) -> tuple[tuple[PyTree, PyTree], SolverState]:
    oracles = Oracles(statement, key)
    step = functools.partial(solver.advance, oracles, state)
    advice = "A bilevel solver's update cannot be differentiated. Differentiate rbo.solve instead."
    *new, memory, report = without_derivatives(step, advice, solver.together)
    dx = oracles.x_chart(oracles.start[0]).displacement(new[0])
    dy = oracles.y_chart(oracles.given_y).displacement(new[1])
    moves = oracles.x_layout.tangent_tree(dx), oracles.y_layout.tangent_tree(dy)
    return moves, state.after(report, memory)


def _as_pair(params: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(params, tuple | list) or len(params) != 2:
        raise TypeError(f"params must be the pair (x, y), got {type(params).__name__}.")
    return as_params(params[0], "x"), as_params(params[1], "y")
