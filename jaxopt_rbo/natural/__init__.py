"""Structured natural gradients: the structures, and the families of distributions."""

from jaxopt_rbo.natural.gaussian import Gaussian
from jaxopt_rbo.natural.mixture import Mixture
from jaxopt_rbo.natural.structures import (
    BlockDiagonal,
    Diagonal,
    Full,
    Heisenberg,
    Kronecker,
    Lower,
    Probed,
    Structure,
    Toeplitz,
    Triangular,
    Upper,
)
from jaxopt_rbo.natural.wishart import Wishart, wishart_descent

__all__ = [
    "BlockDiagonal",
    "Diagonal",
    "Full",
    "Gaussian",
    "Heisenberg",
    "Kronecker",
    "Lower",
    "Mixture",
    "Probed",
    "Structure",
    "Toeplitz",
    "Triangular",
    "Upper",
    "Wishart",
    "wishart_descent",
]
