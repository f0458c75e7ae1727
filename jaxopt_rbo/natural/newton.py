"""Second-order optimisation with a structured precision in place of the Hessian."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.autodiff import linearize
from jaxopt_rbo.descent.directions import Direction, first_length
from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.step_rule import Plan, StepRule
from jaxopt_rbo.linalg.branching import select, when
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.loop.inputs import as_count, as_setting
from jaxopt_rbo.loop.solution import MinimizeCounts
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.natural import probing
from jaxopt_rbo.natural.gaussian import identity_factor, natural_step
from jaxopt_rbo.natural.groups.arrow import Arrow
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import Dense
from jaxopt_rbo.natural.structures import Probed, Structure, check_structure

PROBES = 4
_EAGER_FITS = 30


class Metric(NamedTuple):
    factor: Factor
    fits: Array
    age: Array
    """Steps since the last fit."""

    @classmethod
    def start(cls, structure: Structure | None, size: int, dtype: jnp.dtype) -> Metric:
        return cls(identity_factor(structure, size, dtype), jnp.int32(0), jnp.int32(0))

    def direction(self, pairs: Pairs, gradient: Array, length: Array) -> Array:
        def first_guess(v: Array) -> Array:
            seen = norm(self.factor.apply(pairs.newest()[1]))
            blind = jnp.where(self.fits > 0, 1, divide(length, norm(gradient)))
            scale = jnp.where(pairs.pushed > 0, 1 / seen**2, blind)
            return scale * self.factor.covariance_times(v)

        return pairs.direction_from(first_guess, gradient)


class Preconditioned(Direction):
    """L-BFGS from a structured inverse Hessian; its pairs supply what the pattern cannot hold."""

    structure: Structure | None = eqx.field(static=True)
    probes: int = eqx.field(static=True, default=PROBES)

    def init(self, size: int, dtype: jnp.dtype) -> Metric:
        return Metric.start(self.structure, size, dtype)

    def is_due(self, metric: Metric, pairs: Pairs, gradient: Array) -> Array:
        """Whether to fit the factor at this point."""
        if isinstance(metric.factor, Dense):
            return jnp.bool_(True)
        # A fit costs many gradients, and each one makes the pairs a little less apt.
        return (metric.fits < _EAGER_FITS) | (2 * metric.age >= metric.factor.fit_cost(self.probes))

    def update(
        self, oracle: Smooth, state: State, step: Array, change: Array, moved: Array, taken: Array
    ) -> State:
        state = super().update(oracle, state, step, change, moved, taken)
        metric, pairs, counts = state.memory.learned, state.memory.pairs, state.counts
        wanted = taken & state.goes_on & jnp.isfinite(state.value + state.grad_norm)

        def fit(_: object) -> tuple[Metric, Pairs, MinimizeCounts]:
            hessian, typical = _hessian(oracle, state.x)
            factor, products = when(
                metric.fits == 0,
                lambda _: self._first(metric.factor, hessian, typical),
                (metric.factor, jnp.int32(0)),
            )
            rate = jnp.maximum(0.5 / (1 + metric.fits.astype(factor.dtype) / _EAGER_FITS), 0.05)
            fitted = factor.fitted(hessian, self.probes, metric.fits, rate)
            factor = select(jnp.isfinite(fitted.bound()), fitted, factor)
            products += factor.fit_cost(self.probes) + 1
            return (
                Metric(factor, metric.fits + 1, jnp.int32(0)),
                pairs.forget(jnp.bool_(isinstance(factor, Dense))),
                counts.plus(gradients=1, hessian_products=products),
            )

        aged = metric._replace(age=metric.age + wanted.astype(jnp.int32))
        due = wanted & self.is_due(metric, pairs, state.gradient)
        metric, pairs, counts = when(due, fit, (aged, pairs, counts))
        return state._replace(
            memory=state.memory._replace(pairs=pairs, learned=metric), counts=counts
        )

    def _first(self, identity: Factor, hessian: Operator, typical: Array) -> tuple[Factor, Array]:
        factor = identity.scaled(jax.lax.rsqrt(typical))
        if isinstance(factor, Arrow) and isinstance(self.structure, Probed | None):
            return probing.first_factor(hessian, factor, True, jnp.ones(factor.size, factor.dtype))
        return factor, jnp.int32(0)

    def direction(self, state: State, pairs: Pairs, length: Array) -> Array:
        return state.memory.learned.direction(pairs, state.gradient, length)


class FixedStepNewton(StepRule, Resumable):
    """The paper's form: one step size for the mean and the factor, and no safeguard."""

    learning_rate: Array
    structure: Structure | None = eqx.field(static=True)
    probes: int = eqx.field(static=True)

    takes_batches = False

    def empty_memory(self, size: int, dtype: jnp.dtype) -> Metric:
        return Metric.start(self.structure, size, dtype)

    def plan(self, oracle: Smooth, state: State, x: Chart) -> Plan:
        (_, here, product), metric = linearize(oracle.function, x), state.memory
        is_new = metric.fits == 0

        def scale(factor: Factor) -> Factor:
            return factor.scaled(jax.lax.rsqrt(_curvature_along(here.gradient, product, 0)))

        metric = metric._replace(factor=when(is_new, scale, metric.factor))
        move, step = natural_step(
            metric.factor,
            here.gradient,
            _on_all_coordinates(product, x, jnp.ones((), oracle.dtype)),
            (self.learning_rate, 1),
            (self.probes, metric.fits),
        )
        learned = Metric(metric.factor.moved(step, "precision"), metric.fits + 1, metric.age)
        products = metric.factor.products(self.probes) + jnp.int32(is_new)
        # The last point's step is never taken, so a later update must find the factor unchanged.
        memory = select(state.steps + 1 < state.max_steps, learned, state.memory)
        return Plan(
            here, x.project(move), memory, state.counts.plus(gradients=1, hessian_products=products)
        )

    def finish(self, oracle: Smooth, state: State) -> State:
        lost = (
            state.is_stuck
            & (state.status != Status.CONVERGED)
            & (state.value > state.progress.first_value)
        )
        return state._replace(status=first_status((lost, Status.DIVERGED), otherwise=state.status))


