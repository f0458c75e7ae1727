"""The oracle of a plain objective."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.staging import Staged, stage
from jaxopt_rbo.descent.autodiff import Function, evaluate, second_order
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.descent.state import Evaluation, State
from jaxopt_rbo.linalg.branching import cond
from jaxopt_rbo.linalg.curvature import Hessian
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.loop.batches import Stacked, averageable
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.kinks import penalised
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves


class Smooth(Oracle):
    """A function of a point's packs, which has been checked and traced already."""

    def __init__(
        self,
        function: Function,
        layout: Layout,
        dtype: jnp.dtype,
        precision: Precision,
        blank_aux: PyTree = None,
    ) -> None:
        self.layout, self.dtype, self.precision = layout, dtype, precision
        self.function, self.blank_aux = function, blank_aux

    def chart(self, x: Leaves) -> Chart:
        return self.layout.chart(x, self.dtype)

    def at_step(self, step: Array) -> Function:
        """The function that a stochastic rule sees at this step."""
        return self.function

    def blank(self, x: Chart) -> Evaluation:
        unknown = jnp.full((), jnp.nan, self.dtype)
        return Evaluation(unknown, self.blank_aux, jnp.zeros_like(x.extent()))

    def evaluate(self, state: State, step: Array) -> tuple[Chart, Evaluation, State]:
        x, there = evaluate(self.function, state.x.moved_to(state.x.move(step)))
        return x, there, state._replace(counts=state.counts.plus(gradients=1))

    def hessian(
        self, state: State, magnitudes: Array, by_differences: Array | bool
    ) -> tuple[Hessian, PyTree]:
        differences, none = super().hessian(state, magnitudes, by_differences)
        if (linearized := second_order(self.function, state.x, faced=True)) is None:
            return differences, none

        def exact(m: Array) -> tuple[Array, PyTree]:
            return linearized[2](m), none.plus(hessian_products=1)

        def product(m: Array) -> tuple[Array, PyTree]:
            if by_differences is False:
                return exact(m)
            return cond(by_differences, differences.product, exact, m)

        error = jnp.where(by_differences, differences.error, self.precision.eps)
        hessian = differences._replace(
            product=product, error=error.astype(self.dtype), batches=True
        )
        return hessian, none.plus(gradients=1)


class Objective(Smooth):
    """The objective of a statement with one point.

    Attributes:
        start: the packs of the given x.
        whole: the function, or its mean over stacked batches; None if batches are sampled.
        part: the function on one step's batch; None without batches.
    """

    def __init__(self, statement: Statement, packed: bool = True) -> None:
        (fn,), (batches,) = statement.objectives, statement.batches or (None,)
        layout, self.batches = statement.layout(packed=packed), batches
        self.start = x = layout.pack(statement.points[0])
        dtype, dtypes = jnp.result_type(*x), [leaf.dtype for leaf in x]
        nonsmooth = statement.nonsmooth[0]
        layout = layout.with_kinks(nonsmooth, x, dtype)

        def call(x: Leaves, *batch: PyTree) -> tuple[Array, PyTree]:
            value, aux = fn(layout.rebuild(x), *batch)
            dtypes.append(value.dtype)
            aux = averageable(aux) if isinstance(batches, Stacked) else aux
            return penalised(value.astype(dtype), nonsmooth, layout.packing.unpack(x)), aux

        self.whole: Staged | None = None
        self.part: Staged | None = None
        if batches is None:
            self.whole = stage(lambda _, x: call(x), [], x)
        else:
            self.part = stage(lambda t, x: call(x, batches.at(t[0])), [varied(jnp.int32(0))], x)
        if isinstance(batches, Stacked):
            self.whole = stage(lambda _, x: batches.average(lambda b: call(x, b)), [], x)
        precision = Precision.of(min(dtypes, key=lambda kind: kind.itemsize))
        precision = precision if nonsmooth is None else precision.among_kinks()
        super().__init__(self.__call__, layout, dtype, precision, self._staged.zeros()[1])
        self.cost = (self.whole or self._staged).cost

    @property
    def batch_count(self) -> int:
        """The calls of the user's function in one of `whole`."""
        return self.batches.count if isinstance(self.batches, Stacked) else 1

    def __call__(self, x: Leaves) -> tuple[Array, PyTree]:
        assert self.whole is not None
        return self.whole.finish(self.whole.data, [], x)

    def at_step(self, step: Array) -> Function:
        """The function that a stochastic rule sees at this step."""
        if (part := self.part) is None:
            return self
        batch = part.features(part.data, [varied(step)])
        return lambda x: part.finish(part.data, batch, x)

    @property
    def has_gradient(self) -> bool:
        return self._staged.has_gradient[1]

    @property
    def _staged(self) -> Staged:
        staged = self.part or self.whole
        assert staged is not None
        return staged
