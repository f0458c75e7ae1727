"""Gaussian homotopy: smoothing, the single-loop methods and their baselines."""

from jaxopt_rbo.homotopy.presets import (
    double_loop,
    gradopt,
    slgh,
    zo_adamm,
    zo_gradopt,
    zo_sgd,
    zo_slgh,
)
from jaxopt_rbo.homotopy.smoothing import Smoothed, smooth

__all__ = [
    "Smoothed",
    "double_loop",
    "gradopt",
    "slgh",
    "smooth",
    "zo_adamm",
    "zo_gradopt",
    "zo_sgd",
    "zo_slgh",
]