def _hessian(objective: Smooth, x: Chart) -> tuple[Operator, Array]:
    """Slightly damped products, and the curvature along the gradient."""
    _, here, product = linearize(objective.function, x)
    grad_norm, precision = norm(here.gradient), objective.precision
    # Where there is no curvature, this keeps a step finite. It fades with the gradient.
    damping = precision.step * grad_norm / first_length(x)
    typical = _curvature_along(here.gradient, product, damping)
    return _on_all_coordinates(lambda m: product(m) + damping * m, x, typical), typical


def _curvature_along(gradient: Array, product: Operator, damping: ArrayLike) -> Array:
    """Its magnitude; or 1, if there is none."""
    heading = divide(gradient, norm(gradient))
    curvature = jnp.abs(dot(heading, product(heading))) + damping
    return jnp.where((curvature > 0) & (curvature < jnp.inf), curvature, 1)


def _on_all_coordinates(product: Operator, x: Chart, typical: Array) -> Operator:
    """The Hessian, with `typical` curvature on the null space of a projecting frame."""

    def hessian(m: Array) -> Array:
        tangential = x.project(m)
        return x.project(product(tangential)) + typical * (m - tangential)

    return hessian


def structured_newton(
    structure: Structure | None = None,
    *,
    learning_rate: ArrayLike | None = None,
    probes: int = PROBES,
) -> optax.GradientTransformationExtraArgs:
    """Newton's method with a structured precision (Lin, Nielsen, Khan and Schmidt, 2021).

    Hessian products move a factor B towards `B B^T = H` inside its group, and the step is
    `(B B^T)^-1 g`. The safeguards are ours: curvature counts by its magnitude, blocks that are
    measured exactly move all the way, L-BFGS pairs correct the step, and a Wolfe search sizes it.

    Args:
        structure: the pattern of B. The default is dense for up to 256 unknowns; beyond, it has
            eight dense rows and eight dense columns, placed by probing the first Hessian.
        learning_rate: if given, run the paper's update with this step size instead, with no
            safeguard. `B B^T` starts as the curvature along the first gradient.
        probes: the random products in each estimate of the entries outside dense rows and columns.
            One for each unknown is exact.
    """
    check_structure(structure, optional=True)
    probes = int(as_count(probes, "probes", least=1))
    if learning_rate is None:
        return as_transformation(LineSearchMethod(Preconditioned(structure, probes)))
    rate = as_setting(learning_rate, "learning_rate")
    return as_transformation(FixedStepNewton(rate, structure, probes))
