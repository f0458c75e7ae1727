"""Lower solvers and estimators, from which `rbo.double_loop` builds a bilevel method.

Below, H is the lower Hessian, u the upper gradient in y, and `v = H^-1 u`. Tolerances bound a norm,
not its square.
"""

from jaxopt_rbo.bilevel.parts import (
    cg,
    closed_form,
    descent,
    exact,
    gd,
    neumann,
    newton,
    penalty,
    random_neumann,
    unrolled,
    zero,
)

__all__ = [
    "cg",
    "closed_form",
    "descent",
    "exact",
    "gd",
    "neumann",
    "newton",
    "penalty",
    "random_neumann",
    "unrolled",
    "zero",
]
