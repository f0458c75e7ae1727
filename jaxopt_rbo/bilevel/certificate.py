"""How a bilevel method without a line search ends: on its true hypergradient, not its own."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.hypergradient import Hypergradient, faced
from jaxopt_rbo.bilevel.newton import CAREFUL, CERTIFY, Accuracy
from jaxopt_rbo.bilevel.upper_verdict import UpperVerdict
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.state import State, Task
from jaxopt_rbo.descent.termination import GradientNorm, Termination
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.loop.status import Status, first_status

_FIRST_NOISY_CHECK = 64
_NEXT_REVIEW = 0.7
"""These methods are slow, so the verdict looks again once the squared gradient has halved."""


class Certificate(Termination):
    """Ends a run by its `tol`, or else by the verdict. The method's estimate says when to look.

    A noisy run with no `tol` can claim nothing, and only has y solved at its end.
    """

    tol: Array | None
    is_noisy: bool = eqx.field(static=True)
    possible: bool = eqx.field(static=True)
    """Whether there is one whole problem to certify."""

    reviews = True

    @property
    def _by_verdict(self) -> bool:
        return self.tol is None and not self.is_noisy

    def begin(self, oracle: Hypergradient, state: State) -> State:
        rule = (
            UpperVerdict()
            if self._by_verdict
            else GradientNorm(0 if self.tol is None else self.tol)
        )
        return rule.begin(oracle, state)

    def check(self, oracle: Hypergradient, state: State) -> State:
        return (UpperVerdict().check if self._by_verdict else super().check)(oracle, state)

    def is_done(self, oracle: Hypergradient, state: State) -> tuple[Array, None]:
        if not self.is_noisy:
            return state.grad_norm <= state.progress.target, None
        # One batch certifies nothing, and certificates are dear: they come when steps have doubled.
        doubled = (state.steps >= _FIRST_NOISY_CHECK) & (state.steps & (state.steps - 1) == 0)
        return doubled & (self.possible and self.tol is not None), None

    def review(self, solver: Solver, oracle: Hypergradient, state: State) -> State:
        if not self.possible:
            return state
        return when(~state.running, lambda state: self._certify(solver, oracle, state), state)

    def _certify(self, solver: Solver, oracle: Hypergradient, state: State) -> State:
        """Solve the inner problems properly here, and judge the point by what they give."""
        pending = jnp.where(state.status == Status.CONVERGED, state.limit, state.status)
        relative = 0.01 if self._by_verdict else 0.1
        accuracy = Accuracy(
            level=CAREFUL if self.is_noisy and self.tol is None else CERTIFY,
            # A stall is put down to rounding only if the gradient cannot be had to many digits.
            relative=jnp.where(state.status == Status.STALLED, 1e-3, relative),
            tol=state.tol,
            final=(pending != Status.RUNNING) | self._by_verdict,
        )
        here, checked = oracle.solve(state, state.x, accuracy, False, ~state.running)
        true, checked = here.inner, checked.at(faced(state.x, here), here)
        if self._by_verdict:
            status = jnp.where(true.ok, state.status, true.status)
            checked = UpperVerdict().review(solver, oracle, checked._replace(status=status))
            converged = checked.status == Status.CONVERGED
            pending = first_status((checked.running, Status.RUNNING), otherwise=pending)
            jumps = checked.task == Task.JUMP
            target = jnp.where(jumps, checked.progress.target, _NEXT_REVIEW * state.grad_norm)
        else:
            converged = true.certified & (oracle.gradient_bound(checked) <= state.tol)
            shrunk = state.grad_norm * jnp.minimum(0.95, divide(state.tol, checked.grad_norm))
            target = jnp.where(shrunk > 0, shrunk, -1)

        status = self._diagnose(oracle, state, checked, pending, converged)
        # The result takes the true solution, and the history keeps the method's own estimates.
        inner = select((status != Status.RUNNING) & true.ok, true, state.here.inner)
        checked = checked.at(state.x, state.here._replace(inner=inner))
        return checked._replace(status=status, progress=checked.progress._replace(target=target))

    def _diagnose(
        self, oracle: Hypergradient, state: State, checked: State, pending: Array, converged: Array
    ) -> Array:
        """The status. An estimate far from the truth points to the inner solve left unfinished."""
        own, true, stalled = state.here.inner, checked.here.inner, pending == Status.STALLED
        ended, noise = pending != Status.RUNNING, 10 * (true.error + oracle.rounding(state))
        misled = norm(own.gradient - true.gradient) > jnp.maximum(checked.grad_norm / 2, noise)
        misled &= ended & (not self.is_noisy)
        pairs = zip(own.y.point, true.y.point, strict=True)
        gaps = [norm(a - b) > 10 * oracle.precision.step * norm(b) for a, b in pairs]
        lagged = jnp.stack(gaps).any() & (stalled | ~state.memory.lower_finished)
        return first_status(
            (ended & ~stalled & (pending != Status.MAX_STEPS), pending),
            (converged, Status.CONVERGED),
            (~true.ok, true.status),
            (misled & ~own.ok, own.status),
            (misled & lagged, Status.LOWER_NOT_CONVERGED),
            (stalled & (checked.grad_norm <= 10 * noise), Status.PRECISION_LIMIT),
            otherwise=pending,
        )
