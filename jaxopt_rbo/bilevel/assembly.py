"""Bilevel methods put together from parts, and those that need no tuning."""

import dataclasses
from typing import Any, Literal

import optax
from jaxtyping import PyTree

from jaxopt_rbo.bilevel import parts
from jaxopt_rbo.bilevel.direct_estimators import NewtonCG
from jaxopt_rbo.bilevel.double_loop import DoubleLoop
from jaxopt_rbo.bilevel.estimator import Estimator, Inner
from jaxopt_rbo.bilevel.link import Link
from jaxopt_rbo.bilevel.lower_solvers import LowerSolver
from jaxopt_rbo.bilevel.problem import Bilevel, check_problem
from jaxopt_rbo.bilevel.single_loop import CurvatureSingleLoop
from jaxopt_rbo.bilevel.tracking import DampedSingleLoop
from jaxopt_rbo.bilevel.unrolling import FreshTraining, short_training
from jaxopt_rbo.descent.bridge import bare_rule
from jaxopt_rbo.descent.presets import lbfgs
from jaxopt_rbo.descent.relative_step import RELATIVE_ADAM
from jaxopt_rbo.descent.rules import as_transformation
from jaxopt_rbo.loop.inputs import check_choice
from jaxopt_rbo.manifolds.layout import as_point

Move = Literal["retract", "exp"]
type Lower = LowerSolver | optax.GradientTransformation | None


def double_loop(
    lower: Lower = None,
    estimator: Estimator | None = None,
    outer: optax.GradientTransformation | None = None,
    *,
    move: Move = "retract",
    warm_start: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """A bilevel method: at each x, move y, estimate the hypergradient, and take one step.

    Args:
        lower: `rbo.parts.descent(...)` or `closed_form(...)`; an optimiser stands for its
            `descent`. By default `rbo.lbfgs()`, unless the estimator moves y itself.
        estimator: one from `rbo.parts`. By default `cg()` beside a lower solver, else `newton()`.
        outer: any optax optimiser that needs only gradients. By default Adam's direction with
            steps of at most 5% of each leaf's typical entry, which fade as `1 / (1 + t / 500)`.
        move: "retract" or "exp", the map that takes each step.
        warm_start: False starts y from `y0` and v from zero at each step, and gives both levels one
            batch for the whole step. That suits meta-learning, where each batch holds fresh tasks.
    """
    inner = _inner(lower, estimator, move, warm_start)
    return as_transformation(DoubleLoop(inner, _outer(outer), exponential=inner.exponential))


def damped_soba(
    lower: optax.GradientTransformation | None = None,
    outer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The default of `rbo.solve` with batches, for networks and for convex problems alike.

    It moves x, y and v together on one batch a level, along the directions of SOBA (Dagreou, Ablin,
    Vaiter and Moreau, 2022). The rest is ours. Hessian products give each entry of y a step size P.
    Where they show negative curvature, v leaks, `v <- 0.98 v + P (grad_y f - H v)`, and x waits for
    y to train. The run ends once x has settled. The y that it reports is a running mean.

    Args:
        lower: the optax optimiser that you train y with. By default, momentum steps scaled by P.
        outer: the rule for x, as in `double_loop`.
    """
    rules = {"lower": lower, "outer": outer}
    bare: dict[str, Any] = {k: None if tx is None else bare_rule(tx, k) for k, tx in rules.items()}
    return as_transformation(DampedSingleLoop(**bare))


def unrolling(
    lower: optax.GradientTransformation | None = None,
    outer: optax.GradientTransformation | None = None,
    *,
    steps: int = 50,
    last: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The default of `rbo.solve` when `y0` is a function of a key: differentiate a short training.

    Each outer step trains y from a fresh start, and takes the gradient of the upper objective
    through that training (Maclaurin, Duvenaud and Adams, 2015). So x suits every start, and not
    the one network that it has seen. An array as `y0` is the start of every training.

    Args:
        lower: the optax optimiser for y. By default a smooth Adam, whose steps add up to a few
            times the typical entry of y.
        outer: the rule for x, as in `double_loop`.
        steps: the length of each training.
        last: differentiate only so many steps, at the end (Shaban, Cheng, Hatch and Boots, 2019).
    """
    estimator = parts.unrolled(steps, last)
    rule = short_training(steps) if lower is None else bare_rule(lower, "lower")
    # A user's own optimiser may be meant to stop short, as in meta-learning.
    estimator = dataclasses.replace(estimator, is_whole_training=lower is None)
    inner = Inner(parts.descent(rule), estimator, False, warm_start=False, one_batch=False)
    return as_transformation(FreshTraining(inner, _outer(outer), is_paced=outer is None))


def adaptive_soba(
    outer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """One loop, one batch a level and one step size for all of y, for convex lower problems.

    It follows the three directions of SOBA (Dagreou, Ablin, Vaiter and Moreau, 2022). The step
    sizes are ours: y and v take momentum steps scaled by the inverse of the batches' measured
    curvature, which fade as `(1 + t / 3000) ** -0.5`. No step depends on the objectives' scales.
    The y that it reports is a running mean.

    Args:
        outer: the rule for x, as in `double_loop`.
    """
    return as_transformation(CurvatureSingleLoop(_outer(outer)))


def hypergradient_link(
    problem: Bilevel,
    y0: PyTree,
    *,
    lower: Lower = None,
    estimator: Estimator | None = None,
    warm_start: bool = True,
    has_aux: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The first link of an optax chain that trains x: it keeps y, and emits the gradient of F.

    Call `update(None, state, x, args=...)`. The result is the Euclidean hypergradient with its
    normal part removed, ready for clipping and `rbo.riemannian`; `rbo.hypergradient` gives the
    Riemannian one. If the inner solves fail it is NaN, y stays, and `state.status` says why.

    Args:
        problem: the two objectives and their manifolds.
        y0: the first lower start.
        lower: as in `double_loop`.
        estimator: the same. With neither, Newton-CG solves both inner problems to 1%.
        warm_start: False starts from `y0` at each update, for fresh tasks.
        has_aux: whether `upper` returns a pair `(value, aux)`. The aux is dropped.
    """
    check_problem(problem)
    inner = _inner(lower, estimator, "retract", warm_start)
    return as_transformation(Link(problem, as_point(y0, "y0"), inner, has_aux))


def _inner(lower: Any, estimator: Any, move: Move, warm_start: bool) -> Inner:
    check_choice(move, "move", ("retract", "exp"))
    if estimator is None:
        estimator = parts.newton() if lower is None else parts.cg()
    if not isinstance(estimator, Estimator):
        raise TypeError(f"estimator must be one such as rbo.parts.cg(), got {estimator!r}.")
    if isinstance(estimator, NewtonCG) and lower is not None:
        raise TypeError("The newton estimator moves y itself, so leave out lower.")
    if not isinstance(lower, LowerSolver):
        lower = parts.descent(lbfgs() if lower is None else lower)
    return Inner(lower, estimator, move == "exp", warm_start, one_batch=not warm_start)


def _outer(rule: optax.GradientTransformation | None) -> optax.GradientTransformation:
    return RELATIVE_ADAM if rule is None else bare_rule(rule, "outer")
