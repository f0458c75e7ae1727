"""The default bilevel solver: the L-BFGS loop, over the hypergradient's oracle."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.bilevel.bundle import PiecewiseHypergradient, PiecewiseVerdict
from jaxopt_rbo.bilevel.confined import ConfinedLBFGS
from jaxopt_rbo.bilevel.hessian_solver import Preconditioner, UserPreconditioner
from jaxopt_rbo.bilevel.hypergradient import Cache, RefinedHypergradient
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.solver import BilevelSolver, Job
from jaxopt_rbo.bilevel.upper_verdict import upper_termination
from jaxopt_rbo.descent.adapter import carried_over
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.solver import run
from jaxopt_rbo.descent.state import Progress
from jaxopt_rbo.loop.solution import Report, SolverState
from jaxopt_rbo.manifolds.layout import zero_coordinates
from jaxopt_rbo.manifolds.packing import Leaves


class SavedSearch(NamedTuple):
    """What an optax state keeps of a run."""

    v: Array
    pairs: Pairs
    preconditioner: Preconditioner
    progress: Progress
    careful: Array
    reach: Array


class ImplicitLBFGS(BilevelSolver):
    """See `implicit_lbfgs`."""

    memory_size: int | None = eqx.field(static=True)
    preconditioner: UserPreconditioner | None

    default_max_steps = 2000
    together = Together.NEVER

    def empty_memory(self, x: PyTree, y: PyTree) -> SavedSearch:
        x, y = zero_coordinates(x, y), zero_coordinates(y, x)
        return SavedSearch(
            y,
            Pairs.empty(ConfinedLBFGS(self.memory_size).memory_size(x.size), x.size, x.dtype),
            Preconditioner.identity(y.size, y.dtype),
            Progress.start(x.dtype),
            jnp.bool_(False),
            jnp.ones((), x.dtype),
        )

    def job(self, oracles: Oracles, tol: Array | None) -> Job:
        if not oracles.whole:
            raise TypeError("A line search cannot use sampled batches. Try rbo.damped_soba().")
        method, rule = LineSearchMethod(ConfinedLBFGS(self.memory_size)), upper_termination(tol)
        if oracles.y_layout.kinks is None:
            return Job(method, RefinedHypergradient(oracles, self.preconditioner), rule)
        oracle = PiecewiseHypergradient(oracles, self.preconditioner)
        return Job(method, oracle, PiecewiseVerdict() if tol is None else rule)

    def advance(
        self, oracles: Oracles, saved: SolverState
    ) -> tuple[Leaves, Leaves, SavedSearch, Report]:
        job, (v, pairs, preconditioner, progress, careful, reach) = (
            self.job(oracles, None),
            saved.memory,
        )
        state = carried_over(job.begin(2), progress)
        box = state.memory.learned._replace(reach=reach)
        state = state._replace(
            here=state.here._replace(inner=state.here.inner._replace(v=v)),
            memory=state.memory._replace(pairs=pairs, learned=box),
            cache=Cache(Preconditioner.of(oracles, preconditioner), careful, state.cache.bundle),
        )
        end, _ = run(*job, state, moves=1)
        found, (pairs, _, _, box), (preconditioner, careful, _) = (
            end.here.inner,
            end.memory,
            end.cache,
        )
        memory = SavedSearch(
            found.v, pairs, preconditioner.saved(), end.progress, careful, box.reach
        )
        return end.x.point, found.y.point, memory, end.report
