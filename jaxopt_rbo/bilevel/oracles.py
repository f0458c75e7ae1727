"""Gradients, Hessian products and cross products of a bilevel problem, in chart coordinates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo._jaxprs.staging import Staged, stage
from jaxopt_rbo.bilevel.differentiation import second_derivatives, with_reverse_mode
from jaxopt_rbo.bilevel.lower_kinks import LowerKinks
from jaxopt_rbo.descent.autodiff import Function
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.loop.batches import Sampled, Stacked, averageable, seed_of
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.loop.tracing import no_gradient
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.kinks import Contact
from jaxopt_rbo.manifolds.layout import variables_of
from jaxopt_rbo.manifolds.packing import Leaves


class Oracles:
    """The objectives of a statement with two points.

    Attributes:
        start: the packs of the given x and y; y is moved inside its bounds, and `given_y` is not.
        whole: the two objectives, or their means over stacked batches; empty if any are sampled.
        sampled: the two objectives on the batch of a seed; or None. Beside x, their inputs are the
            arrays of the model's state and then the seed.
        model_state: the first state of a model that has one.
        fresh: where each outer step's start for y comes from, if it is drawn.
    """

    def __init__(
        self, statement: Statement, key: Array | None = None, fresh: Sampled | None = None
    ) -> None:
        self.x_layout, self.y_layout = statement.layout(0), statement.layout(1)
        self.seed, batches = seed_of(key), statement.batches
        self.model_state, self.fresh = statement.model_state, fresh
        state, state_structure = jax.tree.flatten(self.model_state)
        x, y = statement.points
        x, y = self.x_layout.pack(x), self.y_layout.pack(y)
        self.dtype = jnp.result_type(*x, *y)
        self.lower_kinks = LowerKinks.of(statement, self.dtype)
        self.x_layout = self.x_layout.with_kinks(statement.nonsmooth[0], x, self.dtype)
        self.y_layout = dataclasses.replace(self.y_layout, kinks=self.lower_kinks.at(x))
        self.given_y = y
        if (kinks := self.y_layout.kinks) is not None:
            y = self.y_chart(y).within(kinks).point  # The bounds may have moved with x.
        self.start = x, y
        dtypes = [leaf.dtype for leaf in x + y]

        def call(level: int, x: Leaves, y: Leaves, *given: PyTree) -> tuple[Array, PyTree]:
            points = self.x_layout.rebuild(x), self.y_layout.rebuild(y)
            value, aux = statement.objectives[level](*points, *given)
            dtypes.append(value.dtype)
            value = value.astype(self.dtype)
            value = self.lower_kinks.penalised(value, x, y) if level == 1 else value
            return value, averageable(aux) if batches and level == 0 else aux

        def on_all(level: int, x: Leaves, y: Leaves) -> tuple[Array, PyTree]:
            if batches is None:
                return call(level, x, y)
            on_batch, source = functools.partial(call, level, x, y), batches[level]
            return source.average(on_batch) if isinstance(source, Stacked) else on_batch(None)

        def on_one(level: int, inputs: Leaves, y: Leaves) -> tuple[Array, PyTree]:
            *arrays, seed = inputs
            given = [jax.tree.unflatten(state_structure, arrays[len(x) :])] if state else []
            if batches:
                source = batches[level]
                given.append(None if source is None else source.draw(seed))
            return call(level, arrays[: len(x)], y, *given)

        def both(fn: Callable[..., Any], inputs: Leaves) -> tuple[Staged, ...]:
            staged = [stage(functools.partial(fn, level), inputs, y) for level in (0, 1)]
            return tuple(with_reverse_mode(part, inputs, y) for part in staged)

        finite = not state and not any(isinstance(source, Sampled) for source in batches or ())
        self.whole = both(on_all, x) if finite else ()
        self.sampled = (
            both(on_one, [*x, *state, varied(jnp.uint32(0))]) if batches or state else None
        )
        self.precision = Precision.of(min(dtypes, key=lambda dtype: dtype.itemsize))

    def x_chart(self, x: Leaves) -> Chart:
        return self.x_layout.chart(x, self.dtype)

    def unbounded_chart(self, x: Leaves) -> Chart:
        """For the gradient of F itself, whatever bounds x has."""
        return self.x_layout.with_kinks(None, x, self.dtype).chart(x, self.dtype)

    def y_chart(self, y: Leaves) -> Chart:
        return self.y_layout.chart(y, self.dtype)

    def blank_aux(self) -> PyTree:
        return (self.sampled or self.whole)[0].zeros()[1]

    def require_gradient(self) -> None:
        """Raise unless x reaches the upper objective, directly or through y."""
        upper, lower = (part.has_gradient for part in self.sampled or self.whole)
        if not any(upper):
            raise no_gradient("The upper objective", "x or y")
        if not (upper[0] or lower[0]):
            raise no_gradient("The lower objective, like the upper,", "x")

    def ask(self, fn: Callable[..., PyTree], name: str, x: Chart, y: Chart, m: Array) -> Array:
        """Apply a user's `fn(x, y, r, *args)` to the tangent vector r at y with coordinates m."""
        points = self.x_layout.rebuild(x.point), self.y_layout.rebuild(y.point)
        answer = variables_of(fn(*points, self.y_layout.tangent_tree(y.tangent(m))))
        if tuple(leaf.shape for leaf in answer) != self.y_layout.packing.shapes:
            raise ValueError(f"{name}(x, y, r, *args) must return arrays shaped like r.")
        return y.coordinates(self.y_layout.pack(answer))


