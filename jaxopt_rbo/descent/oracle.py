"""What a solver asks about its objective."""

import abc
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.descent.state import Evaluation, State
from jaxopt_rbo.linalg.branching import while_loop
from jaxopt_rbo.linalg.costs import FREE, Cost
from jaxopt_rbo.linalg.curvature import Hessian
from jaxopt_rbo.linalg.dense import divide, dot
from jaxopt_rbo.loop.batches import Batches
from jaxopt_rbo.loop.solution import MinimizeCounts
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import Layout

_LENGTHS = 8


class Oracle(abc.ABC):
    """Values, gradients and Hessian products of an objective, in frame coordinates."""

    layout: Layout
    dtype: jnp.dtype
    precision: Precision
    batches: Batches | None = None
    cost: Cost = FREE
    """That of a value, where it is known."""

    is_exact: ClassVar[bool] = True
    """An inexact oracle runs inner solves, as accurately as the state's `task` asks."""

    @abc.abstractmethod
    def blank(self, x: Chart) -> Evaluation:
        """An evaluation that holds nothing yet."""

    @abc.abstractmethod
    def evaluate(self, state: State, step: Array) -> tuple[Chart, Evaluation, State]:
        """The point that `step` leads to, its evaluation, and the state with the calls counted."""

    def no_calls(self) -> PyTree:
        return MinimizeCounts.zero()

    def empty_cache(self) -> PyTree:
        """What evaluations share, whether or not the solver keeps their points."""
        return None

    def gradient_bound(self, state: State) -> Array:
        """A norm that the true gradient should not exceed."""
        return state.grad_norm

    def confirm(self, before: State, state: State) -> State:
        """The state after a step. An inexact oracle sends a run that would end on to CERTIFY."""
        return state

    def sample(self, state: State, step: Array) -> tuple[Chart, Evaluation, PyTree]:
        """An accurate evaluation beside the run: the point, the evaluation and the calls made.

        The state's `task` is JUMP if the step may be long.
        """
        x, there, aside = self.evaluate(state._replace(counts=self.no_calls()), step)
        return x, there, aside.counts

    def hessian(
        self, state: State, magnitudes: Array, by_differences: Array | bool
    ) -> tuple[Hessian, PyTree]:
        """Products at the state's point, and the calls made to prepare them.

        By default they are differences of gradients.

        Args:
            state: the run.
            magnitudes: a typical size for each coordinate.
            by_differences: whether automatic ones have turned out not to be finite.
        """
        # A longer step keeps the errors of inner solves from swamping the difference.
        spacing = self.precision.eps ** (1 / 2 if self.is_exact else 1 / 4)

        def gradient_at(step: Array) -> tuple[Array, PyTree]:
            x, there, calls = self.sample(state, step)
            return state.x.continued(x, step, there.gradient), calls

        def product(m: Array) -> tuple[Array, PyTree]:
            return difference(gradient_at, state.here, m, magnitudes, spacing, self.no_calls())

        none = self.no_calls()
        return Hessian(product, state.x.project, none, spacing / 16, False, state.x.held), none


def difference(
    gradient_at: Callable[[Array], tuple[Array, PyTree]],
    here: Evaluation,
    m: Array,
    magnitudes: Array,
    spacing: float,
    calls: PyTree,
) -> tuple[Array, PyTree]:
    """The Hessian times m by a forward difference, and `calls` plus those that it made.

    The step is `spacing` beside the magnitudes. An entry that is nearly zero has no magnitude to
    speak of, so a step whose curvature would not show beside the value is lengthened.
    """
    visible = spacing * float(jnp.finfo(m.dtype).eps) ** 0.5 * jnp.abs(here.value) / 100

    def attempt(carry: PyTree) -> PyTree:
        tries, size, most, product, calls = carry
        gradient, more = gradient_at(size * m)
        change = gradient - here.gradient
        bending = size * dot(jnp.abs(m), jnp.abs(change))
        growth = jnp.minimum(10 * jnp.sqrt(visible / bending), 1e3)
        product = jnp.where((bending < most) | (tries == 0), divide(change, size), product)
        tries = jnp.where(bending < visible, tries + 1, _LENGTHS)
        # Far more bending than the shorter step foretold belongs to some other place.
        most = 10 * growth**2 * visible
        return tries, size * growth, most, product, jax.tree.map(jnp.add, calls, more)

    size = divide(jnp.asarray(spacing, m.dtype), jnp.max(jnp.abs(m) / magnitudes))
    start = jnp.int32(0), size, size, m, calls
    return while_loop(lambda carry: carry[0] < _LENGTHS, attempt, start)[3:]
