"""Equinox layers for networks on symmetric positive-definite matrices."""

from jaxopt_rbo.nn.spdnet import BiMap, LogEig, ReEig, SPDNet

__all__ = ["BiMap", "LogEig", "ReEig", "SPDNet"]
