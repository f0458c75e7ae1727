"""Linear solves in the lower Hessian at one point, preconditioned and counted."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Slice
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Operator, cg, probe
from jaxopt_rbo.linalg.preconditioner import Preconditioner
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.manifolds.chart import Chart

UserPreconditioner = Callable[..., PyTree]


class Work(NamedTuple):
    """What every solve adds to, whether or not its result is kept."""

    preconditioner: Preconditioner
    counts: Counts

    def plus(self, **calls: ArrayLike) -> "Work":
        return self._replace(counts=self.counts.plus(**calls))


class HessianSolver(NamedTuple):
    problem: Slice
    y: Chart
    hessian: Operator
    user_preconditioner: UserPreconditioner | None

    def prepare(self, work: Work, enabled: Array) -> Work:
        """Rebuild the preconditioner if earlier solves asked for that."""
        if self.user_preconditioner is not None:
            return work._replace(preconditioner=work.preconditioner.trusted())

        def rebuild(work: Work) -> Work:
            built = work.preconditioner.rebuild(self.hessian, self.y.project)
            return Work(built, work.counts.plus(hessian_products=built.cost))

        work = work._replace(preconditioner=work.preconditioner._replace(fresh=jnp.bool_(False)))
        return when(enabled & work.preconditioner.due, rebuild, work)

    def solve(
        self,
        work: Work,
        b: Array,
        *,
        enabled: Array,
        rtol: ArrayLike,
        atol: ArrayLike = 0.0,
        verify: float | None = None,
    ) -> tuple[CGResult, Work]:
        """Solve `H x = b`. A lane of a `vmap` that is not `enabled` holds up no other."""
        result = cg(
            self.hessian,
            b,
            rtol=rtol,
            atol=atol,
            max_steps=jnp.where(enabled, work.preconditioner.max_steps(), 0),
            project=self.y.project,
            precondition=self._ask_user if self.user_preconditioner else work.preconditioner.apply,
            verify=verify,
        )
        if self.user_preconditioner is None and work.preconditioner.is_dense:
            # With a fresh factor, only a singular operator can outlast the cap.
            hopeless = enabled & work.preconditioner.fresh & (result.flag == CGFlag.UNFINISHED)
            result = result._replace(
                flag=jnp.where(hopeless, CGFlag.SINGULAR, result.flag).astype(jnp.int32)
            )
        counts = work.counts.plus(hessian_products=result.products)
        return result, Work(work.preconditioner.observe(result), counts)

    def probe(self, work: Work, size: int, enabled: Array) -> tuple[CGResult, Work]:
        """Look for a direction without positive curvature."""
        return probe(functools.partial(self.solve, work, enabled=enabled), size, self.y.dtype)

    def _ask_user(self, r: Array) -> Array:
        assert self.user_preconditioner is not None
        problem = self.problem
        return problem.oracles.ask(self.user_preconditioner, "preconditioner", problem.x, self.y, r)
