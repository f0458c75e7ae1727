"""Gradients and Hessian products of a function of a point, in whichever mode JAX can take them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo.descent.oracle import difference
from jaxopt_rbo.descent.state import Evaluation
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.packing import Leaves

Function = Callable[[Leaves], tuple[Array, PyTree]]

NO_RULE = (NotImplementedError, TypeError, ValueError, jax.errors.UnexpectedTracerError)
"""What JAX raises for a derivative that it cannot take. The function itself has traced already."""


def value_and_gradient(fn: Function, point: Leaves) -> tuple[tuple[Array, PyTree], Leaves]:
    return with_quick_products(functools.partial(_in_either_mode, fn), point)


def _in_either_mode(fn: Function, point: Leaves) -> tuple[tuple[Array, PyTree], Leaves]:
    """By reverse mode; or where that fails, as on a `while_loop`, by forward mode."""
    try:
        return jax.value_and_grad(fn, has_aux=True)(point)
    except NO_RULE:
        flat, unravel = ravel_pytree(point)

        def slope(index: Array) -> Array:
            unit = jax.nn.one_hot(index, flat.size, dtype=flat.dtype)
            return jax.jvp(lambda flat: fn(unravel(flat))[0], (flat,), (unit,))[1]

        slopes = jax.lax.map(slope, jnp.arange(flat.size), batch_size=min(flat.size, 64))
        return fn(point), unravel(slopes.astype(flat.dtype))


def evaluate(fn: Function, x: Chart) -> tuple[Chart, Evaluation]:
    """The chart of the entries that are free to move, and the evaluation in it."""
    (value, aux), euclidean = value_and_gradient(fn, x.point)
    x, gradient = x.facing(Chart.gradient(x, euclidean))
    return x, Evaluation(value, aux, gradient)


def second_order(
    fn: Function, x: Chart, faced: bool = False
) -> tuple[Chart, Evaluation, Operator] | None:
    """`evaluate`, and exact Hessian products, not yet projected; None if JAX has none.

    A chart that is `faced` keeps the free entries that it has.
    """

    def reverse() -> tuple[Leaves, Callable[[Leaves], Leaves], Any]:
        # Pulling back the gradient also works through a `custom_vjp`. Steering the products inside
        # it too would hide their transposes from the steering outside.
        euclidean, pull, output = with_quick_products(
            lambda point: jax.vjp(lambda a: _in_either_mode(fn, a)[::-1], point, has_aux=True),
            x.point,
        )
        return euclidean, lambda u: with_quick_products(lambda u: pull(u)[0], u), output

    def forward() -> tuple[Leaves, Callable[[Leaves], Leaves], Any]:
        return jax.linearize(lambda a: value_and_gradient(fn, a)[::-1], x.point, has_aux=True)

    for mode in (reverse, forward):
        try:
            euclidean, product, (value, aux) = mode()
            jax.eval_shape(product, x.point)
        except NO_RULE:
            continue
        face, slopes = x.facing(Chart.gradient(x, euclidean))
        face = x if faced else face
        return face, Evaluation(value, aux, slopes), face.hessian(euclidean, product)
    return None


def linearize(fn: Function, x: Chart, faced: bool = False) -> tuple[Chart, Evaluation, Operator]:
    """`second_order`, or else products by differences of gradients."""
    if exact := second_order(fn, x, faced):
        return exact
    face, here = evaluate(fn, x)
    x, sizes, spacing = x if faced else face, x.magnitudes(), float(jnp.finfo(x.dtype).eps) ** 0.5

    def gradient_at(step: Array) -> tuple[Array, None]:
        target, there = evaluate(fn, x.moved_to(x.move(step)))
        return x.continued(target, step, there.gradient), None

    magnitudes = jnp.where(sizes > 0, sizes, 1)
    return x, here, lambda m: difference(gradient_at, here, m, magnitudes, spacing, None)[0]
