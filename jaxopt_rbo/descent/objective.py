"""An objective's value, gradient and Hessian products, in chart coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo._jaxprs.staging import Staged, stage
from jaxopt_rbo.descent.stopping import Precision
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.loop.batches import Batches, Stacked, averageable
from jaxopt_rbo.loop.tracing import call_objective, check_signature, full_precision
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves

Function = Callable[[Leaves], tuple[Array, PyTree]]


class Evaluation(NamedTuple):
    value: Array
    aux: PyTree
    gradient: Array


def evaluate(fn: Function, x: Chart) -> Evaluation:
    (value, aux), euclidean = with_quick_products(jax.value_and_grad(fn, has_aux=True), x.point)
    return Evaluation(value, aux, x.gradient(euclidean))


def linearize(fn: Function, x: Chart) -> tuple[Evaluation, Operator]:
    """The evaluation, and Hessian products whose results still need projecting."""

    def gradient(point: Leaves) -> tuple[Leaves, tuple[Array, PyTree]]:
        output, euclidean = jax.value_and_grad(fn, has_aux=True)(point)
        return euclidean, output

    # Pulling back the gradient also works through a `custom_vjp`.
    euclidean, pull, output = with_quick_products(
        lambda point: jax.vjp(gradient, point, has_aux=True), x.point
    )
    value, aux = output
    hessian = x.hessian(euclidean, lambda u: with_quick_products(lambda u: pull(u)[0], u))
    return Evaluation(value, aux, x.gradient(euclidean)), hessian


class Objective:
    """A function bound to its arguments and to the shapes of its variables.

    Attributes:
        start: the packs of the given x.
        whole: the function, or its mean over stacked batches; None if batches are sampled.
        part: the function on one step's batch; None without batches.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        x: PyTree,
        manifold: PyTree,
        args: tuple[Any, ...],
        has_aux: bool = False,
        batches: Batches | None = None,
        name: str = "fn",
        start_name: str = "x0",
        packed: bool = True,
    ) -> None:
        check_signature(fn, name, ("x",) if batches is None else ("x", "batch"), len(args))
        self.layout, self.batches = Layout.of(x, manifold, start_name, packed), batches
        self.start = x = self.layout.pack(x)
        self.args, self.dtype = args, jnp.result_type(*x)
        dtypes = [leaf.dtype for leaf in x]

        def call(x: Leaves, *batch: PyTree) -> tuple[Array, PyTree]:
            value, aux = call_objective(fn, (self.layout.rebuild(x), *batch, *args), name, has_aux)
            dtypes.append(value.dtype)
            aux = averageable(aux) if isinstance(batches, Stacked) else aux
            return value.astype(self.dtype), aux

        self.whole: Staged | None = None
        self.part: Staged | None = None
        with full_precision():
            if batches is None:
                self.whole = stage(lambda _, x: call(x), [], x)
            else:
                self.part = stage(lambda t, x: call(x, batches.at(t[0])), [jnp.int32(0)], x)
            if isinstance(batches, Stacked):
                self.whole = stage(lambda _, x: batches.average(lambda b: call(x, b)), [], x)
        self.precision = Precision.of(min(dtypes, key=lambda dtype: dtype.itemsize))

    @property
    def batch_count(self) -> int:
        """The calls of the user's function in one of `whole`."""
        return self.batches.count if isinstance(self.batches, Stacked) else 1

    def chart(self, x: Leaves) -> Chart:
        return self.layout.chart(x, self.dtype)

    def __call__(self, x: Leaves) -> tuple[Array, PyTree]:
        assert self.whole is not None
        return self.whole.finish(self.whole.data, [], x)

    def at_step(self, step: Array) -> Function:
        """The function that a stochastic rule sees at this step."""
        if (part := self.part) is None:
            return self
        batch = part.features(part.data, [step])
        return lambda x: part.finish(part.data, batch, x)

    def blank_aux(self) -> PyTree:
        return self._staged.zeros()[1]

    @property
    def has_gradient(self) -> bool:
        return self._staged.has_gradient[1]

    @property
    def _staged(self) -> Staged:
        staged = self.part or self.whole
        assert staged is not None
        return staged


class Traced(Objective):
    """A function of a point's leaves that has been checked and traced already."""

    def __init__(
        self,
        function: Function,
        layout: Layout,
        dtype: jnp.dtype,
        precision: Precision,
        blank_aux: PyTree = None,
    ) -> None:
        self.layout, self.dtype, self.precision = layout, dtype, precision
        self.whole = self.part = self.batches = None
        self._function, self._blank_aux = function, blank_aux

    def __call__(self, x: Leaves) -> tuple[Array, PyTree]:
        return self._function(x)

    def blank_aux(self) -> PyTree:
        return self._blank_aux
