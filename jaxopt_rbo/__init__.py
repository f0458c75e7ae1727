"""Optimisation with geometry in JAX: bilevel solvers, natural gradients and homotopy."""

from jaxopt_rbo import core, homotopy, linalg, natural, nn, parts, plot
from jaxopt_rbo.api import hypergradient, infer, least_squares, minimax, minimize, solve
from jaxopt_rbo.bilevel.assembly import (
    adaptive_soba,
    damped_soba,
    double_loop,
    hypergradient_link,
    unrolling,
)
from jaxopt_rbo.bilevel.fixed_step_presets import rf2sa, rhgd, riebo, riesbo, rshgd
from jaxopt_rbo.bilevel.link import LinkState
from jaxopt_rbo.bilevel.presets import adarhd, adarhd_s, d_tfbo, implicit_lbfgs, s_tfbo
from jaxopt_rbo.bilevel.problem import Bilevel, LevelBatches
from jaxopt_rbo.bilevel.reduced import outer_objective
from jaxopt_rbo.blackbox.ask_tell import Search
from jaxopt_rbo.checks import check_gradient, check_hessian, check_manifold
from jaxopt_rbo.descent.bridge import riemannian
from jaxopt_rbo.descent.presets import (
    adanorm,
    barzilai_borwein,
    conjugate_gradient,
    dog,
    gradient_descent,
    lbfgs,
    trust_region,
)
from jaxopt_rbo.homotopy import slgh, zo_slgh
from jaxopt_rbo.loop.saving import read_format_1
from jaxopt_rbo.loop.solution import (
    Counts,
    History,
    MinimizeCounts,
    SearchCounts,
    Solution,
    SolverState,
)
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.bures_wasserstein import SPDBuresWasserstein
from jaxopt_rbo.manifolds.circle import ComplexCircle
from jaxopt_rbo.manifolds.correlation import Correlation
from jaxopt_rbo.manifolds.couplings import Couplings
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.fixed_rank import FixedRank
from jaxopt_rbo.manifolds.generalized import GeneralizedGrassmann, GeneralizedStiefel
from jaxopt_rbo.manifolds.grassmann import Grassmann
from jaxopt_rbo.manifolds.isometric import IsometricManifold
from jaxopt_rbo.manifolds.layout import manifold_field
from jaxopt_rbo.manifolds.log_euclidean import SPDLogEuclidean
from jaxopt_rbo.manifolds.lorentz import Lorentz
from jaxopt_rbo.manifolds.low_rank import LowRank
from jaxopt_rbo.manifolds.penalties import L1, GroupL1, Penalty
from jaxopt_rbo.manifolds.poincare import PoincareBall
from jaxopt_rbo.manifolds.positive import Positive
from jaxopt_rbo.manifolds.product import Product
from jaxopt_rbo.manifolds.simplex import Simplex
from jaxopt_rbo.manifolds.spd import SPD
from jaxopt_rbo.manifolds.special_euclidean import SpecialEuclidean
from jaxopt_rbo.manifolds.special_orthogonal import SpecialOrthogonal
from jaxopt_rbo.manifolds.sphere import Sphere
from jaxopt_rbo.manifolds.stiefel import Stiefel
from jaxopt_rbo.natural.evolution import structured_nes, xnes
from jaxopt_rbo.natural.networks import kronecker_ngd
from jaxopt_rbo.natural.newton import structured_newton
from jaxopt_rbo.searches import ask_tell, search
from jaxopt_rbo.sweeps.grid import sweep
from jaxopt_rbo.sweeps.result import Sweep

__all__ = [
    "L1",
    "SPD",
    "Bilevel",
    "ComplexCircle",
    "Correlation",
    "Counts",
    "Couplings",
    "EmbeddedManifold",
    "Euclidean",
    "FixedRank",
    "Frame",
    "GeneralizedGrassmann",
    "GeneralizedStiefel",
    "Grassmann",
    "GroupL1",
    "History",
    "IsometricManifold",
    "LevelBatches",
    "LinkState",
    "Lorentz",
    "LowRank",
    "Manifold",
    "MinimizeCounts",
    "Penalty",
    "PoincareBall",
    "Positive",
    "Product",
    "SPDBuresWasserstein",
    "SPDLogEuclidean",
    "Search",
    "SearchCounts",
    "Simplex",
    "Solution",
    "SolverState",
    "SpecialEuclidean",
    "SpecialOrthogonal",
    "Sphere",
    "Status",
    "Stiefel",
    "Sweep",
    "adanorm",
    "adaptive_soba",
    "adarhd",
    "adarhd_s",
    "ask_tell",
    "barzilai_borwein",
    "check_gradient",
    "check_hessian",
    "check_manifold",
    "conjugate_gradient",
    "core",
    "d_tfbo",
    "damped_soba",
    "dog",
    "double_loop",
    "gradient_descent",
    "homotopy",
    "hypergradient",
    "hypergradient_link",
    "implicit_lbfgs",
    "infer",
    "kronecker_ngd",
    "lbfgs",
    "least_squares",
    "linalg",
    "manifold_field",
    "minimax",
    "minimize",
    "natural",
    "nn",
    "outer_objective",
    "parts",
    "plot",
    "read_format_1",
    "rf2sa",
    "rhgd",
    "riebo",
    "riemannian",
    "riesbo",
    "rshgd",
    "s_tfbo",
    "search",
    "slgh",
    "solve",
    "structured_nes",
    "structured_newton",
    "sweep",
    "trust_region",
    "unrolling",
    "xnes",
    "zo_slgh",
]
