"""Gradients, Hessian products and cross products of a bilevel problem, in chart coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.descent.stopping import Precision
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.loop.products import with_quick_products
from jaxopt_rbo.loop.staging import Staged, stage
from jaxopt_rbo.loop.tracing import check_output, check_signature, full_precision
from jaxopt_rbo.manifolds.chart import Chart, Leaves
from jaxopt_rbo.manifolds.layout import Layout, variables_of


class Oracles:
    """A problem bound to its arguments and to the shapes of its variables."""

    def __init__(
        self, problem: Bilevel, x: PyTree, y: PyTree, args: tuple[Any, ...], has_aux: bool
    ) -> None:
        self.x_layout = Layout.of(x, problem.x_manifold, "x")
        self.y_layout = Layout.of(y, problem.y_manifold, "y")
        self.args = args
        x, y = variables_of(x), variables_of(y)
        self.dtype = jnp.result_type(*x, *y)
        dtypes = [leaf.dtype for leaf in x + y]

        def staged(fn: Callable[..., Any], name: str, has_aux: bool) -> Staged:
            check_signature(fn, name, ("x", "y"), len(args))

            def on_leaves(x: Leaves, y: Leaves) -> tuple[Array, PyTree]:
                output = fn(self.x_layout.rebuild(x), self.y_layout.rebuild(y), *args)
                value, aux = check_output(output, name, has_aux)
                dtypes.append(value.dtype)
                return value.astype(self.dtype), aux

            with full_precision():
                return stage(on_leaves, x, y)

        self.upper = staged(problem.upper, "upper", has_aux)
        self.lower = staged(problem.lower, "lower", False)
        self.precision = Precision.of(min(dtypes, key=lambda dtype: dtype.itemsize))

    def x_chart(self, x: Leaves) -> Chart:
        return Chart.at(self.x_layout.manifolds, x, self.dtype)

    def y_chart(self, y: Leaves) -> Chart:
        return Chart.at(self.y_layout.manifolds, y, self.dtype)

    def blank_aux(self) -> PyTree:
        return self.upper.zeros()[1]


class Upper(NamedTuple):
    """The upper objective at one pair."""

    value: Array
    aux: PyTree
    gradient: Array
    """In y."""
    feature_gradient: Leaves


class Lower(NamedTuple):
    """The lower objective at one pair, linearised once for any number of products."""

    value: Array
    gradient: Array
    hessian: Operator
    """Its results still need projecting."""
    cross: Callable[[Array], Leaves]


class Slice:
    """The problem at one x. What depends on x alone, its features, is computed here once."""

    def __init__(self, oracles: Oracles, x: Chart) -> None:
        self.oracles, self.x = oracles, x

        def features(x: Leaves) -> tuple[PyTree, PyTree]:
            both = [part.features(part.data, x) for part in (oracles.upper, oracles.lower)]
            return eqx.partition(both, eqx.is_inexact_array)

        self._features, self._pull_features, self._indices = jax.vjp(
            features, x.point, has_aux=True
        )

    def upper(self, y: Chart) -> Upper:
        def value(features: Leaves, y: Leaves) -> tuple[Array, PyTree]:
            part = self.oracles.upper
            return part.finish(part.data, eqx.combine(features, self._indices[0]), y)

        differentiate = jax.value_and_grad(value, argnums=(0, 1), has_aux=True)
        (f, aux), (in_features, in_y) = with_quick_products(
            differentiate, self._features[0], y.point
        )
        return Upper(f, aux, y.gradient(in_y), in_features)

    def lower(self, y: Chart) -> Lower:
        # One pullback of the gradient gives both second derivatives, also through a `custom_vjp`.
        def linearize(features: Leaves, y: Leaves) -> tuple[Leaves, Callable[..., Any], Array]:
            return jax.vjp(self._lower_gradient, features, y, has_aux=True)

        euclidean, pull, value = with_quick_products(linearize, self._features[1], y.point)
        hessian = y.hessian(euclidean, lambda u: with_quick_products(lambda u: pull(u)[1], u))
        return Lower(value, y.gradient(euclidean), hessian, lambda v: pull(y.tangent(v))[0])

    def hypergradient(self, upper: Upper, lower: Lower, v: Array) -> Array:
        """`grad_x f - J[v]`, which is the gradient of F if y and v solve their problems."""
        (euclidean,) = self._pull_features([upper.feature_gradient, lower.cross(-v)])
        # A second projection removes what rounding leaves of a large normal part.
        return self.x.project(self.x.gradient(euclidean))

    def _lower_gradient(self, features: Leaves, y: Leaves) -> tuple[Leaves, Array]:
        part, features = self.oracles.lower, eqx.combine(features, self._indices[1])
        value, gradient = jax.value_and_grad(lambda y: part.finish(part.data, features, y)[0])(y)
        return gradient, value
