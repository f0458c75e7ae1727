"""The tests of the verdict: whether a Newton model shows a minimum, and where to doubt it.

Each compares a value with a value, or a step with the point in the model's own units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.escape import Ray
from jaxopt_rbo.descent.newton_model import NewtonModel
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision, relative_size
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm
from jaxopt_rbo.loop.status import Status


class Assessment(NamedTuple):
    gain: Array
    """The model's; infinite if there is none."""
    size: Array
    """The point's, in the model's units."""
    strikes: Array
    halted: Array
    """Whether the run can get no further."""
    short: Array
    clear: Array
    """Whether the Newton step is short, and gains nothing."""
    rounding: Array
    """Whether rounding the point explains its gain."""
    plausible: Array
    """Whether the run has converged, unless a trial shows otherwise."""


def seems_done(state: State, precision: Precision) -> Array:
    """A cheap guess, from the solver's own next step. It only decides when to review."""
    forecast, value = jnp.abs(dot(state.gradient, state.direction)), jnp.abs(state.value)
    magnitudes = state.x.magnitudes() + precision.eps * state.record.start_magnitudes
    relative = relative_size(state.direction, magnitudes, state.gradient)
    fallen = (state.grad_norm < state.progress.target) | (state.steps >= state.max_steps)
    settled = (relative <= precision.gradient) & (forecast <= precision.eps**0.75 * value / 10)
    settled |= forecast <= precision.eps * value / 100
    still = (relative <= precision.eps**0.85) & (fallen | (state.record.value == jnp.inf))
    return (fallen & settled) | still | underflows(state, precision)


def assess(precision: Precision, state: State, model: NewtonModel, solved: Array) -> Assessment:
    record, eps = state.record, precision.eps
    gain = jnp.where(solved & jnp.isfinite(model.gain), model.gain, jnp.inf)
    pinned = model.pinned if (held := state.x.held) is None else model.pinned | held
    own = jnp.where(pinned, 0, state.x.magnitudes())
    first = jnp.where(pinned, 0, record.start_magnitudes)
    vectors = model.step, own, first
    short = precision.is_short(*vectors, model.units)
    length, size, first_size = (norm(vector / model.units) for vector in vectors)
    size += eps * first_size
    # Where the minimum is infinitely far, steps stay long while their gain dies away.
    negligible, shrinking = eps**0.75 * jnp.abs(state.value), gain < record.least_gain / 2
    clear = (gain <= negligible) & (short | (shrinking & (record.least_gain <= negligible)))

    fell = state.value < record.value - 8 * eps * jnp.abs(state.value)
    strikes = jnp.where(fell | shrinking | ~solved, 0, record.strikes + 1)
    at_zero = solved & _has_vanished(state, precision) & (length <= eps**0.85 * size)
    # The last digits of a large unknown can outweigh all that a small one has left to go.
    at_zero &= jnp.all(jnp.abs(model.step) <= precision.step * (own + precision.step * first))
    halted = state.is_stuck | (strikes > 0) | at_zero
    rounding = model.firm_gain <= (precision.last_digits * size) ** 2
    # At a pole, the curvature is negative and would explain any gradient.
    rounding &= jnp.all(model.downhill == 0)
    # Nor does rounding excuse a valley that it hides, unless the whole value is rounding.
    rounding &= jnp.all(model.level == 0) | (jnp.abs(state.value) <= 100 * model.gain)
    # Across a kink, differences of gradients look like a huge curvature.
    kinked = record.by_differences & (state.obstacle == Status.STALLED)
    # A run halted in a valley too narrow for the dtype may have far to go, so is excused less.
    slight = jnp.where(jnp.any(model.level != 0), negligible, _slight_gain(state, precision))
    plausible = clear | (halted & ~kinked & ((model.firm_gain <= slight) | rounding))
    # A value that underflows has reached its least, unless the point is still on its way out.
    inward = dot(model.step / model.units, state.x.extent() / model.units) < 0
    plausible |= underflows(state, precision) & (inward | short)
    return Assessment(
        gain, size, strikes, halted, short, clear, rounding, plausible & (gain < jnp.inf)
    )


