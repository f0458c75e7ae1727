"""Linear solves in the lower Hessian at one point, preconditioned and counted."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.oracles import Oracles, Slice
from jaxopt_rbo.linalg.branching import when
from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Operator, Plateau, cg, probe
from jaxopt_rbo.linalg.costs import Cost
from jaxopt_rbo.linalg.curvature import Curvature, Hessian
from jaxopt_rbo.loop.solution import Counts
from jaxopt_rbo.manifolds.chart import Chart

UserPreconditioner = Callable[..., PyTree]

UNCAPPED = 2**30
_DENSE_LIMIT = 1024
"""The model is built only once CG is slow, and then serves many solves, so it can be large."""
_DIAGONAL_COST = 32


class Shift(NamedTuple):
    """A multiple of the diagonal, added to a singular Hessian so that CG can solve in it."""

    is_on: Array
    units: Array
    """Those that equilibrate the Hessian, as of the last build."""

    @classmethod
    def off(cls, like: Array) -> Shift:
        return cls(jnp.bool_(False), jnp.ones_like(like))

    @property
    def size(self) -> Array:
        # Rounding must not move y far along a flat direction, nor the shift hide a weak one.
        dtype = self.units.dtype
        return jnp.where(self.is_on, float(jnp.finfo(dtype).eps) ** 0.6, 0).astype(dtype)

    def apply(self, m: Array) -> Array:
        return self.size * (m / self.units) / self.units


class Preconditioner(NamedTuple):
    """The curvature model of the lower problem, kept while the Hessian drifts.

    It starts as the identity, so an easy system never pays for one.
    """

    model: Curvature
    fresh: Array
    """Whether it was built from the present Hessian."""
    due: Array | None
    """None for a model that is never rebuilt."""
    condition: Array
    """The preconditioned condition number, as far as recent solves have seen it."""
    fresh_condition: Array
    waste: Array | None = None
    """The CG steps since the last build that a fresh model would have saved."""
    shift: Shift | None = None
    """None only in an optax state."""
    is_needed: Array | None = None
    """If y has kinks: whether a search for its free entries has failed with only a diagonal."""

    @classmethod
    def identity(cls, size: int, dtype: DTypeLike) -> Preconditioner:
        """As an optax state holds it, which is made before any objective is known."""
        no, one = jnp.bool_(False), jnp.ones((), dtype)
        return cls(Curvature.identity([(size,)], dtype, _DENSE_LIMIT), no, no, one, one)

    @classmethod
    def of(cls, oracles: Oracles, saved: Preconditioner | None = None) -> Preconditioner:
        """For a run on this problem."""
        shapes, dtype, cost = oracles.y_layout.packing.shapes, oracles.dtype, oracles.whole[1].cost
        model = Curvature.identity(shapes, dtype, _DENSE_LIMIT, cost)
        kept = saved or cls.identity(len(model.factor), dtype)
        kept = kept.shiftable(oracles.y_layout.kinks is not None)
        if model.is_dense or cost.is_slight:
            return kept
        if model.leaves:
            model = kept.model._replace(leaves=model.leaves)
            kept = kept._replace(model=model, fresh_condition=jnp.ones((), dtype))
        return kept._replace(waste=jnp.zeros((), dtype))

    def saved(self) -> Preconditioner:
        return self._replace(
            model=self.model._replace(leaves=()), waste=None, shift=None, is_needed=None
        )

    def shiftable(self, has_kinks: bool) -> Preconditioner:
        """With the fields that an optax state lacks."""
        off = Shift.off(jnp.ones(len(self.model.factor), self.condition.dtype))
        is_needed = jnp.bool_(False) if has_kinks and self.is_needed is None else self.is_needed
        return self._replace(shift=self.shift or off, is_needed=is_needed)

    def switched(self, wanted: Array) -> Preconditioner:
        """With the shift turned on if it was off, or off if on. The model must then be rebuilt."""
        assert self.shift is not None
        shift = self.shift._replace(is_on=self.shift.is_on ^ wanted)
        return self._replace(shift=shift, due=None if self.due is None else self.due | wanted)

    def frozen(self) -> Preconditioner:
        """For solves beside the run. Each would compile a fit of its own, only to discard it."""
        if not self.model.leaves:
            return self
        return self._replace(model=self.model._replace(built=jnp.bool_(True)), due=None)

    def patience(self, cost: Cost) -> int:
        """The CG steps that take about as long as a build, whose products may run in batches."""
        if self.model.is_dense:
            return max(10, len(self.model.factor) // 8)
        return self.model.price(cost) if self.model.leaves else _DIAGONAL_COST

    @property
    def is_settled(self) -> Array:
        """Whether another build would be of little help."""
        return self.fresh if self.model.is_dense else self.model.built

    def max_steps(self, cost: Cost) -> Array:
        """A cap for CG that gives up early while a build could still help."""
        most = min(10 * len(self.model.factor) + 50, 20_000)
        return jnp.where(self.is_settled, most, 2 * self.patience(cost))

    def observe(self, result: CGResult, cost: Cost) -> Preconditioner:
        """Learn from a solve whether a rebuild is due."""
        seen = jnp.where(result.flag <= CGFlag.UNFINISHED, result.condition, 1)
        condition, waste = jnp.maximum(seen, 0.9 * self.condition), self.waste
        fresh_condition = jnp.where(self.fresh, condition, self.fresh_condition)
        slow = (result.products > self.patience(cost)) & (seen > 4 * self.fresh_condition)
        if waste is not None:
            # CG's steps go with the root of the condition number.
            waste += result.products.astype(waste.dtype) * jnp.maximum(
                1 - jnp.sqrt(fresh_condition / seen), 0
            )
            slow = waste > self.patience(cost)
        stuck = (result.flag == CGFlag.UNFINISHED) | (result.flag == CGFlag.SINGULAR)
        due = None if self.due is None else self.due | (~self.fresh & (slow | stuck))
        return self._replace(
            due=due, condition=condition, fresh_condition=fresh_condition, waste=waste
        )


class Work(NamedTuple):
    """What every solve adds to, whether or not its result is kept."""

    preconditioner: Preconditioner
    counts: Counts

    def plus(self, **calls: ArrayLike) -> Work:
        return self._replace(counts=self.counts.plus(**calls))


class HessianSolver(NamedTuple):
    problem: Slice
    y: Chart
    hessian: Operator
    user_preconditioner: UserPreconditioner | None
    on_face: Operator
    """`hessian`, for solves, which read only the free entries of a product."""

    def prepare(self, work: Work, enabled: Array) -> Work:
        """Rebuild the preconditioner if earlier solves asked for that."""
        old, yes = work.preconditioner, jnp.bool_(True)
        if self.user_preconditioner is not None:
            # Never due and never impatient.
            trusted = old._replace(model=old.model._replace(built=yes), fresh=yes)
            return work._replace(preconditioner=trusted)

        if old.due is None:
            return work

        def rebuild(work: Work) -> Work:
            hessian, one = (
                Hessian.of(self.hessian, self.y.project, self.y.dtype, self.y.held),
                jnp.ones_like(old.condition),
            )
            shift = work.preconditioner.shift
            assert shift is not None
            # A face on the way to the solution is often singular, and its model must still serve.
            size = (shift if self.y.held is None else shift._replace(is_on=yes)).size
            model, units, products = work.preconditioner.model.rebuilt_with_shift(hessian, size)
            waste, shift = None if old.waste is None else 0 * one, shift._replace(units=units)
            return Work(
                Preconditioner(model, yes, ~yes, one, one, waste, shift, old.is_needed),
                work.counts.plus(hessian_products=products),
            )

        work = work._replace(preconditioner=work.preconditioner._replace(fresh=jnp.bool_(False)))
        return when(enabled & old.due, rebuild, work)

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
        plateau: Plateau | None = None,
        guess: Array | None = None,
        most: ArrayLike = UNCAPPED,
    ) -> tuple[CGResult, Work]:
        """Solve `H x = b`. A lane of a `vmap` that is not `enabled` holds up no other."""
        cost, shift = self.problem.cost, work.preconditioner.shift
        assert shift is not None
        result = cg(
            lambda m: self.on_face(m) + shift.apply(m),
            b,
            rtol=rtol,
            atol=atol,
            max_steps=jnp.where(enabled, jnp.minimum(work.preconditioner.max_steps(cost), most), 0),
            project=self.y.project,
            precondition=self._ask_user
            if self.user_preconditioner
            else work.preconditioner.model.apply,
            verify=verify,
            units=units,
            plateau=plateau,
            guess=guess,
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
        return result, Work(work.preconditioner.observe(result, cost), counts)

    def probe(self, work: Work, enabled: Array, most: ArrayLike) -> tuple[CGResult, Work]:
        """Look for a direction without positive curvature, in at `most` so many steps."""
        return probe(
            functools.partial(self.solve, work, enabled=enabled, most=most),
            work.preconditioner.model.units(),
        )

    def _ask_user(self, r: Array) -> Array:
        assert self.user_preconditioner is not None
        problem = self.problem
        return problem.oracles.ask(self.user_preconditioner, "preconditioner", problem.x, self.y, r)
