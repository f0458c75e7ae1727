"""The derivatives that bilevel methods need, also of objectives for which JAX lacks some."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo._jaxprs.staging import Staged
from jaxopt_rbo.descent.autodiff import NO_RULE
from jaxopt_rbo.descent.oracle import difference
from jaxopt_rbo.descent.state import Evaluation
from jaxopt_rbo.linalg.dense import beside
from jaxopt_rbo.manifolds.packing import Leaves


def with_reverse_mode(staged: Staged, x: Leaves, y: Leaves) -> Staged:
    """`staged`; or if it has only forward derivatives, a version with reverse ones too."""
    features, finish = staged.features, staged.finish

    def whole(data: Leaves, x: Leaves, y: Leaves) -> tuple[Array, PyTree]:
        return finish(data, features(data, x), y)

    try:
        slopes = jax.grad(whole, (1, 2), has_aux=True, allow_int=True)
        jax.eval_shape(slopes, staged.data, x, y)
    except NO_RULE:
        return staged._replace(
            features=lambda _, x: x, finish=lambda *inputs: _by_jacobians(inputs, fn=whole)
        )
    return staged


@eqx.filter_custom_jvp
def _by_jacobians(inputs: tuple[PyTree, ...], *, fn: Callable[..., PyTree]) -> PyTree:
    """`fn(*inputs)`, whose derivatives of every order are products with forward Jacobians."""
    return fn(*inputs)


@_by_jacobians.def_jvp
def _by_jacobians_jvp(primals: Any, tangents: Any, *, fn: Callable[..., PyTree]) -> PyTree:
    (inputs,), (moves,) = primals, tangents
    moving, fixed = eqx.partition(inputs, jax.tree.map(lambda _, t: t is not None, inputs, moves))
    flat, unravel = ravel_pytree(moving)

    @jax.jacfwd
    def jacobians(flat: Array, fixed: PyTree) -> PyTree:
        return eqx.filter(fn(*eqx.combine(unravel(flat), fixed)), eqx.is_inexact_array)

    def along(jacobian: Array, like: Array) -> Array:
        return jnp.sum(jacobian * beside(move, jacobian).astype(jacobian.dtype), -1, like.dtype)

    output, move = _by_jacobians(inputs, fn=fn), ravel_pytree(moves)[0]
    floats = eqx.filter(output, eqx.is_inexact_array)
    return output, jax.tree.map(along, _by_jacobians((flat, fixed), fn=jacobians), floats)


def second_derivatives(
    fn: Callable[[PyTree, Leaves], Array], x: PyTree, y: Leaves
) -> tuple[Array, Leaves, Callable[[Leaves], tuple[PyTree, Leaves]]]:
    """The value, the gradient in y, and the change of both gradients along a move of y."""

    def gradient(x: PyTree, y: Leaves) -> tuple[Leaves, Array]:
        return jax.value_and_grad(fn, 1)(x, y)[::-1]

    try:
        # One pullback of the gradient gives both second derivatives, also through a `custom_vjp`.
        in_y, pull, value = with_quick_products(
            lambda *inputs: jax.vjp(gradient, *inputs, has_aux=True), x, y
        )
        return value, in_y, pull
    except NO_RULE:
        value, slopes = jax.value_and_grad(fn, (0, 1))(x, y)
    # A gradient that comes from a callback may not take a batch.
    by_differences = jax.custom_batching.sequential_vmap(functools.partial(_change, fn))
    return value, slopes[1], functools.partial(by_differences, x, y, value, slopes)


def _change(
    fn: Callable[[PyTree, Leaves], Array],
    x: PyTree,
    y: Leaves,
    value: Array,
    slopes: PyTree,
    u: Leaves,
) -> tuple[PyTree, Leaves]:
    """The derivative of the gradients `slopes` along u, by a difference."""
    (flat, unravel), sizes = ravel_pytree(slopes), jnp.abs(ravel_pytree((x, y))[0])

    def gradient_at(step: Array) -> tuple[Array, None]:
        moved = jax.tree.map(jnp.add, y, unravel(step)[1])
        return ravel_pytree(jax.grad(fn, (0, 1))(x, moved))[0], None

    m = ravel_pytree((jax.tree.map(jnp.zeros_like, x), u))[0]
    here, spacing = Evaluation(value, None, flat), float(jnp.finfo(flat.dtype).eps) ** 0.5
    return unravel(
        difference(gradient_at, here, m, jnp.where(sizes > 0, sizes, 1), spacing, None)[0]
    )
