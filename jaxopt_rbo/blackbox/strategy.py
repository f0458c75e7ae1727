"""The protocol of a search strategy, and its optax interface."""

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.lanes import Together
from jaxopt_rbo.blackbox.arguments import as_scales
from jaxopt_rbo.blackbox.space import Space
from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.linalg.draws import seed_at, seed_from
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.solution import Report, SearchCounts, SolverState
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves

CENTRE, START, BEST = range(3)
"""The points that a strategy can move from."""
NOTHING = 2.0**-52
"""An entry below this share of its scale counts as zero, or no search could end at zero."""
ENDLESS = 2**30
"""The batches left in a user's own loop."""


class View(NamedTuple):
    """What a strategy knows of its search."""

    space: Space
    centre: Chart
    best: Array
    """The least value so far; infinite if none was finite."""
    left: Array
    """The batches that the budget still allows, after this one."""

    @property
    def size(self) -> int:
        return self.space.size

    @property
    def dtype(self) -> jnp.dtype:
        return self.space.stretch.dtype

    @property
    def precision(self) -> Precision:
        return Precision.of(min((x.dtype for x in self.centre.point), key=lambda t: t.itemsize))

    def narrowed(self, width: Array, left: Array) -> View:
        """The view for a part of the search, with this share of the scale and these batches."""
        space = dataclasses.replace(self.space, scale=width * self.space.scale)
        return self._replace(space=space, left=left)

    def units(self, zero: ArrayLike = 1) -> Array:
        """What each entry of a step is small beside: the centre's, plus this share of its scale."""
        return self.space.magnitudes(self.centre) + zero * self.space.scale * self.space.stretch

    def reach(self, offsets: Array, zero: ArrayLike = 1) -> Array:
        """The largest entry of these offsets, in `units`."""
        units = self.units(zero)
        steps = jax.vmap(self.space.step, (None, 0))(self.centre, offsets)
        return jnp.max(jnp.abs(steps) / jnp.where(units > 0, units, 1)[None])

    def discouraged(self, offsets: Array, values: Array) -> Array:
        """The values, raised for offsets that are partly wasted.

        A covariance would otherwise grow without bound in the null space of a projecting frame,
        and where longer steps only wrap around a manifold or bounce between two bounds.
        """
        if (longest := self.space.longest) is None:
            return values
        used = jax.vmap(self.centre.project)(offsets)
        wasted = jnp.sum(divide(offsets - used, norm(used)) ** 2, 1) * len(values) / 2
        wasted += jnp.sum(
            jnp.maximum(jnp.abs(used) * (self.space.stretch / longest)[None] - 1, 0), 1
        )
        return values + spread_of(values) * jnp.nan_to_num(wasted)


class Turn(NamedTuple):
    """A strategy's answer to a batch of values."""

    memory: PyTree
    move: Array
    """The offset of the next centre from the anchor."""
    status: Array
    anchor: ArrayLike | None = None
    """By default the centre."""
    result: Array | None = None
    """Unless NaN: the batch's first point becomes the best, with this value, whatever was seen."""


class Strategy(SelfEvaluating):
    """A way to search: it asks for a batch of values around a centre, and then moves that."""

    scale: PyTree = eqx.field(default=None, kw_only=True)
    key: Array | None = eqx.field(default=None, kw_only=True)

    together: ClassVar[Together] = Together.ALSO_IF_TINY

    def __check_init__(self) -> None:
        if self.key is not None:
            as_key(self.key)

    @abc.abstractmethod
    def population(self, size: int) -> int:
        """The evaluations in each batch, for this many coordinates."""

    @abc.abstractmethod
    def begin(self, view: View) -> PyTree:
        """The memory before any batch."""

    @abc.abstractmethod
    def ask(self, memory: PyTree, view: View, seed: Array) -> tuple[Array, PyTree]:
        """The offsets to evaluate, as rows, and the memory."""

    @abc.abstractmethod
    def tell(self, memory: PyTree, view: View, offsets: Array, values: Array) -> Turn:
        """Learn from the values. Those that were not finite come as plus infinity."""

    def preferred(self, values: Array, best: Array) -> tuple[Array, Array]:
        """The point of this batch that might become the result, and whether it does."""
        return jnp.argmin(values), values.min() < best

    def status_when_spent(self, memory: PyTree, view: View) -> Array | None:
        """The verdict on the best point if the budget ends here, where there is one."""
        return None

    def _view(self, params: PyTree, best: Array | None = None) -> View:
        space = Space.of(params, self.manifold, as_scales(self.scale, params))
        best = jnp.full_like(space.scale, jnp.inf) if best is None else best
        return View(space, space.layout.chart(space.layout.pack(params)), best, jnp.int32(ENDLESS))

    def first_state(self, x: PyTree) -> SolverState:
        view = self._view(x)
        memory = seed_from(as_key(self.key)), self.begin(view)
        return SolverState.start(SearchCounts.zero(), memory, view.dtype)

    def advance(
        self, objective: Objective, x: Leaves, state: SolverState
    ) -> tuple[Leaves, PyTree, Report]:
        view = self._view(objective.layout.rebuild(x), ranked_last(state.value))
        (seed, memory), moved = state.memory, functools.partial(view.space.moved, view.centre)
        offsets, memory = self.ask(memory, view, seed_at(seed, state.steps))
        values = ranked_last(jax.vmap(lambda offset: objective(moved(offset))[0])(offsets))
        turn, counts = self.tell(memory, view, offsets, values), SearchCounts.zero().after(values)
        report = Report(state.steps, turn.status, values.min(), state.grad_norm, counts, None)
        return moved(turn.move), (seed, turn.memory), report


def spread_of(values: Array) -> Array:
    """The range of the finite values; 0 if there are none."""
    return jnp.max(jnp.where(values < jnp.inf, values - values.min(), 0))


def ranked_last(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, jnp.inf)
