"""Conjugate gradients that report why they stopped."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.linalg.dense import divide, dot, norm

Operator = Callable[[Array], Array]


class CGFlag(enum.IntEnum):
    """How a solve ended."""

    SOLVED = 0
    UNFINISHED = 1
    """The steps ran out."""
    SINGULAR = 2
    """A direction had no curvature, or the recomputed residual contradicted the recurrence."""
    INDEFINITE = 3
    """A direction had negative curvature."""
    NON_FINITE = 4


class CGResult(NamedTuple):
    x: Array
    flag: Array
    residual_norm: Array
    products: Array
    """Calls of the operator."""
    direction: Array
    """The last search direction: the one at fault, if the flag is SINGULAR or INDEFINITE."""
    least_curvature: Array
    """The least Rayleigh quotient of the preconditioned operator along any search direction."""
    condition: Array
    """An estimate, mostly from below, of the condition number of the preconditioned operator."""


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    scalars: Array
    """r.r, r.z and the direction's squared length, with z the preconditioned residual."""
    curvatures: Array
    """The least and the greatest Rayleigh quotient so far."""
    steps: Array
    flag: Array


def cg(
    operator: Operator,
    b: Array,
    *,
    rtol: ArrayLike,
    atol: ArrayLike = 0.0,
    max_steps: ArrayLike,
    project: Operator | None = None,
    precondition: Operator | None = None,
    verify: ArrayLike | None = None,
) -> CGResult:
    """Solve `operator(x) = b` from zero, for a symmetric positive-definite operator.

    Args:
        operator: a linear function of arrays shaped like `b`.
        b: the right-hand side. Zero gives zero.
        rtol: stop once the residual has fallen by this factor, in the preconditioned norm too.
        atol: or once its norm is at most this.
        max_steps: the most steps to take.
        project: the projection on the subspace to solve in, if it is not the whole space.
        precondition: an approximate inverse of the operator.
        verify: if given, recompute the residual and flag one above `verify * |b|` as SINGULAR.
    """
    project = project or (lambda r: r)
    eps = float(jnp.finfo(b.dtype).eps)

    def measure(residual: Array) -> tuple[Array, Array, Array]:
        squared = dot(residual, residual)
        if precondition is None:
            return residual, squared, squared
        z = project(precondition(residual))
        return z, squared, dot(residual, z)

    # A unit right-hand side keeps the products below in range at any scale.
    b = project(b)
    scale = norm(b)
    b = divide(b, scale)
    z, squared, first = measure(b)
    relative = jnp.maximum(jnp.asarray(rtol, b.dtype), eps) ** 2
    absolute = divide(jnp.asarray(atol, b.dtype), scale) ** 2

    def judge(squared: Array, rz: Array) -> Array:
        solved = (squared <= absolute) | ((squared <= relative) & (rz <= relative * first))
        flag = jnp.where(solved, CGFlag.SOLVED, CGFlag.UNFINISHED)
        return jnp.where(jnp.isfinite(squared), flag, CGFlag.NON_FINITE).astype(jnp.int32)

    def step(state: _State) -> _State:
        _, rz, length = state.scalars
        product = operator(state.direction)
        curvature = dot(state.direction, product)
        quotient = curvature / length
        least, greatest = state.curvatures
        usable = quotient > 4 * eps * greatest
        alpha = jnp.where(usable, divide(rz, curvature), 0)
        residual = project(state.residual - alpha * product)
        z, squared, next_rz = measure(residual)
        beta = next_rz / rz
        fault = jnp.where(quotient < -100 * eps * greatest, CGFlag.INDEFINITE, CGFlag.SINGULAR)
        flag = jnp.where(usable | ~jnp.isfinite(squared), judge(squared, next_rz), fault)
        return _State(
            state.x + alpha * state.direction,
            residual,
            usable.astype(b.dtype) * z + jnp.where(usable, beta, 1) * state.direction,
            jnp.stack([squared, next_rz, next_rz + beta**2 * length]),
            jnp.stack([jnp.minimum(least, quotient), jnp.maximum(greatest, quotient)]),
            state.steps + 1,
            flag.astype(jnp.int32),
        )

    end = jax.lax.while_loop(
        lambda state: (state.flag == CGFlag.UNFINISHED) & (state.steps < max_steps),
        step,
        _State(
            jnp.zeros_like(b),
            b,
            z,
            jnp.stack([squared, first, first]),
            jnp.array([jnp.inf, 0], b.dtype),
            jnp.int32(0),
            judge(squared, first),
        ),
    )
    flag, residual, products = end.flag, jnp.sqrt(end.scalars[0]), end.steps
    if verify is not None:
        residual, products = norm(project(b - operator(end.x))), products + 1
        flag = jnp.where((flag == CGFlag.SOLVED) & ~(residual <= verify), CGFlag.SINGULAR, flag)
    least, greatest = end.curvatures
    # Rayleigh quotients show a few outlying eigenvalues; a slow rate shows a wide, dense spectrum.
    fall = jnp.minimum(end.scalars[1] / first, 1)
    by_rate = (4 * (end.steps - 1).astype(b.dtype) / jnp.log(4 / fall)) ** 2
    condition = jnp.fmax(jnp.fmax(divide(greatest, least), by_rate), 1)
    x, residual = scale * end.x, scale * residual
    return CGResult(x, flag, residual, products, end.direction, least, condition)
