"""Bilevel methods without a line search, as step rules."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.certificate import Certificate
from jaxopt_rbo.bilevel.estimator import Visit
from jaxopt_rbo.bilevel.hypergradient import Hypergradient, as_evaluation
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.solver import BilevelSolver, Job
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.step_rule import Plan, StepRule
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.loop.solution import Report, SolverState
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class _OuterMemory(NamedTuple):
    method: PyTree
    lower_finished: Array


class OuterLoop(BilevelSolver, StepRule):
    """A method that estimates the hypergradient at each x, and steps without looking back."""

    exponential: bool = eqx.field(static=True, default=False, kw_only=True)

    default_max_steps = 10_000

    @property
    def shares_lower_problem(self) -> bool:
        """Whether batches sample one lower problem, rather than each posing its own."""
        return True

    @property
    def is_stochastic(self) -> bool:
        """Whether its estimates wander even without batches."""
        return False

    @abc.abstractmethod
    def visit(
        self, oracles: Oracles, x: Chart, y: Chart, memory: PyTree, step: Array, enabled: Array
    ) -> tuple[Visit, Array]:
        """The inner work at x, with the method's new memory; and the step to take from x."""

    def is_noisy(self, oracle: Hypergradient) -> bool:
        oracles = oracle.oracles
        return self.is_stochastic or oracles.sampled is not None or oracles.fresh is not None

    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        oracle = Hypergradient(oracles)
        noisy, whole = self.is_noisy(oracle), bool(oracles.whole) and self.shares_lower_problem
        whole &= oracles.fresh is None
        return Job(self, oracle, Certificate(tol, noisy, possible=whole or not noisy))

    def init(self, oracle: Hypergradient, x: Chart) -> _OuterMemory:
        layouts = oracle.oracles.x_layout, oracle.oracles.y_layout
        trees = (
            layout.tangent_tree(packs)
            for layout, packs in zip(layouts, oracle.oracles.start, strict=True)
        )
        return _OuterMemory(self.empty_memory(*trees), jnp.bool_(False))

    def arrive(self, state: State) -> Chart:
        return state.x.moved_to(state.x.move(state.direction, self.exponential))

    def plan(self, oracle: Hypergradient, state: State, x: Chart) -> Plan:
        y, memory = state.here.inner.y, state.memory.method
        found, step = self.visit(oracle.oracles, x, y, memory, state.steps + 1, state.running)
        return Plan(
            as_evaluation(found.estimate),
            step,
            _OuterMemory(found.memory, found.lower_finished),
            state.counts.plus(**found.counts._asdict()),
            first_status((found.usable, Status.RUNNING), otherwise=found.estimate.status),
        )

    def step(self, oracle: Hypergradient, before: State) -> State:
        state = super().step(oracle, before)
        if self.is_noisy(oracle):
            return state
        change = state.gradient - state.x.project(
            before.x.mirror(before.direction, before.gradient)
        )
        progress = state.progress.bend(
            before.direction, change, state.x.extent(), before.steps >= 0, oracle.precision
        )
        return state._replace(progress=progress)

    def advance(
        self, oracles: Oracles, saved: SolverState
    ) -> tuple[Leaves, Leaves, PyTree, Report]:
        job = self.job(oracles, jnp.zeros(()))
        state = job.begin(self.default_max_steps)
        memory = state.memory._replace(method=saved.memory)
        state = state._replace(steps=saved.steps - 1, memory=memory)
        here, step, memory, counts, fault, _ = self.plan(job.oracle, state, state.x)
        moved = state.x.move(step, self.exponential), here.inner.y.point, memory.method
        kept = select(
            state.running & (fault == Status.RUNNING), moved, (*oracles.start, saved.memory)
        )
        status = jnp.where(state.running, here.fault, state.status)
        return *kept, state.at(state.x, here)._replace(counts=counts, status=status).report
