"""Estimators of `v = H^-1 u`, from which the hypergradient is `grad_x f - J[v]`."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jax import Array

from jaxopt_rbo.bilevel.descent_loop import Descended, Descent
from jaxopt_rbo.bilevel.estimator import Estimator, Visit
from jaxopt_rbo.bilevel.lower_solvers import LowerSolver, LowerWalk
from jaxopt_rbo.bilevel.oracles import Lower, Slice
from jaxopt_rbo.bilevel.step_context import CROSS, HESSIAN, StepContext
from jaxopt_rbo.descent.flat_rule import keeps_direction
from jaxopt_rbo.linalg.branching import fori_loop
from jaxopt_rbo.linalg.cg import Operator, cg
from jaxopt_rbo.linalg.curvature import Hessian, inverse_factor
from jaxopt_rbo.linalg.dense import dot, matmul, norm
from jaxopt_rbo.loop.status import Status, first_status, linear_status
from jaxopt_rbo.manifolds.chart import Chart

_DENSE_LIMIT = 4096


class System(NamedTuple):
    """`H v = u` at y."""

    context: StepContext
    y: Chart
    hessian: Operator
    u: Array
    carried: Callable[[], Array]
    """The previous v, carried to y."""


class LinearSolution(NamedTuple):
    v: Array
    residual_norm: Array
    products: Array
    status: Array
    gradients: Array | int = 0


class LinearEstimator(Estimator):
    @abc.abstractmethod
    def solve(self, system: System) -> LinearSolution:
        """An estimate of v."""

    def visit(self, context: StepContext, lower: LowerSolver, blank: Visit) -> Visit:
        old = blank.estimate

        def conclude(y: Chart, last: Lower, end: Descended) -> Visit:
            # No step has used the last evaluation's batch, so H can have it. J needs another.
            problem = context.draw(CROSS)
            upper, cross = problem.upper(y), problem.lower(y) if context.is_noisy else last
            system = System(
                context, y, last.hessian, upper.gradient, lambda: old.y.transport(y, old.v)
            )
            linear = self.solve(system)
            # A lower solve that is not finite spoils the value, so that the step is not used.
            value = jnp.where(jnp.isfinite(last.value + end.grad_norm), upper.value, jnp.nan)
            estimate = old._replace(
                y=y,
                v=linear.v,
                value=value,
                corrected=value,
                gradient=problem.hypergradient(upper, cross, linear.v),
                aux=upper.aux,
                lower_norm=end.grad_norm,
                linear_norm=linear.residual_norm,
                status=first_status((end.rose, Status.LOWER_DIVERGED), otherwise=linear.status),
            )
            counts = blank.counts.plus(
                upper_gradients=1,
                lower_gradients=end.gradients + linear.gradients + int(context.is_noisy),
                hessian_products=end.products + linear.products,
                cross_products=1,
            )
            return Visit(estimate, None, counts, end.finished)

        return lower.run(context, LowerWalk(context, Slice.lower), old.y, conclude, blank)


class Exact(LinearEstimator):
    """A dense solve, or the user's `inverse(x, y, u, *args)`."""

    inverse: Callable[..., Any] | None

    def solve(self, system: System) -> LinearSolution:
        y, u = system.y, system.u
        unknown, fine = jnp.full((), jnp.nan, u.dtype), jnp.int32(Status.RUNNING)
        if self.inverse is not None:
            v = system.context.oracles.ask(self.inverse, "inverse", system.context.x, y, u)
            return LinearSolution(y.project(v), unknown, jnp.int32(0), fine)
        if u.size > _DENSE_LIMIT:
            raise ValueError(
                f"The exact estimator forms the lower Hessian, for at most {_DENSE_LIMIT} "
                f"unknowns; y has {u.size}. Use the 'cg' estimator, or give a closed form."
            )
        hessian = Hessian.of(system.hessian, y.project, u.dtype)
        matrix, products = hessian.matrix(u.size, u.dtype)
        factor = inverse_factor(matrix)
        definite = jnp.all(jnp.isfinite(factor))
        v = jnp.where(definite, y.project(matmul(matmul(factor, u), factor)), 0)
        status = first_status((definite, fine), otherwise=Status.LOWER_NOT_MINIMUM)
        return LinearSolution(v, unknown, jnp.int32(products), status)


