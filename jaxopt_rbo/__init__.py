"""Optimisation with geometry in JAX: Riemannian bilevel solvers on a core of manifolds."""

from jaxopt_rbo import linalg, nn
from jaxopt_rbo.api import hypergradient, solve
from jaxopt_rbo.bilevel.presets import adarhd, implicit_lbfgs, rhgd
from jaxopt_rbo.bilevel.problem import Bilevel
from jaxopt_rbo.bilevel.solver import SolverState
from jaxopt_rbo.loop.solution import Counts, History, Solution
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds import (
    SPD,
    EmbeddedManifold,
    Euclidean,
    Frame,
    Manifold,
    Product,
    Sphere,
    Stiefel,
    manifold_field,
)

__all__ = [
    "SPD",
    "Bilevel",
    "Counts",
    "EmbeddedManifold",
    "Euclidean",
    "Frame",
    "History",
    "Manifold",
    "Product",
    "Solution",
    "SolverState",
    "Sphere",
    "Status",
    "Stiefel",
    "adarhd",
    "hypergradient",
    "implicit_lbfgs",
    "linalg",
    "manifold_field",
    "nn",
    "rhgd",
    "solve",
]
