"""Functions of symmetric matrices with safe derivatives, and conjugate gradients."""

from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Plateau, cg
from jaxopt_rbo.linalg.spectral import clip_eigenvalues, expm, invsqrtm, logm, powm, sqrtm

__all__ = [
    "CGFlag",
    "CGResult",
    "Plateau",
    "cg",
    "clip_eigenvalues",
    "expm",
    "invsqrtm",
    "logm",
    "powm",
    "sqrtm",
]
