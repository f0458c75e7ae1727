"""The published bilevel methods that need step sizes, each an optax transformation of (x, y).

A `learning_rate` serves both levels unless `lower_learning_rate` is given. Either may be a schedule
over outer steps. `move` is "retract" or "exp", the map that takes each step.
"""

from typing import Literal

import optax
from jax.typing import ArrayLike

from jaxopt_rbo.bilevel import parts
from jaxopt_rbo.bilevel.assembly import Move, double_loop
from jaxopt_rbo.bilevel.estimator import Estimator
from jaxopt_rbo.descent.rules import FixedStep, PowerSchedule, as_transformation
from jaxopt_rbo.loop.inputs import as_count, as_setting, check_choice

type Rate = ArrayLike | optax.Schedule
Name = Literal["exact", "cg", "neumann", "unroll"]

_PENALTY_POWERS = {"none": (1 / 3, 0.0), "upper": (3 / 5, 2 / 5), "both": (5 / 7, 4 / 7)}


def rhgd(
    learning_rate: Rate = 0.1,
    lower_steps: int = 20,
    *,
    estimator: Name | Estimator = "cg",
    lower_learning_rate: Rate | None = None,
    linear_tol: ArrayLike | None = None,
    max_linear_steps: int | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """Riemannian hypergradient descent (Han, Mishra, Jawanpuria and Takeda, arXiv:2402.03883).

    Each outer step takes `lower_steps` gradient steps on y, estimates the hypergradient, and takes
    one gradient step on x. Unlike the authors' code, CG runs on the Hessian and not on its square,
    the Neumann sum has exactly the terms asked for, and unrolling is right in any metric.

    Args:
        learning_rate: the step size.
        lower_steps: the steps on y for each step on x.
        estimator: "exact", "cg", "neumann" or "unroll", or any from `rbo.parts`. "neumann" takes
            the first lower step size as its own.
        lower_learning_rate: sets the lower step size alone.
        linear_tol: a fixed bound on the norm of CG's residual. By default it follows the
            hypergradient's norm down.
        max_linear_steps: the cap on CG's steps, or the Neumann sum's terms; by default 50.
        move: "retract" or "exp".
    """
    outer, lower = _rates(learning_rate, lower_learning_rate)
    as_count(lower_steps, "lower_steps", least=1)
    if not isinstance(estimator, Estimator):
        check_choice(estimator, "estimator", ("exact", "cg", "neumann", "unroll"))
        passes = 50 if max_linear_steps is None else max_linear_steps
        estimator = {
            "exact": parts.exact,
            "cg": lambda: parts.cg(passes, tol=linear_tol),
            "neumann": lambda: parts.neumann(_first(lower), passes),
            "unroll": lambda: parts.unrolled(lower_steps),
        }[estimator]()
    return double_loop(parts.descent(_rule(lower), lower_steps), estimator, _rule(outer), move=move)


def rshgd(
    learning_rate: Rate = 0.1,
    lower_steps: int = 5,
    *,
    estimator: Name | Estimator = "exact",
    lower_learning_rate: Rate | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """`rhgd` for minibatches (Han et al., arXiv:2402.03883), with step sizes that fade.

    A number as a rate is multiplied by `(1 + t / 100) ** -0.5`, which is our choice. The authors'
    code reuses one batch for all lower steps; here each step, f, H and J draw their own.
    """
    outer, lower = (_fading(rate) for rate in _rates(learning_rate, lower_learning_rate))
    return rhgd(outer, lower_steps, estimator=estimator, lower_learning_rate=lower, move=move)


def riebo(
    learning_rate: Rate = 0.1,
    lower_steps: int = 20,
    *,
    max_linear_steps: int = 5,
    lower_learning_rate: Rate | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """`rhgd` with a few CG steps from the previous v, after Li and Ma (arXiv:2402.02019).

    It follows our recollection of RieBO, and has not been checked line by line against the paper.
    """
    estimator = parts.cg(max_linear_steps, tol=0.0, warm_start=True)
    return rhgd(
        learning_rate,
        lower_steps,
        estimator=estimator,
        lower_learning_rate=lower_learning_rate,
        move=move,
    )


def riesbo(
    learning_rate: Rate = 0.1,
    lower_steps: int = 5,
    *,
    linear_learning_rate: ArrayLike | None = None,
    max_linear_steps: int = 30,
    lower_learning_rate: Rate | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """`rshgd` with the random Neumann estimator, after Li and Ma (arXiv:2402.02019).

    The estimator is that of their code, except that the first term can be drawn too. The rest has
    not been checked line by line against the paper. `max_linear_steps` counts the terms of the sum,
    and `linear_learning_rate` is its step size, by default the first lower one.
    """
    _, lower = _rates(learning_rate, lower_learning_rate)
    rate = _first(lower) if linear_learning_rate is None else linear_learning_rate
    estimator = parts.random_neumann(rate, max_linear_steps)
    return rshgd(
        learning_rate, lower_steps, estimator=estimator, lower_learning_rate=lower, move=move
    )


def rf2sa(
    learning_rate: ArrayLike = 0.1,
    lower_steps: int = 5,
    *,
    noise: Literal["none", "upper", "both"] = "none",
    penalty: ArrayLike = 100.0,
    lower_learning_rate: ArrayLike | None = None,
    ratio: ArrayLike = 1.0,
    delay: ArrayLike = 100.0,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """A method of gradients alone, after Dutta, Cheng and Sra (arXiv:2405.15816).

    These are the updates of Euclidean F2SA (arXiv:2301.10945) with moves in place of sums, over
    `rbo.parts.penalty`; the schedules have not been checked against the paper. With
    `w = 1 + t / delay`, the outer step fades as `w^-a`, the lower one as `w^-c`, and the penalty
    grows as `w^(a - c)`. The analysis has `ratio=0.5`. We default to 1 and share batches, so that
    the errors of the two lower points cancel where otherwise the penalty would multiply them.

    Args:
        learning_rate: the first outer step size; F2SA's `xi * ratio * gamma / lambda`.
        lower_steps: the steps on each lower point for each step on x.
        noise: which levels have batches. It sets (a, c) to (1/3, 0), (3/5, 2/5) or (5/7, 4/7).
        penalty: the first weight lambda of the lower objective.
        lower_learning_rate: the first lower step size gamma; by default `learning_rate`.
        ratio: of the steps on the penalised point to those on the other.
        delay: the steps over which w doubles at first.
        move: "retract" or "exp".
    """
    check_choice(noise, "noise", tuple(_PENALTY_POWERS))
    (a, c), delay = _PENALTY_POWERS[noise], as_setting(delay, "delay")
    lower_learning_rate = learning_rate if lower_learning_rate is None else lower_learning_rate
    outer = PowerSchedule(as_setting(learning_rate, "learning_rate"), delay, -a)
    lower = PowerSchedule(as_setting(lower_learning_rate, "lower_learning_rate"), delay, -c)
    estimator = parts.penalty(
        PowerSchedule(as_setting(penalty, "penalty"), delay, a - c), ratio=ratio
    )
    return rhgd(outer, lower_steps, estimator=estimator, lower_learning_rate=lower, move=move)


def _rates(outer: Rate, lower: Rate | None) -> tuple[Rate, Rate]:
    def checked(rate: Rate, name: str) -> Rate:
        return rate if callable(rate) else as_setting(rate, name)

    outer = checked(outer, "learning_rate")
    return outer, outer if lower is None else checked(lower, "lower_learning_rate")


def _rule(rate: Rate) -> optax.GradientTransformationExtraArgs:
    return as_transformation(FixedStep(rate))


def _first(rate: Rate) -> ArrayLike:
    return rate(as_count(0, "step")) if callable(rate) else rate


def _fading(rate: Rate) -> Rate:
    if callable(rate):
        return rate
    return PowerSchedule(as_setting(rate, "learning_rate"), as_setting(100, "delay"), -0.5)
