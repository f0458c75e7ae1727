"""The optax interface of the solvers that evaluate their objective themselves."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.loop.inputs import as_args, as_params
from jaxopt_rbo.loop.solution import Report, SolverState
from jaxopt_rbo.loop.tracing import bind_keywords
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves


class SelfEvaluating(eqx.Module):
    """A solver that takes its objective as `value_fn`, as `optax.lbfgs` does."""

    manifold: PyTree = eqx.field(default=None, kw_only=True)
    """For `update`; `rbo.riemannian` sets it."""

    @abc.abstractmethod
    def init(self, params: PyTree) -> SolverState: ...

    @abc.abstractmethod
    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        """One step: the new point, the memory and a report."""

    def checked(self, params: PyTree) -> PyTree:
        """The point given to `init`. Raises if it is off its manifold."""
        x = as_params(params, "params")
        layout = Layout.of(x, self.manifold, "params")
        if any(map(is_curved, layout.manifolds)):
            layout.require(x)
        return x

    def update(
        self,
        updates: PyTree,
        state: SolverState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        args: PyTree = (),
        has_aux: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        """The displacement of one step. The incoming `updates` are not read."""
        if params is None or value_fn is None:
            raise TypeError("Call update(updates, state, params, value_fn=fn, args=...).")
        fn = bind_keywords(value_fn, extra_args)
        return _update(self, state, as_params(params, "params"), fn, as_args(args), has_aux)


@eqx.filter_jit
def _update(
    solver: SelfEvaluating,
    state: SolverState,
    x: PyTree,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    has_aux: bool,
) -> tuple[PyTree, SolverState]:
    objective = Objective(
        fn, x, solver.manifold, args, has_aux, name="value_fn", start_name="params"
    )
    point, memory, report = solver.advance(objective, objective.start, state)
    moves = jax.tree.map(jnp.subtract, point, objective.start)
    return objective.layout.tangent_tree(moves), state.after(report, memory)
