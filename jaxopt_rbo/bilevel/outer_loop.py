"""Bilevel methods without a line search, as step rules; and the certificate that ends them."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.estimator import Visit
from jaxopt_rbo.bilevel.hypergradient import Hypergradient, as_evaluation
from jaxopt_rbo.bilevel.newton import CAREFUL, CERTIFY, Accuracy
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.solver import BilevelSolver, Job
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.step_rule import Plan, StepRule
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.descent.verdict import termination_for
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.loop.solution import Report, SolverState
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves

_FIRST_NOISY_CHECK = 64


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
        return self.is_stochastic or oracle.oracles.sampled is not None

    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        oracle = Hypergradient(oracles)
        if not self.is_noisy(oracle):
            return Job(self, oracle, Certificate(termination_for(tol)))
        possible = bool(oracles.whole) and self.shares_lower_problem
        rule = GradientNorm(-1.0 if tol is None else tol)
        return Job(self, oracle, Certificate(rule, is_noisy=True, possible=possible))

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
        state = job.begin(1)
        memory = state.memory._replace(method=saved.memory)
        state = state._replace(steps=saved.steps - 1, memory=memory)
        here, step, memory, counts, fault = self.plan(job.oracle, state, state.x)
        moved = state.x.move(step, self.exponential), here.inner.y.point, memory.method
        kept = select(
            state.running & (fault == Status.RUNNING), moved, (*oracles.start, saved.memory)
        )
        status = jnp.where(state.running, here.fault, state.status)
        return *kept, state.at(state.x, here)._replace(counts=counts, status=status).report


class Certificate(Termination):
    """Ends a run by `rule`, on its true hypergradient. Its own estimate says when to look."""

    rule: Termination
    is_noisy: bool = eqx.field(static=True, default=False)
    possible: bool = eqx.field(static=True, default=True)
    """Whether there is one whole problem to certify."""

    reviews = True

    def begin(self, oracle: Hypergradient, state: State) -> State:
        return self.rule.begin(oracle, state)

    def check(self, oracle: Hypergradient, state: State) -> State:
        return (self.rule.check if self.rule.reviews else super().check)(oracle, state)

    def is_done(self, oracle: Hypergradient, state: State) -> tuple[Array, None]:
        if not self.is_noisy:
            return state.grad_norm <= state.progress.target, None
        # One batch certifies nothing, and certificates are dear: they come when steps have doubled.
        doubled = (state.steps >= _FIRST_NOISY_CHECK) & (state.steps & (state.steps - 1) == 0)
        return doubled & (state.tol >= 0) & self.possible, None

    def review(self, solver: Solver, oracle: Hypergradient, state: State) -> State:
        if not self.possible:
            return state
        return when(~state.running, lambda state: self._certify(solver, oracle, state), state)

    def _certify(self, solver: Solver, oracle: Hypergradient, state: State) -> State:
        """Solve the inner problems properly here. A run that goes on keeps its own estimates."""
        own, stalled = state.here.inner, state.status == Status.STALLED
        pending = jnp.where(state.status == Status.CONVERGED, state.limit, state.status)
        ended = pending != Status.RUNNING
        accuracy = Accuracy(
            # A noisy run with no tol can claim nothing, so it is spared the dearest checks.
            level=jnp.where(state.tol < 0, CAREFUL, CERTIFY),
            # A stall is put down to rounding only if the gradient cannot be had to many digits.
            relative=jnp.where(stalled, 1e-3, 0.01 if self.rule.reviews else 0.1),
            tol=jnp.maximum(state.tol, 0),
            final=ended | self.rule.reviews,
        )
        here, checked = oracle.solve(state, state.x, accuracy, False, ~state.running)
        true, checked = here.inner, checked.at(state.x, here)
        noise = 10 * (true.error + oracle.rounding(state))
        if self.rule.reviews:
            status = jnp.where(true.ok, state.status, true.status)
            checked = self.rule.review(solver, oracle, checked._replace(status=status))
            converged = checked.status == Status.CONVERGED
            pending = first_status((checked.running, Status.RUNNING), otherwise=pending)
            # These methods are slow, so a near miss gets another look soon.
            jumps = checked.task == Task.JUMP
            target = jnp.where(jumps, checked.progress.target, 0.7 * state.grad_norm)
        else:
            converged = true.certified & (oracle.gradient_bound(checked) <= state.tol)
            shrunk = state.grad_norm * jnp.minimum(0.95, divide(state.tol, checked.grad_norm))
            target = jnp.where(shrunk > 0, shrunk, -1)

        # An estimate far from the truth points to the inner solve that was left unfinished.
        misled = norm(own.gradient - true.gradient) > jnp.maximum(checked.grad_norm / 2, noise)
        misled &= (pending != Status.RUNNING) & (not self.is_noisy)
        pairs = zip(own.y.point, true.y.point, strict=True)
        gaps = [norm(a - b) > 10 * oracle.precision.step * norm(b) for a, b in pairs]
        lagged = jnp.stack(gaps).any() & (stalled | ~state.memory.lower_finished)
        broke = ended & (pending != Status.RUNNING) & ~stalled & (pending != Status.MAX_STEPS)
        status = first_status(
            (broke, pending),
            (converged, Status.CONVERGED),
            (~true.ok, true.status),
            (misled & ~own.ok, own.status),
            (misled & lagged, Status.LOWER_NOT_CONVERGED),
            (
                (pending == Status.STALLED) & (checked.grad_norm <= 10 * noise),
                Status.PRECISION_LIMIT,
            ),
            otherwise=pending,
        )
        # The result takes the true solution, and the history keeps the method's own estimates.
        here = state.here._replace(inner=select((status != Status.RUNNING) & true.ok, true, own))
        progress = checked.progress._replace(target=target)
        return checked.at(state.x, here)._replace(status=status, progress=progress)
