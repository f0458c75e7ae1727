"""A first Gaussian for inference: a Laplace fit to a slightly smoothed density.

The plain mode of a hierarchical model is a poor guide, or does not exist: in a funnel the density
rises without bound on a spike that holds no mass. Smoothing each entry by its own conditional
width removes the spike, and leaves the mode and the curvature of a Gaussian as they were.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.directions import LBFGS
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.objective import Smooth
from jaxopt_rbo.descent.oracle import Oracle
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.descent.solver import begin, run
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.branching import fori_loop, select, when, while_loop
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.natural import probing
from jaxopt_rbo.natural.density import Density, mirrored
from jaxopt_rbo.natural.groups.arrow import Arrow
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.dense import Dense
from jaxopt_rbo.natural.newton import PROBES

_MAX_STAGES, _STEPS_IN_A_STAGE = 30, 25
_PAIRS, _MAX_RESCALINGS = 4, 16
_PARTIAL_FITS = 5
"""A dense factor is fitted at once. Any other moves half way each time."""
_SLIGHT = 0.03
"""The share of the widths by which to smooth, far from the mass."""
_HOPELESS = 10
"""Nats for each entry, by which a start falls short if it is four standard deviations off."""
_NEGLIGIBLE = 0.01
"""A gain in nats that the later steps would not notice."""


class _Widths(NamedTuple):
    """Each entry's width given all the others, and the smoothing that they set."""

    scales: Array
    offsets: Array
    gradient: Array
    """That of the smoothed density."""
    finite: Array
    settled: Array
    rounds: Array


class _Stage(NamedTuple):
    mean: Array
    scales: Array
    factor: Factor
    is_fitted: Array
    gain: Array
    """The nats that its descent gained."""
    unfitted: Array
    """Gradients since the last fit."""
    gradients: Array
    number: Array
    done: Array


class _NearMode(Termination):
    enough: Array
    """The predicted gain, in nats, below which to stop."""

    def is_done(self, oracle: Oracle, state: State) -> tuple[Array, None]:
        near = (state.steps > 0) & (-dot(state.gradient, state.direction) <= self.enough)
        return near | (state.grad_norm == 0), None


def first_gaussian(
    density: Density, x0: Array, plain: Factor, scale: Array, placing: bool, farthest: Array
) -> tuple[Array, Factor, Array]:
    """The mean and the factor of the fit, and the gradients taken.

    Args:
        density: the target.
        x0: where to start.
        plain: the identity of the factor's pattern.
        scale: the first width of every entry.
        placing: whether to choose the indices of the pattern's dense rows and columns.
        farthest: a mean or a width this large has run away.
    """
    size, zero = x0.size, jnp.int32(0)
    fits = 1 if isinstance(plain, Dense) else _PARTIAL_FITS
    fit_cost = 2 * fits * plain.fit_cost(PROBES)
    near = 1 + size / 20  # A mean that is a third of a standard deviation off loses this much.

    def stage(old: _Stage) -> _Stage:
        # Far from the mass, as up an exponential wall, full widths would distort the way down.
        # A funnel offers about a nat for each entry, so slight smoothing stops short of one.
        is_far = old.gain > 3 * size
        share = jnp.where(is_far, _SLIGHT, 1).astype(x0.dtype)
        widths = _equilibrated(density, old.mean, old.scales, share, farthest)
        scales, on_wall = widths.scales, is_far & (widths.rounds > 1)
        is_ripe = ((old.gain < near) & widths.settled) | (old.unfitted >= fit_cost)
        due = widths.finite & ~on_wall & is_ripe

        def fit(_: object) -> tuple[Factor, Array]:
            hessian = density.hessian(
                old.mean, widths.offsets, widths.gradient, lambda v: v / scales
            )
            factor, products = plain.from_diagonal(scales), zero
            if isinstance(factor, Arrow):
                factor, products = probing.first_factor(hessian, factor, placing, scales)

            def refine(k: Array, factor: Factor) -> Factor:
                new = factor.fitted(hessian, PROBES, k, jnp.full((), 0.5, x0.dtype))
                return select(jnp.isfinite(new.bound()), new, factor)

            return fori_loop(0, fits, refine, factor), 2 * products + fit_cost

        factor, cost = when(due, fit, (old.factor, zero))
        is_fitted = (old.is_fitted | due) & ~on_wall
        # On a wall, an entry that matters little could go anywhere unnoticed, so it is held back.
        pulls = jnp.abs(scales * widths.gradient)
        diagonal = scales * jnp.where(on_wall, divide(pulls, pulls.max()), 1)

        def colour(u: Array) -> Array:
            return jnp.where(is_fitted, factor.apply_transposed(u), diagonal * u)

        rule = _NearMode(jnp.where(is_far, size, _NEGLIGIBLE).astype(x0.dtype))
        mean, gain, descent = _descended(density, old.mean, widths.offsets, colour, rule)
        descent += 2 * _PAIRS * widths.rounds
        is_lost = ~(widths.finite & (norm(mean) < farthest))
        done = is_lost | (due & ~is_far & widths.settled & ~(gain > near))
        return _Stage(
            mean,
            scales,
            factor,
            is_fitted,
            gain,
            jnp.where(due, 0, old.unfitted) + descent,
            old.gradients + cost + descent,
            old.number + 1,
            done | (old.number + 1 >= _MAX_STAGES),
        )

    no, unknown = jnp.bool_(False), jnp.full((), jnp.inf, x0.dtype)
    scales = jnp.broadcast_to(scale.astype(x0.dtype), x0.shape)
    start = _Stage(_drawn_in(density, x0), scales, plain, no, unknown, zero, zero, zero, no)
    end = while_loop(lambda s: ~s.done, stage, start)
    return end.mean, _better_factor(density, end), end.gradients


