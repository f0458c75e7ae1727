"""The checked constructors of lower solvers and estimators."""

from collections.abc import Callable
from typing import Any

import optax
from jax import Array
from jax.typing import ArrayLike

from jaxopt_rbo.bilevel.descent_loop import Descent
from jaxopt_rbo.bilevel.direct_estimators import NewtonCG, Penalty, Zero
from jaxopt_rbo.bilevel.estimator import Estimator
from jaxopt_rbo.bilevel.linear_estimators import ConjugateGradient, Exact, GradientDescent, Neumann
from jaxopt_rbo.bilevel.lower_solvers import ClosedForm, LowerSolver, Minimizing
from jaxopt_rbo.bilevel.unrolling import Unrolled
from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.bridge import bare_rule
from jaxopt_rbo.descent.flat_rule import module_of
from jaxopt_rbo.descent.presets import adanorm
from jaxopt_rbo.loop.inputs import as_count, as_setting
from jaxopt_rbo.loop.statement import Helper


def descent(
    rule: optax.GradientTransformation,
    steps: int | None = None,
    *,
    tol: ArrayLike | None = None,
    min_steps: int = 1,
    max_steps: int | None = None,
) -> LowerSolver:
    """A lower solver: run an optimiser on y, with a fresh state at each outer step.

    Args:
        rule: any optax optimiser, or a solver of `rbo.minimize` such as `rbo.lbfgs()`.
        steps: take exactly this many steps. Without it, stop at `tol`.
        tol: by default 0.01, or the last hypergradient's norm once that is less.
        min_steps: the fewest steps of a step rule.
        max_steps: by default `min(50 (1 + t // 5), 500)` at outer step t.
    """
    if steps is not None:
        if tol is not None or max_steps is not None:
            raise TypeError("Give either steps, or tol and max_steps.")
        tol, min_steps, max_steps = 0.0, steps, steps
    cap = None if max_steps is None else as_count(max_steps, "The number of steps", least=1)
    if isinstance(method := module_of(rule), Resumable):
        return Minimizing(method, _tolerance(tol), cap)
    return Descent(bare_rule(rule, "rule"), _tolerance(tol), as_count(min_steps, "min_steps"), cap)


def closed_form(solution: Callable[..., Any]) -> LowerSolver:
    """A lower solver: your `solution(x, *args)`, which returns y. It is never differentiated."""
    return ClosedForm(Helper.of(solution, "solution", "x"))


def exact(inverse: Callable[..., Any] | None = None) -> Estimator:
    """v by a dense Cholesky solve, for up to 4,096 lower unknowns.

    Args:
        inverse: a closed form in its place: `inverse(x, y, u, *args)` returns `H^-1 u`, where u and
            the result are tangent vectors at y.
    """
    if inverse is not None:
        inverse = Helper.of(inverse, "inverse", "x", "y", "u")
    return Exact(inverse)


def cg(max_steps: int = 50, *, tol: ArrayLike | None = None, warm_start: bool = False) -> Estimator:
    """v by conjugate gradients.

    Args:
        max_steps: the cap on Hessian products.
        tol: on the residual. By default it follows the hypergradient's norm down.
        warm_start: start from the previous v, carried to the new y, in place of zero.
    """
    cap = as_count(max_steps, "The number of CG steps", least=1)
    return ConjugateGradient(_tolerance(tol), cap, warm_start)


def gd(
    rule: optax.GradientTransformation | None = None, steps: int | None = None, **stopping: Any
) -> Estimator:
    """v by descent on `<v, H v> / 2 - <v, u>`, from the previous v carried to the new y.

    The arguments are those of `descent`. The rule must be a step rule; by default `rbo.adanorm()`.
    """
    solver = descent(adanorm() if rule is None else rule, steps, **stopping)
    if not isinstance(solver, Descent):
        raise TypeError("gd takes a step rule. For a method without a step size, use cg.")
    return GradientDescent(solver)


def neumann(learning_rate: ArrayLike = 0.1, terms: int = 50) -> Estimator:
    """`v = s (u + (I - s H) u + ...)`, with this many terms; s, the rate, is below `2 / |H|`."""
    return Neumann(
        as_setting(learning_rate, "learning_rate"), as_count(terms, "terms", least=1), False
    )


def random_neumann(learning_rate: ArrayLike = 0.1, terms: int = 30) -> Estimator:
    """One term of `neumann` at random, times `terms`, so that its mean is that sum.

    Each of the term's factors has a batch of its own.
    """
    return Neumann(
        as_setting(learning_rate, "learning_rate"), as_count(terms, "terms", least=1), True
    )


def unrolled(steps: int = 20, last: int | None = None) -> Unrolled:
    """The gradient through this many steps of the lower solver's rule, which replace its own count.

    The starting y is held constant, which biases the estimate however good that start is. Memory
    grows with the root of the steps that are differentiated.

    Args:
        steps: the lower steps at each outer step.
        last: differentiate only so many, at the end. By default all.
    """
    steps = int(as_count(steps, "steps", least=1))
    return Unrolled(
        steps, steps if last is None else min(int(as_count(last, "last", least=1)), steps)
    )


def penalty(weight: ArrayLike | optax.Schedule = 10.0, *, ratio: ArrayLike = 1.0) -> Estimator:
    """A difference of gradients at the minimisers of g and of `f / weight + g`; no Hessian.

    The lower solver runs on both, with the same batches. The bias is of order `1 / weight`, and the
    weight must be large enough for the second function to be strongly convex.

    Args:
        weight: a number, or a schedule over outer steps.
        ratio: scales the second function, and so the steps on it.
    """
    weight = weight if callable(weight) else as_setting(weight, "weight")
    return Penalty(weight, as_setting(ratio, "ratio"))


def zero() -> Estimator:
    """`v = 0`. That is exact for min-max problems, where `upper + lower` does not depend on y."""
    return Zero()


def newton(accuracy: ArrayLike = 0.01) -> Estimator:
    """The default solver's Newton-CG on y and CG on v, on one batch. It needs no lower solver.

    Args:
        accuracy: go on until a round changes the hypergradient by less than this fraction.
    """
    return NewtonCG(as_setting(accuracy, "accuracy"))


def _tolerance(value: ArrayLike | None) -> Array | None:
    return None if value is None else as_setting(value, "An inner tolerance", zero_allowed=True)