class ConjugateGradient(LinearEstimator):
    """CG. With `tol=None`, to a tenth of the context's accuracy or 3% of |u|."""

    tol: Array | None
    max_steps: Array
    warm_start: bool = eqx.field(static=True)

    def solve(self, system: System) -> LinearSolution:
        context, y, hessian, u, carried = system
        tol = jnp.minimum(0.1 * context.accuracy, 0.03 * norm(u)) if self.tol is None else self.tol
        start = carried() if self.warm_start else jnp.zeros_like(u)
        residual = u - hessian(start) if self.warm_start else u
        cap = jnp.where(context.enabled, self.max_steps, 0)
        result = cg(hessian, residual, rtol=0.0, atol=tol, max_steps=cap, project=y.project)
        products, status = result.products + int(self.warm_start), linear_status(result.flag)
        return LinearSolution(start + result.x, result.residual_norm, products, status)


class GradientDescent(LinearEstimator):
    """Descent on `<v, H v> / 2 - <v, u>`, from the previous v carried to the new y."""

    descent: Descent

    def solve(self, system: System) -> LinearSolution:
        def conclude(v: Array, _: _Quadratic, end: Descended) -> LinearSolution:
            status = first_status(
                (end.finished, Status.RUNNING),
                (end.rose & ~(end.grad_norm < 1e3 * norm(system.u)), Status.LINEAR_DIVERGED),
                otherwise=Status.LINEAR_NOT_CONVERGED,
            )
            return LinearSolution(v, end.grad_norm, end.gradients, status, jnp.int32(0))

        start, none = system.carried(), jnp.int32(0)
        blank = LinearSolution(start, jnp.zeros((), start.dtype), none, none, none)
        return self.descent.run(system.context, _LinearWalk(system), start, conclude, blank)


class Neumann(LinearEstimator):
    """`rate * sum((I - rate H)^i u for i < terms)`, or one term of it at random times `terms`."""

    rate: Array
    terms: Array
    random: bool = eqx.field(static=True)

    def solve(self, system: System) -> LinearSolution:
        context, y, u, rate = system.context, system.y, system.u, self.rate.astype(system.u.dtype)
        fresh = self.random and context.is_noisy

        def add_term(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, term = carry
            hessian = context.draw(HESSIAN, index).lower(y).hessian if fresh else system.hessian
            term = y.project(term - rate * hessian(term))
            return total + term, term

        products = context.random_below(self.terms) if self.random else self.terms - 1
        passes = jnp.where(context.enabled, products, 0)
        total, last = fori_loop(jnp.int32(0), passes, add_term, (u, u))
        # The last term is the residual of the sum before it, which convergence only shrinks.
        residual, start = norm(last), norm(u)
        status = first_status(
            (~jnp.isfinite(start), Status.NON_FINITE),
            (~(residual <= (1e3 if context.is_noisy else 10) * start), Status.LINEAR_DIVERGED),
            (self.random | (residual <= 1e-3 * start), Status.RUNNING),
            otherwise=Status.LINEAR_NOT_CONVERGED,
        )
        v = rate * (self.terms.astype(u.dtype) * last if self.random else total)
        return LinearSolution(v, residual, products, status, products if fresh else 0)


class _Quadratic(NamedTuple):
    value: Array
    gradient: Array


class _LinearWalk:
    def __init__(self, system: System) -> None:
        self.system = system

    def zero(self, point: Array) -> Array:
        return jnp.zeros_like(point)

    def evaluate(self, point: Array, index: Array) -> _Quadratic:
        _, y, hessian, u, _ = self.system
        residual = y.project(hessian(point) - u)
        return _Quadratic(dot(point, residual - u) / 2, residual)

    def faced(self, point: Array, here: _Quadratic) -> Array:
        return point

    def start_rule(self, rule: optax.GradientTransformation, point: Array) -> optax.OptState:
        return rule.init(point)

    def ask(
        self, rule: optax.GradientTransformation, state: optax.OptState, point: Array, here: Any
    ) -> tuple[Array, optax.OptState]:
        if keeps_direction(rule):
            return rule.update(here.gradient, state, outer_step=self.system.context.step)
        step, state = rule.update(here.gradient, state, point)
        return self.system.y.project(step), state

    def move(self, point: Array, step: Array) -> Array:
        return point + step
