"""The optax interface of the solvers that evaluate their objective themselves."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver, begin, run
from jaxopt_rbo.descent.state import Progress, State
from jaxopt_rbo.descent.termination import GradientNorm
from jaxopt_rbo.loop.inputs import as_args, as_params
from jaxopt_rbo.loop.saving import with_modules, without_modules
from jaxopt_rbo.loop.solution import MinimizeCounts, Report, SolverState
from jaxopt_rbo.loop.statement import Goal, Start, Statement, run_program
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.loop.symmetry import as_quotients
from jaxopt_rbo.loop.tracing import bind_keywords
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Assigned, Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.manifolds.real_form import RealForm


class SelfEvaluating(eqx.Module):
    """A solver that takes its objective as `value_fn`, as `optax.lbfgs` does."""

    manifold: PyTree = eqx.field(default=None, kw_only=True)
    """For `update`; `rbo.riemannian` sets it."""

    @abc.abstractmethod
    def first_state(self, x: PyTree) -> SolverState:
        """The optax state at a point that has been checked."""

    @abc.abstractmethod
    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        """One step: the new point, the memory and a report."""

    def optax_init(self, params: PyTree) -> SolverState:
        x = as_params(params, "params")
        layout = Layout.of(x, self.manifold, "params")
        if any(map(is_curved, layout.manifolds)):
            layout.require(x)
        form = RealForm.of(x, layout)
        solver = dataclasses.replace(self, manifold=form.manifolds(layout))
        return without_modules(solver.first_state(form.encode(x)))

    def optax_update(
        self,
        updates: PyTree,
        state: SolverState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        args: PyTree = (),
        has_aux: bool = False,
        nonsmooth: tuple[Any, PyTree] = (None, None),
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        """The displacement of one step. The incoming `updates` are not read."""
        if params is None or value_fn is None:
            raise TypeError("Call update(updates, state, params, value_fn=fn, args=...).")
        goal = Goal(bind_keywords(value_fn, extra_args), "value_fn", has_aux)
        x = as_params(params, "params")
        # One step needs no symmetry, and finding one would cost more than the step.
        spaces = as_quotients(Assigned(Layout.of(x, self.manifold, "params").manifolds), False)
        start = Start(x, spaces, "params", *nonsmooth)
        solver = dataclasses.replace(self, manifold=None)
        moves, state = run_program(_update, [goal], [start], as_args(args), solver, state)
        return start.form().decode(moves), state


def _update(
    statement: Statement, solver: SelfEvaluating, state: SolverState
) -> tuple[PyTree, SolverState]:
    objective = Objective(statement)
    solver = dataclasses.replace(solver, manifold=statement.manifolds[0])
    fresh = jax.eval_shape(solver.first_state, statement.points[0])
    point, memory, report = solver.advance(objective, objective.start, with_modules(state, fresh))
    moves = objective.chart(objective.start).displacement(point)
    return objective.layout.tangent_tree(moves), without_modules(state.after(report, memory))


class Resumable(Solver, SelfEvaluating):
    """A solver whose memory depends only on the size of the point, so that optax can step it."""

    @abc.abstractmethod
    def empty_memory(self, size: int, dtype: jnp.dtype) -> PyTree:
        """The memory before any step, for this many coordinates."""

    def init(self, oracle: Oracle, x: Chart) -> PyTree:
        return self.empty_memory(sum(leaf.size for leaf in x.point), oracle.dtype)

    def first_state(self, x: PyTree) -> SolverState:
        x = variables_of(x)
        dtype = jnp.result_type(*x)
        memory = self.empty_memory(sum(leaf.size for leaf in x), dtype), Progress.start(dtype)
        return SolverState.start(MinimizeCounts.zero(), memory, dtype)

    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        memory, progress = state.memory
        rule = GradientNorm(0.0)
        start = carried_over(begin(self, objective, x, rule, 1, memory), progress)
        end, _ = run(self, objective, rule, start)
        status = first_status(
            (end.status == Status.MAX_STEPS, Status.RUNNING), otherwise=end.status
        )
        return end.x.point, (end.memory, end.progress), end.report._replace(status=status)


def carried_over(state: State, progress: Progress) -> State:
    """A fresh state with the progress of earlier updates, whose arguments may have been others."""
    fresh = state.progress
    progress = progress.forget_records()._replace(
        evaluations=fresh.evaluations, target=fresh.target
    )
    return state._replace(progress=progress)
