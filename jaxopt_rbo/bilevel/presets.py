"""The bilevel solvers, each an optax transformation of the pair (x, y)."""

from typing import Literal

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.bilevel.double_loop import DoubleLoop
from jaxopt_rbo.bilevel.hessian_solver import UserPreconditioner
from jaxopt_rbo.bilevel.inner_rules import ConjugateGradient, Descent, GradientDescent
from jaxopt_rbo.bilevel.quasi_newton import QuasiNewton
from jaxopt_rbo.descent.rules import AdaNorm, FixedStep, as_transformation
from jaxopt_rbo.loop.inputs import as_count, as_setting, check_choice

Move = Literal["retract", "exp"]

_CG_STEPS = 50


def implicit_lbfgs(
    *, memory_size: int | None = None, preconditioner: UserPreconditioner | None = None
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS on x, over Newton-CG on y and CG on the linear system: the default of `rbo.solve`.

    A weak Wolfe search runs on `f - <v, grad_y g>`, whose error is of second order in the inner
    residuals. The inner solves start loose and warm, and turn careful if the search has trouble.
    When CG is slow it builds a preconditioner: a dense factor for up to 1024 lower unknowns, a
    diagonal one beyond.

    Args:
        memory_size: the pairs that L-BFGS keeps; by default 5 to 100, by the size of x.
        preconditioner: your own in place of the built-in one. `preconditioner(x, y, r, *args)`
            returns about `H^-1 r`, for the lower Hessian H and a tangent vector r at y. It must be
            linear, symmetric and positive definite in r.
    """
    if memory_size is not None:
        memory_size = int(as_count(memory_size, "memory_size", least=1))
    return as_transformation(QuasiNewton(memory_size, preconditioner))


def adarhd(
    learning_rate: ArrayLike = 1.0,
    linear_solver: Literal["cg", "gd"] = "cg",
    *,
    a0: ArrayLike | None = None,
    b0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    lower_tol: ArrayLike | None = None,
    linear_tol: ArrayLike | None = None,
    min_inner_steps: int = 1,
    max_lower_steps: int | None = None,
    max_linear_steps: int | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """Adaptive Riemannian hypergradient descent (Shi, Xiao and Jiang, arXiv:2504.06042).

    Every level follows one rule: `s^2 += |G|^2`, then step `-G / s`. No step is longer than 1, so
    too large a `learning_rate` does no harm. The outer s runs for the whole solve, from `a0`. The
    inner ones restart at each outer step, from `b0` for y and `c0` for v.

    We depart from the paper in three defaults. It fixes the inner tolerances at `T ** -0.5` for T
    outer steps; ours follow the hypergradient's norm down, and tighten further if that oscillates.
    With those tolerances, an inner descent that keeps bouncing back and forth takes half steps.
    And the paper allows inner loops of no steps, with which a warm start can pass for ever and the
    run settles away from the solution.

    Args:
        learning_rate: the initial step size, `1 / a0 = 1 / b0 = 1 / c0`.
        linear_solver: "cg", from zero, or "gd", from the previous v.
        a0: sets the outer accumulator alone.
        b0: sets the lower accumulator alone.
        c0: sets the accumulator of "gd" alone.
        lower_tol: a fixed bound on the norm (not its square) of the lower gradient.
        linear_tol: the same for the residual of the linear system.
        min_inner_steps: the fewest steps of a descent on y or v; 0 gives the paper's algorithm.
        max_lower_steps: by default `min(50 (1 + t // 5), 500)` at outer step t.
        max_linear_steps: by default the same for "gd", and 50 for "cg".
        move: "retract" or "exp", the map that takes each step.
    """
    check_choice(linear_solver, "linear_solver", ("cg", "gd"))
    start = 1 / as_setting(learning_rate, "learning_rate")
    outer, lower, linear = (
        as_transformation(AdaNorm(start if value is None else as_setting(value, name)))
        for name, value in (("a0", a0), ("b0", b0), ("c0", c0))
    )
    fewest = as_count(min_inner_steps, "min_inner_steps")
    lower_cap = _cap(max_lower_steps, "max_lower_steps")
    linear_cap = _cap(max_linear_steps, "max_linear_steps")
    estimator: ConjugateGradient | GradientDescent
    if linear_solver == "cg":
        estimator = _conjugate_gradient(linear_tol, max_linear_steps)
    else:
        tol = _tolerance(linear_tol, "linear_tol")
        estimator = GradientDescent(Descent(linear, tol, fewest, linear_cap))
    descent = Descent(lower, _tolerance(lower_tol, "lower_tol"), fewest, lower_cap)
    return _double_loop(descent, estimator, outer, move)


def rhgd(
    learning_rate: ArrayLike | optax.Schedule = 0.1,
    lower_steps: int = 20,
    *,
    lower_learning_rate: ArrayLike | optax.Schedule | None = None,
    linear_tol: ArrayLike | None = None,
    max_linear_steps: int | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """Riemannian hypergradient descent (Han, Mishra, Jawanpuria and Takeda, arXiv:2402.03883).

    Each outer step takes `lower_steps` gradient steps on y, solves the linear system by CG from
    zero, and takes one gradient step on x. It needs a step size that suits the problem. Unlike the
    authors' code, CG runs on the Hessian itself and not on its square.

    Args:
        learning_rate: the step size at both levels, or a schedule over outer steps.
        lower_steps: the steps on y for each step on x.
        lower_learning_rate: sets the lower step size alone.
        linear_tol: a fixed bound on the norm of CG's residual. By default it follows the
            hypergradient's norm down.
        max_linear_steps: the cap on CG's steps; by default 50.
        move: "retract" or "exp", the map that takes each step.
    """
    outer = lower = _fixed(learning_rate, "learning_rate")
    if lower_learning_rate is not None:
        lower = _fixed(lower_learning_rate, "lower_learning_rate")
    steps = as_count(lower_steps, "lower_steps", least=1)
    descent = Descent(lower, _tolerance(0.0, "lower_tol"), steps, steps)
    return _double_loop(descent, _conjugate_gradient(linear_tol, max_linear_steps), outer, move)


def _double_loop(
    lower: Descent,
    estimator: ConjugateGradient | GradientDescent,
    outer: optax.GradientTransformationExtraArgs,
    move: Move,
) -> optax.GradientTransformationExtraArgs:
    check_choice(move, "move", ("retract", "exp"))
    return as_transformation(DoubleLoop(lower, estimator, outer, move == "exp"))


def _conjugate_gradient(tol: ArrayLike | None, max_steps: int | None) -> ConjugateGradient:
    cap = as_count(_CG_STEPS if max_steps is None else max_steps, "max_linear_steps", least=1)
    return ConjugateGradient(_tolerance(tol, "linear_tol"), cap)


def _fixed(rate: ArrayLike | optax.Schedule, name: str) -> optax.GradientTransformationExtraArgs:
    return as_transformation(FixedStep(rate if callable(rate) else as_setting(rate, name)))


def _tolerance(value: ArrayLike | None, name: str) -> Array | None:
    return None if value is None else as_setting(value, name, zero_allowed=True)


def _cap(value: int | None, name: str) -> Array | None:
    return None if value is None else as_count(value, name, least=1)
