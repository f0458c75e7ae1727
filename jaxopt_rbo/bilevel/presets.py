"""The default and the adaptive bilevel solvers, each an optax transformation of the pair (x, y)."""

from typing import Any, Literal

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.bilevel import parts
from jaxopt_rbo.bilevel.assembly import Move, double_loop
from jaxopt_rbo.bilevel.hessian_solver import UserPreconditioner
from jaxopt_rbo.bilevel.quasi_newton import ImplicitLBFGS
from jaxopt_rbo.bilevel.single_loop import AdaptiveSingleLoop
from jaxopt_rbo.descent.rules import AdaNorm, as_transformation
from jaxopt_rbo.loop.inputs import as_count, as_setting, check_choice
from jaxopt_rbo.loop.statement import Helper


def implicit_lbfgs(
    *, memory_size: int | None = None, preconditioner: UserPreconditioner | None = None
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS on x, over Newton-CG on y and CG on the linear system: the default of `rbo.solve`.

    A weak Wolfe search runs on `f - <v, grad_y g>`, whose error is of second order in the inner
    residuals. The inner solves start loose and warm, and turn careful if the search has trouble.
    When CG is slow it builds a preconditioner: a dense factor for up to 1024 lower unknowns;
    beyond, a diagonal, with Kronecker factors for large leaves if products are dear.

    Args:
        memory_size: the pairs that L-BFGS keeps; by default 5 to 100, by the size of x.
        preconditioner: your own in place of the built-in one. `preconditioner(x, y, r, *args)`
            returns about `H^-1 r`, for the lower Hessian H and a tangent vector r at y. It must be
            linear, symmetric and positive definite in r.
    """
    if memory_size is not None:
        memory_size = int(as_count(memory_size, "memory_size", least=1))
    if preconditioner is not None:
        preconditioner = Helper.of(preconditioner, "preconditioner", "x", "y", "r")
    return as_transformation(ImplicitLBFGS(memory_size, preconditioner))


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
    outer, lower, linear = (
        as_transformation(AdaNorm(s)) for s in _starts(learning_rate, a0, b0, c0)
    )
    if linear_solver == "cg":
        estimator = parts.cg(50 if max_linear_steps is None else max_linear_steps, tol=linear_tol)
    else:
        estimator = parts.gd(
            linear, tol=linear_tol, min_steps=min_inner_steps, max_steps=max_linear_steps
        )
    descent = parts.descent(
        lower, tol=lower_tol, min_steps=min_inner_steps, max_steps=max_lower_steps
    )
    return double_loop(descent, estimator, outer, move=move)


def d_tfbo(
    learning_rate: ArrayLike = 1.0, **settings: Any
) -> optax.GradientTransformationExtraArgs:
    """Double-loop tuning-free bilevel optimisation, after Yang et al. (arXiv:2410.05140).

    This is `adarhd` with `linear_solver="gd"`, and takes its settings. AdaRHD's authors say that
    the two have the same structure in flat space; we have not checked it against the D-TFBO paper.
    """
    return adarhd(learning_rate, "gd", **settings)


def adarhd_s(
    learning_rate: ArrayLike = 1.0,
    *,
    a0: ArrayLike | None = None,
    b0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    move: Move = "retract",
) -> optax.GradientTransformationExtraArgs:
    """Single-loop AdaRHD, from a student paper by Jin and Gan that is not peer reviewed.

    All three directions are taken at the same (x, y, v), and their squared norms are added to
    `a^2`, `b^2` and `c^2`, which never restart. With `m = max(b, c)` the step sizes are `1 / (a m)`
    for x, `1 / b` for y and `1 / m` for v. Unlike the source, we carry v to the new y.

    Args:
        learning_rate: `1 / a0 = 1 / b0 = 1 / c0`. The first outer step size is about its square.
        a0: sets the outer accumulator alone.
        b0: sets the lower accumulator alone.
        c0: sets the accumulator of v alone.
        move: "retract" or "exp", the map that takes each step.
    """
    check_choice(move, "move", ("retract", "exp"))
    starts = jnp.stack(_starts(learning_rate, a0, b0, c0))
    return as_transformation(AdaptiveSingleLoop(starts, exponential=move == "exp"))


def s_tfbo(
    learning_rate: ArrayLike = 1.0, **settings: Any
) -> optax.GradientTransformationExtraArgs:
    """Single-loop tuning-free bilevel optimisation, after Yang et al. (arXiv:2410.05140).

    This is `adarhd_s`, whose authors credit S-TFBO for the rule, and takes its settings. We have
    not checked it against the S-TFBO paper.
    """
    return adarhd_s(learning_rate, **settings)


def _starts(learning_rate: ArrayLike, *given: ArrayLike | None) -> list[Array]:
    shared = 1 / as_setting(learning_rate, "learning_rate")
    pairs = zip(given, ("a0", "b0", "c0"), strict=True)
    return [shared if value is None else as_setting(value, name) for value, name in pairs]