class FirstOrder(NamedTuple):
    """One objective at one pair."""

    value: Array
    aux: PyTree
    gradient: Array
    """In y."""
    feature_gradient: Leaves
    function: Function
    """The objective as a function of y."""
    y: Chart
    """The chart of the entries that the lower gradient leaves free."""
    euclidean: Leaves
    """The gradient in y, with its part on the other entries."""


class Lower(NamedTuple):
    """The lower objective at one pair, linearised once for any number of products."""

    value: Array
    gradient: Array
    hessian: Operator
    """Its results still need projecting."""
    cross: Callable[[Array], Leaves]
    function: Function
    y: Chart


class Slice:
    """The problem at one x. What depends on x alone, its features, is computed here once.

    With `seeds`, one for each level, it is the problem on those batches.
    """

    def __init__(
        self,
        oracles: Oracles,
        x: Chart,
        seeds: tuple[Array, Array] | None = None,
        model_state: PyTree = None,
    ) -> None:
        self.oracles, self.x = oracles, x
        self._parts = oracles.sampled if seeds and oracles.sampled else oracles.whole
        self.cost = self._parts[1].cost
        state = jax.tree.leaves(model_state)
        extras = [[*state, varied(number)] for number in seeds] if seeds else [[], []]

        def features(x: Leaves) -> tuple[PyTree, PyTree]:
            pairs = zip(self._parts, extras, strict=True)
            both = [part.features(part.data, x + extra) for part, extra in pairs]
            return eqx.partition(both, eqx.is_inexact_array)

        self._features, self._pull_features, self._indices = with_quick_products(
            lambda x: jax.vjp(features, x, has_aux=True), x.point
        )
        self.kinks = oracles.lower_kinks.at(x.point)

    def admitted(self, y: Chart) -> Chart:
        """y under the bounds and the penalty of this x."""
        return y if self.kinks is None else y.within(self.kinks)

    def function(self, level: int) -> Function:
        """The upper (0) or the lower (1) objective as a function of y."""
        return functools.partial(self._finish, level, self._features[level])

    def upper(self, y: Chart) -> FirstOrder:
        return self._first_order(0, y)

    def lower_gradient(self, y: Chart) -> FirstOrder:
        return self._first_order(1, self.admitted(y))

    def lower(self, y: Chart) -> Lower:
        y = self.admitted(y)
        value, euclidean, pull = second_derivatives(
            lambda *inputs: self._finish(1, *inputs)[0], self._features[1], y.point
        )
        y, gradient = y.facing(Chart.gradient(y, euclidean))
        hessian = y.hessian(euclidean, lambda u: with_quick_products(lambda u: pull(u)[1], u))

        def cross(v: Array) -> Leaves:
            return with_quick_products(lambda u: pull(u)[0], y.tangent(v))

        return Lower(value, gradient, hessian, cross, self.function(1), y)

    def hypergradient(self, upper: FirstOrder, lower: Lower, v: Array) -> Array:
        """`grad_x f - J[v]`, which is the gradient of F if y and v solve their problems."""
        pushes = self._pushes(upper, lambda: lower.hessian(v))
        if v.dtype == jnp.float64:
            return self._pull([upper.feature_gradient, lower.cross(-v)], pushes)
        # A tiny v underflows inside the product in float32. Scaling by a power of two is exact.
        exponent = jnp.clip(jnp.frexp(jnp.abs(v).max())[1], -120, 120)
        scale = jnp.ldexp(jnp.ones((), v.dtype), exponent)
        cross = jax.tree.map(lambda a: scale.astype(a.dtype) * a, lower.cross(-v / scale))
        return self._pull([upper.feature_gradient, cross], pushes)

    def cross(self, lower: Lower, v: Array) -> Array:
        """`J[v]`, the change of the lower gradient in x along v."""
        return self._pull([jax.tree.map(jnp.zeros_like, self._features[0]), lower.cross(v)])

    def x_gradient(
        self, upper: FirstOrder | None = None, lower: FirstOrder | None = None, weight: Any = 1
    ) -> Array:
        """The partial gradient of `f + weight * g`, without a level that is None."""
        slopes = jax.tree.map(jnp.zeros_like, self._features)
        if upper is not None:
            slopes[0] = upper.feature_gradient
        if lower is not None:
            slopes[1] = jax.tree.map(lambda a: (weight * a).astype(a.dtype), lower.feature_gradient)
        return self._pull(slopes, upper and self._pushes(upper, lambda: 0))

    def _pushes(self, upper: FirstOrder, response: Callable[[], Any]) -> Leaves | None:
        """The gradient that reaches x through bounds on y, given H v."""
        if not self.oracles.lower_kinks.bounds_follow_x:
            return None
        slopes, contact = upper.y.flatten(upper.euclidean) - response(), upper.y.contact
        low, high = (jnp.where(contact == side, slopes, 0) for side in (Contact.LOW, Contact.HIGH))
        return jax.vjp(self.oracles.lower_kinks.bounds, self.x.point)[1]((low, high))[0]

    def _pull(self, slopes: PyTree, pushes: Leaves | None = None) -> Array:
        """The gradient in x, which its bounds have no part in."""
        (euclidean,) = with_quick_products(self._pull_features, slopes)
        euclidean = euclidean if pushes is None else jax.tree.map(jnp.add, euclidean, pushes)
        # A second projection removes what rounding leaves of a large normal part.
        return Chart.project(self.x, Chart.gradient(self.x, euclidean))

    def _first_order(self, level: int, y: Chart) -> FirstOrder:
        finish = functools.partial(self._finish, level)
        differentiate = jax.value_and_grad(finish, argnums=(0, 1), has_aux=True)
        (value, aux), (in_features, in_y) = with_quick_products(
            differentiate, self._features[level], y.point
        )
        y, gradient = y.facing(Chart.gradient(y, in_y)) if level else (y, y.gradient(in_y))
        return FirstOrder(value, aux, gradient, in_features, self.function(level), y, in_y)

    def _finish(self, level: int, features: Leaves, y: Leaves) -> tuple[Array, PyTree]:
        part = self._parts[level]
        return part.finish(part.data, eqx.combine(features, self._indices[level]), y)
