"""Linear solves in the lower Hessian at one point, preconditioned and counted."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Slice
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Operator, cg, probe
from jaxopt_rbo.linalg.curvature import Curvature, Hessian
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.manifolds.chart import Chart

UserPreconditioner = Callable[..., PyTree]


_DENSE_LIMIT = 1024
"""The model is built only once CG is slow, and then serves many solves, so it can be large."""
_DIAGONAL_COST = 32


class Preconditioner(NamedTuple):
    """The curvature model of the lower problem, kept while the Hessian drifts.

    It starts as the identity, so an easy system never pays for one.
    """

    model: Curvature
    fresh: Array
    """Whether it was built from the present Hessian."""
    due: Array
    condition: Array
    """The preconditioned condition number, as far as recent solves have seen it."""
    fresh_condition: Array

    @classmethod
    def identity(cls, size: int, dtype: DTypeLike) -> "Preconditioner":
        no, one = jnp.bool_(False), jnp.ones((), dtype)
        return cls(Curvature.identity(size, dtype, _DENSE_LIMIT), no, no, one, one)

    @property
    def patience(self) -> int:
        """The CG steps that take about as long as a build, whose products may run in batches."""
        return max(10, len(self.model.factor) // 8) if self.model.is_dense else _DIAGONAL_COST

    def max_steps(self) -> Array:
        """A cap for CG that gives up early while a build could still help."""
        settled = self.fresh if self.model.is_dense else self.model.built
        return jnp.where(settled, min(10 * len(self.model.factor) + 50, 20_000), 2 * self.patience)

    def observe(self, result: CGResult) -> "Preconditioner":
        """Learn from a solve whether a rebuild is due."""
        seen = jnp.where(result.flag <= CGFlag.UNFINISHED, result.condition, 1)
        condition = jnp.maximum(seen, 0.9 * self.condition)
        slow = (result.products > self.patience) & (seen > 4 * self.fresh_condition)
        stuck = (result.flag == CGFlag.UNFINISHED) | (result.flag == CGFlag.SINGULAR)
        return self._replace(
            due=self.due | (~self.fresh & (slow | stuck)),
            condition=condition,
            fresh_condition=jnp.where(self.fresh, condition, self.fresh_condition),
        )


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
        old, yes = work.preconditioner, jnp.bool_(True)
        if self.user_preconditioner is not None:
            # Never due and never impatient.
            trusted = old._replace(model=old.model._replace(built=yes), fresh=yes)
            return work._replace(preconditioner=trusted)

        def rebuild(work: Work) -> Work:
            hessian, one = (
                Hessian.of(self.hessian, self.y.project, self.y.dtype),
                jnp.ones_like(old.condition),
            )
            model, products = work.preconditioner.model.rebuilt(hessian)
            return Work(
                Preconditioner(model, yes, ~yes, one, one),
                work.counts.plus(hessian_products=products),
            )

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
        units: Array | None = None,
    ) -> tuple[CGResult, Work]:
        """Solve `H x = b`. A lane of a `vmap` that is not `enabled` holds up no other."""
        result = cg(
            self.hessian,
            b,
            rtol=rtol,
            atol=atol,
            max_steps=jnp.where(enabled, work.preconditioner.max_steps(), 0),
            project=self.y.project,
            precondition=self._ask_user
            if self.user_preconditioner
            else work.preconditioner.model.apply,
            verify=verify,
            units=units,
        )
        if self.user_preconditioner is None and work.preconditioner.model.is_dense:
            # With a fresh model, only a singular Hessian can outlast the cap or seem indefinite.
            rounded = (result.flag == CGFlag.INDEFINITE) & work.preconditioner.model.built
            hopeless = (
                enabled & work.preconditioner.fresh & (rounded | (result.flag == CGFlag.UNFINISHED))
            )
            result = result._replace(
                flag=jnp.where(hopeless, CGFlag.SINGULAR, result.flag).astype(jnp.int32)
            )
        counts = work.counts.plus(hessian_products=result.products)
        return result, Work(work.preconditioner.observe(result), counts)

    def probe(self, work: Work, enabled: Array) -> tuple[CGResult, Work]:
        """Look for a direction without positive curvature."""
        return probe(
            functools.partial(self.solve, work, enabled=enabled), work.preconditioner.model.units()
        )

    def _ask_user(self, r: Array) -> Array:
        assert self.user_preconditioner is not None
        problem = self.problem
        return problem.oracles.ask(self.user_preconditioner, "preconditioner", problem.x, self.y, r)