def trial_margin(state: State, precision: Precision) -> Array:
    """The least change of value that a trial must show."""
    rounding = 4 * precision.eps * dot(jnp.abs(state.gradient), state.x.magnitudes())
    return _slight_gain(state, precision) / 4 + jnp.where(
        _has_vanished(state, precision), rounding, 0
    )


def _has_vanished(state: State, precision: Precision) -> Array:
    """Whether the minimum looks like zero, beside which no gain is negligible."""
    return jnp.abs(state.value) <= precision.eps * jnp.abs(state.progress.first_value)


def _slight_gain(state: State, precision: Precision) -> Array:
    """A gain that a run which can get no further may leave behind."""
    return precision.eps**0.55 * jnp.abs(state.value)


def underflows(state: State, precision: Precision) -> Array:
    """Whether the value is about to round to zero, which would pass for a minimum."""
    least = float(jnp.finfo(jnp.float64 if precision.eps < 1e-10 else jnp.float32).tiny)
    # In float64, `norm` squares the entries of the gradient.
    least = (least**0.5 if precision.eps < 1e-10 else least) / precision.eps
    faded = jnp.minimum(least, precision.eps**2 * jnp.abs(state.progress.first_value))
    return (state.value > 0) & (state.value < faded)


def doubtful_rays(
    oracle: Oracle,
    state: State,
    model: NewtonModel,
    found: Assessment,
    trials: Array,
    restrain: Operator,
) -> list[Ray]:
    """Where to look before believing the model."""
    x, value, precision = state.x, jnp.abs(state.value), oracle.precision
    reach, near, once = (
        jnp.maximum(found.size, jnp.sqrt(value)),
        precision.eps**0.25,
        jnp.minimum(trials, 1),
    )

    def far(direction: Array) -> Array:
        length = norm(direction / model.units)
        return divide(direction, jnp.where(reach > 0, length / reach, norm(direction)))

    random = model.units * noise(model.step.size, model.step.dtype)
    directions = jnp.concatenate([jnp.stack([random, model.step, model.level]), model.downhill])
    random, ahead, *doubtful = jax.vmap(lambda m: x.project(restrain(far(x.project(m)))))(
        directions
    )
    # A residual that is rounded in proportion to the point changes the value by about this much.
    drift = precision.eps * norm(model.valley / model.units) * jnp.sqrt(value)
    way_back = x.coordinates(jax.tree.map(jnp.subtract, state.record.start, x.point))
    newton_trials = jnp.where(found.clear, 0, jnp.where(found.rounding, 2 * once, trials))
    sizes = x.magnitudes() + state.record.start_magnitudes
    vanished = x.magnitudes() <= precision.eps * state.record.start_magnitudes
    return [
        # No Newton step is short beside a minimum at zero, so they would go on until underflow.
        Ray(jnp.where(vanished, -x.extent(), 0), once),
        Ray(
            model.step, newton_trials, jnp.maximum(divide(reach, norm(model.step / model.units)), 1)
        ),
        *(Ray(sign * direction, trials) for direction in doubtful[::-1] for sign in (1, -1)),
        Ray(model.valley, trials, noise=drift),
        # A slope with no curvature matters in the end, however slight it is.
        Ray(-divide(jnp.where(model.flat, value, 0), state.gradient), trials),
        # Unknowns that no longer matter may have overshot on to a plateau.
        Ray(jnp.where(model.flat, way_back, 0), trials),
        # The edge of such a plateau may lie on either side of zero.
        *(Ray.off_shoulders(state, times * sizes, trials > 0) for times in (1, 2)),
        # No derivative shows a ridge, as on the cut locus; nor an inflection just ahead.
        Ray(near * random, once),
        Ray(near * ahead, once),
    ]
