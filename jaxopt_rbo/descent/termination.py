"""When a run is done."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.loop.status import Status, first_status
lazy from jaxopt_rbo.descent.solver import Solver  # It imports this module.


class Termination[AnyOracle: Oracle](eqx.Module):
    """A stopping rule. Write `is_done`, and `init` if it needs a memory.

    The cap on steps, values that are not finite and a solver that is stuck end a run whatever the
    rule says.
    """

    reviews: ClassVar[bool] = False
    """Whether `review` has the last word on a run that has stopped."""

    def init(self, state: State) -> PyTree:
        """The rule's memory, which is `state.record`, before any evaluation."""
        return None

    @abc.abstractmethod
    def is_done(self, oracle: AnyOracle, state: State) -> tuple[Array, PyTree]:
        """After each evaluation: whether the run has converged, and the new memory."""

    def review(self, solver: Solver, oracle: AnyOracle, state: State) -> State:
        """A dearer look at a run that has stopped. It may set the status back to RUNNING."""
        return state

    def begin(self, oracle: AnyOracle, state: State) -> State:
        return state._replace(record=self.init(state))

    def check(self, oracle: AnyOracle, state: State) -> State:
        done, record = self.is_done(oracle, state)
        status = first_status((done, Status.CONVERGED), otherwise=Status.RUNNING)
        return state._replace(status=status, record=record)


class GradientNorm(Termination):
    """Stop once the gradient's norm is at most `tol`. This is what `tol=` means."""

    tol: Array | float

    def begin(self, oracle: Oracle, state: State) -> State:
        tol = jnp.asarray(self.tol, oracle.dtype)
        return state._replace(tol=tol, progress=state.progress._replace(target=tol))

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, None]:
        return oracle.gradient_bound(state) <= state.tol, None
