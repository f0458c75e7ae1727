"""When to measure the curvature for a solver that uses it, and how in a run with a `tol`."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import GradientNorm
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.costs import Cost
from jaxopt_rbo.linalg.curvature import DENSE_LIMIT, Curvature
from jaxopt_rbo.loop.status import Status

_DIAGONAL_PRICE, _NEVER = 100, 2**31 - 1


def first_due(model: Curvature, cost: Cost) -> int:
    """The evaluations before a first model. An easy run may end sooner, and never pay for one."""
    if not model.is_dense:
        return model.price(cost) if model.leaves else _DIAGONAL_PRICE
    late = 2 * _longest_wait(model)
    # Where the data is the cost, a Hessian is a few gradients and spares many.
    return late if cost.is_slight else min(late, model.price(cost) // 4)


def interval(model: Curvature, cost: Cost, evaluations: Array) -> Array | int:
    """The evaluations until the next: what a dense model costs, or a multiple of those so far."""
    if not model.is_dense:
        return 3 * evaluations if model.leaves else evaluations
    longest = _longest_wait(model)
    return longest if cost.is_slight else min(longest, max(3, model.price(cost)))


def _longest_wait(model: Curvature) -> int:
    return max(8, len(model.factor) // 4)


def repays(oracle: Oracle, size: int) -> bool:
    """Whether a run with a `tol` is likely to gain more by a model than it takes to compile."""
    return oracle.cost.is_dear or (size <= DENSE_LIMIT and not oracle.cost.is_slight)


class Steered(GradientNorm):
    """`GradientNorm`, which also keeps a model of the curvature.

    A run that gets stuck with a model goes on without any.

    The record is the moves made so far, and the count of evaluations at which a model is due.
    """

    reviews = True

    def begin(self, oracle: Oracle, state: State) -> State:
        model = _identity(oracle, state)
        record = state.steps, jnp.int32(first_due(model, oracle.cost))
        return super().begin(oracle, state)._replace(record=record, model=model)

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, PyTree]:
        steps, due = state.record
        pauses = (state.steps > steps) & state.goes_on & (state.progress.evaluations >= due)
        return super().is_done(oracle, state)[0] | pauses, (state.steps, due)

    def review(self, solver: Solver, oracle: Oracle, state: State) -> State:
        def rebuild(state: State) -> State:
            assert state.model is not None
            magnitudes = state.x.magnitudes()
            magnitudes = jnp.where(magnitudes > 0, magnitudes, 1)
            hessian, calls = oracle.hessian(state, magnitudes, False)
            model, more = state.model.rebuilt(hessian)
            evaluations = state.progress.evaluations
            state = state._replace(
                model=model,
                counts=jax.tree.map(lambda *each: sum(each), state.counts, calls, more),
                record=(state.steps, evaluations + interval(model, oracle.cost, evaluations)),
                status=state.limit,
            )
            if solver.uses_model and model.is_dense:
                newton = state.x.shortened(-state.x.project(model.apply(state.gradient)))
                state = state._replace(direction=jnp.where(model.built, newton, state.direction))
            return solver.resume(state)

        assert state.model is not None
        misled = state.is_stuck & (state.status == state.obstacle) & state.model.built
        plain = state.repeated(evaluate=misled, certify=jnp.bool_(False))._replace(
            model=_identity(oracle, state), record=(state.steps, jnp.int32(_NEVER))
        )
        state = select(misled, solver.resume(plain), state)
        paused = (state.status == Status.CONVERGED) & (state.grad_norm > state.tol)
        return when(paused, rebuild, state)


def _identity(oracle: Oracle, state: State) -> Curvature:
    return Curvature.identity(state.x.packing.shapes, oracle.dtype, cost=oracle.cost)
