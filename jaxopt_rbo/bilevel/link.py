"""The hypergradient as the first link of an optax chain."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.estimator import Inner, InnerMemory
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.descent.implicit import without_derivatives
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.dense import norm
from jaxopt_rbo.loop.inputs import as_args, as_params
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.loop.statement import Statement, run_program, with_constants
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.layout import variables_of, zero_coordinates
from jaxopt_rbo.manifolds.real_form import conjugated


class LinkState(NamedTuple):
    """The optax state of `hypergradient_link`.

    Attributes:
        y: the float arrays of the lower solution at the last x that the link saw.
        steps: the updates made.
        value: the upper objective there.
        grad_norm: the Riemannian norm of the hypergradient there.
        status: RUNNING, or the fault of the last update.
        counts: the oracle calls made.
        memory: the warm start of the linear system, and the like.
    """

    y: PyTree
    steps: Array
    value: Array
    grad_norm: Array
    status: Array
    counts: Counts
    memory: InnerMemory


class Link(eqx.Module):
    """See `hypergradient_link`."""

    problem: Bilevel
    y0: PyTree
    inner: Inner
    has_aux: bool = eqx.field(static=True)

    def init(self, params: PyTree) -> LinkState:
        starts = self.problem.starts(as_params(params, "params"), self.y0, "params", "y0")
        for start in starts:
            start.require()
        x, y = starts[0].variables(), jax.tree.map(jnp.copy, starts[1].variables())
        v = zero_coordinates(y, x)
        unknown, running = jnp.full((), jnp.inf, v.dtype), jnp.int32(Status.RUNNING)
        memory = self.inner.empty_memory(variables_of(y), v)
        return LinkState(
            starts[1].form().decode(y),
            jnp.int32(0),
            unknown,
            unknown,
            running,
            Counts.zero(),
            memory,
        )

    def update(
        self,
        updates: PyTree,
        state: LinkState,
        params: PyTree = None,
        *,
        args: PyTree = (),
        **extra_args: Any,
    ) -> tuple[PyTree, LinkState]:
        """The Euclidean hypergradient. The incoming `updates`, zeros or None, are not read."""
        if params is None:
            raise TypeError("The link needs x: call update(None, state, x, args=...).")
        x, y = as_params(params, "params"), with_constants(state.y, self.y0)
        goals, starts = self.problem.goals(self.has_aux), self.problem.starts(x, y, "params", "y0")
        settings = self.inner, state._replace(y=None)
        gradient, state = run_program(_link, goals, starts, as_args(args), *settings)
        x_form, y_form = (start.form() for start in starts)
        return conjugated(x_form.decode(gradient)), state._replace(y=y_form.decode(state.y))


def _link(statement: Statement, inner: Inner, state: LinkState) -> tuple[PyTree, LinkState]:
    oracles = Oracles(statement)

    def run() -> tuple[PyTree, LinkState]:
        chart, y = oracles.unbounded_chart(oracles.start[0]), oracles.y_chart(oracles.start[1])
        found = inner.visit(oracles, chart, y, state.memory, state.steps, jnp.bool_(True))
        h = found.estimate
        if oracles.x_layout.kinks is not None:
            # A first link cannot keep x inside, but must not pass a chain that does not.
            inside = oracles.x_layout.contains(chart.point)
            h = h._replace(status=first_status((inside, h.status), otherwise=Status.INVALID_START))
        # A fixed number of linear steps leaves the system unfinished by design.
        trusted = found.usable & (h.ok | (h.status == Status.LINEAR_NOT_CONVERGED))
        point, memory = select(trusted, (h.y.point, found.memory), (y.point, state.memory))
        euclidean = chart.covector(jnp.where(trusted, h.gradient, jnp.nan))
        return oracles.x_layout.tangent_tree(euclidean), LinkState(
            oracles.y_layout.tangent_tree(point),
            state.steps + 1,
            h.value,
            norm(h.gradient),
            h.status,
            jax.tree.map(jnp.add, state.counts, found.counts),
            memory,
        )

    return without_derivatives(run, "The hypergradient link cannot be differentiated.")
