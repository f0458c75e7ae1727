"""Manifolds, and the contract for writing one."""

from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.embedded import EmbeddedManifold
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.layout import manifold_field
from jaxopt_rbo.manifolds.product import Product
from jaxopt_rbo.manifolds.spd import SPD
from jaxopt_rbo.manifolds.sphere import Sphere
from jaxopt_rbo.manifolds.stiefel import Stiefel

__all__ = [
    "SPD",
    "EmbeddedManifold",
    "Euclidean",
    "Frame",
    "Manifold",
    "Product",
    "Sphere",
    "Stiefel",
    "manifold_field",
]
