"""The solvers of `rbo.minimize`, each an optax transformation.

The first five evaluate the objective themselves. In a loop of your own, call
`update(updates, state, params, value_fn=fn, args=...)`. `rbo.riemannian` gives them a manifold.
"""

import optax
from jax.typing import ArrayLike

from jaxopt_rbo.descent import directions
from jaxopt_rbo.descent.adapter import Resumable
from jaxopt_rbo.descent.line_search import Wolfe
from jaxopt_rbo.descent.line_search_method import LineSearchMethod
from jaxopt_rbo.descent.rules import AdaNorm, DistanceOverGradients, as_transformation
from jaxopt_rbo.descent.trust_region import TrustRegion
from jaxopt_rbo.loop.inputs import as_count, as_setting


def as_optax(solver: LineSearchMethod) -> optax.GradientTransformationExtraArgs:
    """A line-search method as an optax transformation, to use as `rbo.lbfgs()` is used."""
    if not isinstance(solver, Resumable):
        raise TypeError(f"solver must be an rbo.core.LineSearchMethod; got {solver!r}.")
    return as_transformation(solver)


def lbfgs(*, memory_size: int | None = None) -> optax.GradientTransformationExtraArgs:
    """Riemannian L-BFGS with a weak Wolfe search: the default of `rbo.minimize`.

    Args:
        memory_size: the pairs kept; by default `min(30, 3 p + 2)` for up to p = 256 unknowns, then
            10, and 5 beyond 4,096.
    """
    if memory_size is not None:
        memory_size = int(as_count(memory_size, "memory_size", least=1))
    return as_transformation(LineSearchMethod(directions.LBFGS(memory_size)))


def conjugate_gradient() -> optax.GradientTransformationExtraArgs:
    """Nonlinear conjugate gradients, by Hestenes and Stiefel's rule, with a strong Wolfe search."""
    search = Wolfe(c2=0.1, strong=True)
    return as_transformation(LineSearchMethod(directions.HestenesStiefel(), search))


def barzilai_borwein() -> optax.GradientTransformationExtraArgs:
    """Gradient steps of size `s.s / s.y`, or `s.y / y.y` where that is less than half as much.

    Here s is the last step and y the change of gradient over it. A step need only improve on the
    worst of the last ten values.
    """
    return as_transformation(LineSearchMethod(directions.BarzilaiBorwein()))


def gradient_descent() -> optax.GradientTransformationExtraArgs:
    """Steepest descent with a weak Wolfe search, which starts from the last curvature seen."""
    return as_transformation(LineSearchMethod(directions.SteepestDescent()))


def trust_region() -> optax.GradientTransformationExtraArgs:
    """Newton steps by truncated conjugate gradients, within a radius that adapts.

    It needs second derivatives, and repays them on ill-conditioned problems. A rejected step is
    shortened rather than solved for again.
    """
    return as_transformation(TrustRegion())


def adanorm(learning_rate: ArrayLike = 1.0) -> optax.GradientTransformationExtraArgs:
    """AdaRHD's rule: `s^2 += |G|^2`, then step `-G / s`. No step is longer than 1.

    Args:
        learning_rate: the initial step size, `1 / s`.
    """
    return as_transformation(AdaNorm(1 / as_setting(learning_rate, "learning_rate")))


def dog(initial_distance: ArrayLike = 1e-4) -> optax.GradientTransformationExtraArgs:
    """Distance over gradients (Ivgi, Hinder and Carmon, 2023): step `-G r / sqrt(sum |G|^2)`.

    r is the farthest that the run has been from its start: in the manifold's distance, or along
    the chord where that has no formula. On batches, `rbo.minimize` returns the mean of the later
    points once they have settled; otherwise the last.

    Args:
        initial_distance: the first r, relative to 1 plus the size of the start. Any value well
            below the distance to the solution will do.
    """
    return as_transformation(
        DistanceOverGradients(as_setting(initial_distance, "initial_distance"))
    )
