"""Estimators of the hypergradient that pose no linear system of their own."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.descent_loop import Descended
from jaxopt_rbo.bilevel.estimator import Estimator, Visit
from jaxopt_rbo.bilevel.hessian_solver import Preconditioner, Work
from jaxopt_rbo.bilevel.lower_solvers import ClosedForm, LowerSolver, LowerWalk
from jaxopt_rbo.bilevel.newton import CAREFUL, Accuracy, Newton
from jaxopt_rbo.bilevel.oracles import FirstOrder, Slice
from jaxopt_rbo.bilevel.step_context import CROSS, StepContext
from jaxopt_rbo.descent.autodiff import Function
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves


class Zero(Estimator):
    """`v = 0`: the partial gradient in x."""

    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        def conclude(y: Chart, last: FirstOrder, end: Descended) -> Visit:
            problem = context.draw(CROSS)
            upper = problem.upper(y)
            found = found_after(blank, y, upper.value, upper.aux, problem.x_gradient(upper), end)
            return found._replace(counts=found.counts.plus(upper_gradients=1))

        walk = LowerWalk(context, Slice.lower_gradient)
        return lower.run(context, walk, blank.estimate.y, conclude, blank)


class _Penalised(NamedTuple):
    value: Array
    gradient: Array
    function: Function
    x_gradient: Callable[[], Array]
    upper: FirstOrder | None = None


class Penalty(Estimator):
    """`grad_x f(y) + weight (grad_x g(y) - grad_x g(z))`, from gradients alone.

    z tracks the minimiser of g, and y that of `ratio (f / weight + g)`, on the same batches.
    """

    weight: Array | optax.Schedule
    ratio: Array

    def empty_memory(self, y: Leaves, v: Array) -> Leaves:
        return [jnp.copy(leaf) for leaf in y]

    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        if isinstance(lower, ClosedForm):
            raise TypeError("The penalty estimator needs an iterative lower solver.")
        if context.oracles.y_layout.kinks is not None:
            raise TypeError(
                "The penalty estimator, which rbo.rf2sa uses, takes neither y_bounds nor y_penalty."
            )
        weight = self.weight(context.step) if callable(self.weight) else self.weight
        weight, ratio = (jnp.asarray(a, context.oracles.dtype) for a in (weight, self.ratio))

        def plain(problem: Slice, z: Chart) -> _Penalised:
            g = problem.lower_gradient(z)
            return _Penalised(g.value, g.gradient, g.function, lambda: problem.x_gradient(lower=g))

        def penalised(problem: Slice, y: Chart) -> _Penalised:
            f, g = problem.upper(y), problem.lower_gradient(y)

            def mix(upper: Array, lower: Array) -> Array:
                return ratio * (upper / weight + lower)

            def function(point: Leaves) -> tuple[Array, None]:
                return mix(f.function(point)[0], g.function(point)[0]), None

            def x_gradient() -> Array:
                return problem.x_gradient(f, g, weight)

            return _Penalised(
                mix(f.value, g.value), mix(f.gradient, g.gradient), function, x_gradient, f
            )

        def conclude(y: Chart, last: _Penalised, end: Descended) -> Visit:
            f = last.upper
            value, aux = (last.value, blank.estimate.aux) if f is None else (f.value, f.aux)
            return found_after(blank, y, value, aux, last.x_gradient(), end)

        start, packing = blank.estimate.y, context.oracles.y_layout.packing
        at_z = lower.run(context, LowerWalk(context, plain), start, conclude, blank)
        at_y = lower.run(
            context,
            LowerWalk(context, penalised),
            start.moved_to(packing.pack(blank.memory)),
            conclude,
            blank,
        )
        y, z = at_y.estimate, at_z.estimate
        estimate = z._replace(
            value=y.value,
            corrected=y.value,
            aux=y.aux,
            gradient=y.gradient - weight * z.gradient,
            status=jnp.where(z.ok, y.status, z.status),
        )
        counts = at_z.counts.plus(**at_y.counts._asdict())
        counts = counts.plus(upper_gradients=at_y.counts.lower_gradients)
        # The two points lag alike by design, so an error is no sign of too few lower steps.
        return Visit(estimate, packing.unpack(y.y.point), counts, jnp.bool_(True))


class NewtonCG(Estimator):
    """The default solver's inner solves, which move y themselves."""

    accuracy: Array

    def empty_memory(self, y: Leaves, v: Array) -> Preconditioner:
        return Preconditioner.identity(v.size, v.dtype)

    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        wanted = Accuracy(CAREFUL, relative=self.accuracy.astype(context.oracles.dtype))
        newton = Newton(context.draw(CROSS), wanted)
        estimate, work = newton.run(
            blank.estimate, Work(blank.memory, blank.counts), context.enabled
        )
        return Visit(estimate, work.preconditioner, work.counts, estimate.ok)


def found_after(
    blank: Visit, y: Chart, value: Array, aux: PyTree, gradient: Array, end: Descended
) -> Visit:
    value = jnp.where(jnp.isfinite(end.grad_norm), value, jnp.nan)
    estimate = blank.estimate._replace(
        y=y,
        value=value,
        corrected=value,
        gradient=gradient,
        aux=aux,
        lower_norm=end.grad_norm,
        status=first_status((end.rose, Status.LOWER_DIVERGED), otherwise=Status.RUNNING),
    )
    counts = blank.counts.plus(lower_gradients=end.gradients, hessian_products=end.products)
    return Visit(estimate, blank.memory, counts, end.finished)