def _drawn_in(density: Density, x0: Array) -> Array:
    """The start; or a fraction of it, if that is so much better that x0 was clearly no guess.

    A random start can lie far up an exponential wall, and the way down from there can end in a poor
    local maximum. Unconstrained parameters are mostly tame near zero.
    """
    points = jnp.array([1, 1 / 2, 1 / 4, 1 / 8], x0.dtype)[:, None] * x0[None]
    values = density.values(points)
    values = jnp.where(jnp.isfinite(values), values, -jnp.inf)
    return jnp.where(values.max() > values[0] + _HOPELESS * x0.size, points[values.argmax()], x0)


def _equilibrated(
    density: Density, mean: Array, scales: Array, share: Array, widest: Array
) -> _Widths:
    """Rescale the widths until each entry's gradient varies over them as a Gaussian's would.

    The offsets that measure this, and that smooth the density, are a `share` of the widths.
    """
    signs = mirrored(jnp.sign(noise(_PAIRS * mean.size, mean.dtype)).reshape(_PAIRS, -1))
    finest = _finest(mean)

    def rescale(old: _Widths) -> _Widths:
        lengths = jnp.maximum(share * old.scales, finest)
        offsets = lengths[None] * signs
        values, gradients = density.values_and_gradients(mean[None] + offsets)
        changes = old.scales[None] * (gradients[:_PAIRS] - gradients[_PAIRS:]) / 2
        ratios = jnp.sqrt(lengths / old.scales) * jnp.mean(changes**2, 0) ** -0.25
        finite = jnp.isfinite(values).all() & jnp.isfinite(gradients).all()
        # Beside a wall, widths could swing for ever, so the later rounds only narrow them.
        growth = jnp.where(2 * old.rounds < _MAX_RESCALINGS, 10, 1).astype(mean.dtype)
        ratios = jnp.where(finite, jnp.clip(ratios, 0.03, growth), 0.1)
        new = jnp.clip(old.scales * ratios, finest, widest)
        settled = finite & jnp.all((new < 3 * old.scales) & (old.scales < 3 * new))
        gradient = -gradients[::_PAIRS].mean(0)
        return _Widths(new, offsets[::_PAIRS], gradient, finite, settled, old.rounds + 1)

    no = jnp.bool_(False)
    start = _Widths(scales, signs[::_PAIRS], mean, no, no, jnp.int32(0))
    return while_loop(lambda w: ~w.settled & (w.rounds < _MAX_RESCALINGS), rescale, start)


def _descended(
    density: Density, mean: Array, offsets: Array, colour: Callable[[Array], Array], rule: _NearMode
) -> tuple[Array, Array, Array]:
    """The mean after L-BFGS on the smoothed density, the nats gained, and the gradients taken."""

    def loss(u: Leaves) -> tuple[Array, None]:
        return -density.values((mean + colour(u[0]))[None] + offsets).mean(), None

    origin = jnp.zeros_like(mean)
    oracle = Smooth(loss, Layout.of(origin, None, "x"), mean.dtype, Precision.of(mean.dtype))
    method = LineSearchMethod(LBFGS())
    end, _ = run(method, oracle, rule, begin(method, oracle, [origin], rule, _STEPS_IN_A_STAGE))
    gain = end.progress.first_value - end.value
    shift = jnp.where(gain > 0, colour(end.x.point[0]), 0)
    return mean + shift, gain, len(offsets) * end.counts.gradients


def _better_factor(density: Density, end: _Stage) -> Factor:
    """The fit, unless the widths alone have the better ELBO, as at a kink or an inflection."""
    draws = mirrored(noise(_PAIRS * end.mean.size, end.mean.dtype, 1).reshape(_PAIRS, -1))
    diagonal = end.factor.from_diagonal(end.scales)
    points = jnp.concatenate([k.colour(end.mean, draws) for k in (end.factor, diagonal)])
    fitted, plain = density.values(points).reshape(2, -1).mean(1)
    is_better = fitted + end.factor.log_det() >= plain + diagonal.log_det()
    return select(end.is_fitted & is_better, end.factor, diagonal)


def _finest(mean: Array) -> Array:
    return 4 * jnp.finfo(mean.dtype).eps * jnp.abs(mean)


def is_resolved(mean: Array, factor: Factor) -> Array:
    """Whether samples differ from the mean by more than its rounding."""
    return jnp.all(jnp.sqrt(factor.variances()) > 2 * _finest(mean))
