"""The single-loop methods of Iwakiri, Wang, Ito and Takeda (2022), and their baselines.

Each is an optax transformation: call `update(updates, state, params, value_fn=fn, args=...)`. Those
that take gradients are solvers of `rbo.minimize`, and the `zo_` ones of `rbo.search`. In all,
`learning_rate` is a number, a schedule or any optax optimiser, and `scale` is the first t.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.descent.bridge import bare_rule
from jaxopt_rbo.descent.rules import FixedStep, as_transformation
from jaxopt_rbo.homotopy.estimators import Differences
from jaxopt_rbo.homotopy.first_order import Homotopy
from jaxopt_rbo.homotopy.schedules import Continuation, Plateau, Schedule, SingleLoop, Stationary
from jaxopt_rbo.homotopy.zeroth_order import ZerothOrder
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.inputs import as_count, as_setting, check_choice
from jaxopt_rbo.loop.statement import Helper
from jaxopt_rbo.manifolds.base import is_false
from jaxopt_rbo.manifolds.layout import as_point

type Rate = ArrayLike | optax.Schedule | optax.GradientTransformation | None


def slgh(
    learning_rate: Rate = None,
    *,
    scale: ArrayLike = 1.0,
    decay: ArrayLike | None = None,
    t_learning_rate: ArrayLike | None = None,
    t_slope: str = "trace",
    t_min: ArrayLike = 0.0,
    smoothed: Callable[..., Any] | None = None,
    samples: int = 10,
    keep: str = "last",
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Single-loop Gaussian homotopy: one step on `F(x, t) = E f(x + t u)`, then a smaller t.

    The ratio rule is `t <- decay * t`. With `t_learning_rate` it is the derivative rule,
    `t <- min(decay * t, t - t_learning_rate * G_t)`. On ripples, `zo_slgh` is far less noisy than
    sampled gradients.

    Args:
        learning_rate: the rule for x. By default each step is as long as a share of t, which needs
            no tuning but ends when t does.
        scale: the first t.
        decay: by default 0.997.
        t_learning_rate: selects the derivative rule.
        t_slope: G_t is the Hessian's "trace", as in the paper, or the "derivative" `t * trace`.
        t_min: the floor of t.
        smoothed: the closed form `F(x, t, *args)`. Without it, gradients of f are sampled.
        samples: the mirrored pairs of sampled gradients in each step.
        keep: return the "last" iterate, or that of least "value" or least "gradient".
        key: seeds the samples.
    """
    schedule = _single_loop(decay, t_learning_rate, t_slope)
    return _with_gradients(learning_rate, schedule, scale, t_min, smoothed, samples, keep, key)


def zo_slgh(
    learning_rate: Rate = None,
    *,
    scale: PyTree = None,
    decay: ArrayLike | None = None,
    t_learning_rate: ArrayLike | None = None,
    t_slope: str = "trace",
    t_min: ArrayLike | None = None,
    estimator: str = "forward",
    samples: int = 10,
    keep: str = "value",
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`slgh` from values alone. Arguments not listed are as there.

    Args:
        scale: the first t. That of `rbo.search` comes first, as does its `key`.
        decay: by default what takes t to its floor within the budget; in your own loop, 0.997.
        t_min: by default the cube root of the dtype's epsilon (the fourth, for the derivative
            rule), times `scale` if that is below 1.
        estimator: the paper's "forward" differences, or "antithetic" ones, which have less noise.
        samples: the directions in each step.
        keep: return the point of least "value" among all evaluated, or the "last" iterate.
    """
    check_choice(estimator, "estimator", ("forward", "antithetic"))
    check_choice(keep, "keep", ("value", "last"))
    schedule = _single_loop(decay, t_learning_rate, t_slope)
    options = {"antithetic": estimator == "antithetic", "keeps_last": keep == "last"}
    return _with_values(learning_rate, schedule, scale, t_min, samples, key, **options)


def double_loop(
    learning_rate: Rate,
    smoothed: Callable[..., Any],
    *,
    scale: ArrayLike = 1.0,
    tol: ArrayLike = 1e-3,
) -> optax.GradientTransformationExtraArgs:
    """Classical homotopy: descend on the closed form; halve t once its gradient is below `tol`."""
    schedule = Stationary(as_setting(tol, "tol"))
    return _with_gradients(learning_rate, schedule, scale, 0.0, smoothed, 1, "last", None)


def gradopt(
    learning_rate: Rate = None,
    *,
    scale: ArrayLike = 1.0,
    tol: ArrayLike | None = None,
    patience: int = 100,
    samples: int = 10,
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Graduated optimisation (Hazan, Levy and Shalev-Shwartz, 2016) on sampled gradients.

    It halves t after `patience` steps; with a `tol`, only steps that changed the estimate of F by
    at most that count. This is the Gaussian form that serves as SLGH's baseline, not the original,
    which smooths over a ball and projects and averages within each stage.
    """
    schedule = _plateau(tol, patience)
    return _with_gradients(learning_rate, schedule, scale, 0.0, None, samples, "last", key)


