"""Conjugate gradients that report why they stopped."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg.branching import while_loop
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm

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
    gain: Array | None = None
    """With a radius: `<b, x> - <x, operator(x)> / 2`."""
    calls: PyTree = None
    """The sum of the calls that the operator reported, if it did."""


class Plateau(NamedTuple):
    """A reason to stop before `rtol`: the last steps have gained little of the whole.

    The gain of a step is what it takes off the squared error, in the operator's norm. So this sees
    the error itself, which a residual bounds only with the root of the condition number.
    """

    rtol: ArrayLike
    """The residual must still fall by this factor."""
    share: ArrayLike
    """The most that about the last quarter of the steps may have gained."""
    steps: ArrayLike = 0
    """The fewest to take. After a good guess, what is left can take long to show."""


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
    gain: Array | None
    recent_gain: Array | None
    calls: PyTree


def cg(
    operator: Callable[[Array], Any],
    b: Array,
    *,
    rtol: ArrayLike,
    atol: ArrayLike = 0.0,
    max_steps: ArrayLike,
    project: Operator | None = None,
    precondition: Operator | None = None,
    verify: ArrayLike | None = None,
    radius: ArrayLike | None = None,
    units: Array | None = None,
    plateau: Plateau | None = None,
    guess: Array | None = None,
    calls: PyTree = None,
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
        radius: if given, truncate as Steihaug does. A step that would leave this ball, or that has
            no positive curvature, ends on its surface, and that counts as SOLVED.
        units: the unit of each unknown. Residuals are multiplied by these before they are measured.
        plateau: if given, a solve that has reached one counts as SOLVED too.
        guess: a direction that may be like the solution. CG starts from its best multiple.
        calls: if given, the operator returns its product and a pytree of counts to add to these.
    """
    project = project or (lambda r: r)
    eps = float(jnp.finfo(b.dtype).eps)

    def weighed(residual: Array) -> Array:
        return residual if units is None else units * residual

    def multiply(vector: Array, calls: PyTree) -> tuple[Array, PyTree]:
        product, more = (operator(vector), None) if calls is None else operator(vector)
        return product, jax.tree.map(jnp.add, calls, more)

    def measure(residual: Array) -> tuple[Array, Array, Array]:
        squared = dot(weighed(residual), weighed(residual))
        if precondition is None and units is None:
            return residual, squared, squared
        z = residual if precondition is None else project(precondition(residual))
        return z, squared, dot(residual, z)

    # A unit right-hand side keeps the products below in range at any scale.
    b = project(b)
    scale = norm(weighed(b))
    b = divide(b, scale)
    z, squared, first = measure(b)
    relative = jnp.maximum(jnp.asarray(rtol, b.dtype), eps) ** 2
    absolute = divide(jnp.asarray(atol, b.dtype), scale) ** 2

    def judge(squared: Array, rz: Array, relative: Array) -> Array:
        solved = (squared <= absolute) | ((squared <= relative) & (rz <= relative * first))
        flag = jnp.where(solved, CGFlag.SOLVED, CGFlag.UNFINISHED)
        return jnp.where(jnp.isfinite(squared), flag, CGFlag.NON_FINITE).astype(jnp.int32)

    def step(state: _State) -> _State:
        _, rz, length = state.scalars
        product, calls = multiply(state.direction, state.calls)
        curvature = dot(state.direction, product)
        quotient = curvature / length
        least, greatest = state.curvatures
        usable = quotient > (4 * eps * greatest if radius is None else 0)
        alpha = jnp.where(usable, divide(rz, curvature), 0)
        gain, recent = state.gain, state.recent_gain
        if radius is not None:
            room = _way_to_surface(state.x, state.direction, divide(jnp.asarray(radius), scale))
            truncated = ~usable | (alpha >= room)
            alpha = jnp.where(truncated, room, alpha)
        if gain is not None and recent is not None:
            gained = alpha * (rz - alpha * curvature / 2)
            age = state.steps.astype(b.dtype)
            gain, recent = gain + gained, recent * age / (age + 4) + gained
        residual = project(state.residual - alpha * product)
        z, squared, next_rz = measure(residual)
        beta = next_rz / rz
        fault = jnp.where(quotient < -100 * eps * greatest, CGFlag.INDEFINITE, CGFlag.SINGULAR)
        wanted = relative
        if plateau is not None and gain is not None and recent is not None:
            early = jnp.maximum(relative, jnp.asarray(plateau.rtol, b.dtype) ** 2)
            level = (recent < plateau.share * gain) & (age >= plateau.steps)
            wanted = jnp.where(level, early, relative)
        flag = jnp.where(usable | ~jnp.isfinite(squared), judge(squared, next_rz, wanted), fault)
        if radius is not None:
            flag = jnp.where(truncated & jnp.isfinite(squared), CGFlag.SOLVED, flag)
        return _State(
            state.x + alpha * state.direction,
            residual,
            usable.astype(b.dtype) * z + jnp.where(usable, beta, 1) * state.direction,
            jnp.stack([squared, next_rz, next_rz + beta**2 * length]),
            jnp.stack([jnp.minimum(least, quotient), jnp.maximum(greatest, quotient)]),
            state.steps + 1,
            flag.astype(jnp.int32),
            gain,
            recent,
            calls,
        )

    nothing = None if radius is None and plateau is None else jnp.zeros((), b.dtype)
    x, residual, gain, rz = jnp.zeros_like(b), b, nothing, first
    if guess is not None:
        guess = project(divide(guess, norm(guess)))
        product, calls = multiply(guess, calls)
        curvature = dot(guess, product)
        alpha = jnp.where(curvature > 0, dot(b, guess) / curvature, 0)
        x, residual = alpha * guess, project(b - alpha * product)
        z, squared, rz = measure(residual)
        gain = None if gain is None else alpha**2 * curvature / 2
    scalars, curvatures = jnp.stack([squared, rz, rz]), jnp.array([jnp.inf, 0], b.dtype)
    flag = judge(squared, rz, relative)
    end = while_loop(
        lambda state: (state.flag == CGFlag.UNFINISHED) & (state.steps < max_steps),
        step,
        _State(x, residual, z, scalars, curvatures, jnp.int32(0), flag, gain, nothing, calls),
    )
    flag, residual, products, calls = end.flag, jnp.sqrt(end.scalars[0]), end.steps, end.calls
    products += int(guess is not None)
    if verify is not None:
        product, calls = multiply(end.x, calls)
        residual, products = norm(weighed(project(b - product))), products + 1
        flag = jnp.where((flag == CGFlag.SOLVED) & ~(residual <= verify), CGFlag.SINGULAR, flag)
    least, greatest = end.curvatures
    # Rayleigh quotients show a few outlying eigenvalues; a slow rate shows a wide, dense spectrum.
    fall = jnp.minimum(end.scalars[1] / rz, 1)
    by_rate = (4 * (end.steps - 1).astype(b.dtype) / jnp.log(4 / fall)) ** 2
    condition = jnp.fmax(jnp.fmax(divide(greatest, least), by_rate), 1)
    x, residual = scale * end.x, scale * residual
    gain = None if radius is None or end.gain is None else scale * (scale * end.gain)
    return CGResult(x, flag, residual, products, end.direction, least, condition, gain, calls)


def probe[Result](solve: Callable[..., Result], units: Array) -> Result:
    """Solve for a random right-hand side, which meets every bad direction of the operator.

    CG cannot reduce the residual along a direction without positive curvature, and a random
    vector has a share of about `size ** -0.5` there. Asking for a hundredth of that forces CG
    to find such a direction 99 times in 100.
    """
    b = noise(units.size, units.dtype) / units
    return solve(b, rtol=probe_tolerance(units.size), verify=3e-3, units=units)


def probe_tolerance(size: int) -> float:
    return min(1e-3, 0.01 / size**0.5)


def _way_to_surface(x: Array, direction: Array, radius: Array) -> Array:
    """The t >= 0 with `|x + t direction| = radius`, in units that keep the squares in range."""
    x, length = x / radius, norm(direction)
    along, room = dot(x, direction) / length, jnp.maximum(1 - dot(x, x), 0)
    return radius / length * divide(room, along + jnp.sqrt(along**2 + room))
