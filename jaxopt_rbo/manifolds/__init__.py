"""Manifolds, and the contract for writing one."""

from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.bures_wasserstein import SPDBuresWasserstein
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
from jaxopt_rbo.manifolds.poincare import PoincareBall
from jaxopt_rbo.manifolds.positive import Positive
from jaxopt_rbo.manifolds.product import Product
from jaxopt_rbo.manifolds.simplex import Simplex
from jaxopt_rbo.manifolds.spd import SPD
from jaxopt_rbo.manifolds.special_orthogonal import SpecialOrthogonal
from jaxopt_rbo.manifolds.sphere import Sphere
from jaxopt_rbo.manifolds.stiefel import Stiefel

__all__ = [
    "SPD",
    "Correlation",
    "Couplings",
    "EmbeddedManifold",
    "Euclidean",
    "FixedRank",
    "Frame",
    "GeneralizedGrassmann",
    "GeneralizedStiefel",
    "Grassmann",
    "IsometricManifold",
    "Lorentz",
    "Manifold",
    "PoincareBall",
    "Positive",
    "Product",
    "SPDBuresWasserstein",
    "SPDLogEuclidean",
    "Simplex",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "manifold_field",
]