def zo_gradopt(
    learning_rate: Rate = None,
    *,
    scale: PyTree = None,
    tol: ArrayLike | None = None,
    patience: int = 100,
    t_min: ArrayLike | None = None,
    samples: int = 10,
    key: Array | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`gradopt` on forward differences of values."""
    return _with_values(learning_rate, _plateau(tol, patience), scale, t_min, samples, key)


def zo_sgd(
    learning_rate: Rate, *, scale: PyTree = 0.005, samples: int = 10, key: Array | None = None
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent on forward differences, at a small constant t."""
    return _with_values(learning_rate, _single_loop(1.0), scale, 0.0, samples, key)


def zo_adamm(
    learning_rate: ArrayLike, *, scale: PyTree = 0.005, samples: int = 10, key: Array | None = None
) -> optax.GradientTransformationExtraArgs:
    """`zo_sgd` with ZO-AdaMM's rule (Chen et al., 2019). The original draws from a sphere."""
    rule = as_transformation(_AdaMM(as_setting(learning_rate, "learning_rate")))
    return zo_sgd(rule, scale=scale, samples=samples, key=key)


class _Moments(NamedTuple):
    first: PyTree
    second: PyTree
    largest: PyTree


class _AdaMM(eqx.Module):
    """AMSGrad with decays 0.9 and 0.3, second moments from 1e-5, and no bias correction."""

    learning_rate: Array

    def init(self, params: PyTree) -> _Moments:
        return _Moments(*(optax.tree.full_like(params, value) for value in (0, 1e-5, 1e-5)))

    def update(
        self, updates: PyTree, state: _Moments, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, _Moments]:
        first = optax.tree.update_moment(updates, state.first, 0.9, 1)
        second = optax.tree.update_moment(updates, state.second, 0.3, 2)
        largest = jax.tree.map(jnp.maximum, second, state.largest)
        steps = jax.tree.map(
            lambda m, w: -self.learning_rate.astype(m.dtype) * m / jnp.sqrt(w), first, largest
        )
        return steps, _Moments(first, second, largest)


def _optional(value: ArrayLike | None, name: str) -> Array | None:
    return None if value is None else as_setting(value, name, zero_allowed=True)


def _single_loop(
    decay: ArrayLike | None, rate: ArrayLike | None = None, slope: str = "trace"
) -> SingleLoop:
    check_choice(slope, "t_slope", ("trace", "derivative"))
    ratio = _optional(decay, "decay")
    if ratio is not None and is_false(ratio <= 1):
        raise ValueError(f"decay must be at most 1, got {decay}.")
    return SingleLoop(ratio, _optional(rate, "t_learning_rate"), slope == "trace")


def _plateau(tol: ArrayLike | None, patience: int) -> Plateau:
    return Plateau(_optional(tol, "tol"), as_count(patience, "patience", least=1))


def _continuation(rate: Any, schedule: Schedule, t_min: ArrayLike | None) -> Continuation:
    if isinstance(rate, optax.GradientTransformation):
        rate = bare_rule(rate, "learning_rate")
    elif rate is not None:
        rate = rate if callable(rate) else as_setting(rate, "learning_rate")
        rate = as_transformation(FixedStep(rate))
    return Continuation(rate, schedule, _optional(t_min, "t_min"))


def _with_gradients(
    rate: Rate,
    schedule: Schedule,
    scale: ArrayLike,
    t_min: ArrayLike,
    smoothed: Callable[..., Any] | None,
    samples: int,
    keep: str,
    key: Array | None,
) -> optax.GradientTransformationExtraArgs:
    check_choice(keep, "keep", ("last", "value", "gradient"))
    if smoothed is not None:
        smoothed = Helper.of(smoothed, "smoothed", "x", "t", "batch")
    first, count = (
        as_setting(scale, "scale", zero_allowed=rate is not None),
        as_count(samples, "samples", least=1),
    )
    continuation = _continuation(rate, schedule, t_min)
    return as_transformation(Homotopy(continuation, first, smoothed, as_key(key), int(count), keep))


def _with_values(
    rate: Rate,
    schedule: Schedule,
    scale: PyTree,
    t_min: ArrayLike | None,
    samples: int,
    key: Array | None,
    antithetic: bool = False,
    keeps_last: bool = False,
) -> optax.GradientTransformationExtraArgs:
    count = int(as_count(samples, "samples", least=1))
    parts = (
        _continuation(rate, schedule, t_min),
        Differences(count, antithetic, schedule.needs_trace),
    )
    return as_transformation(
        ZerothOrder(*parts, keeps_last, scale=as_point(scale, "scale"), key=key)
    )
