"""A user's scales, bounds and log scales, as a search takes them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.space import Bounds
from jaxopt_rbo.linalg.complex import is_complex
from jaxopt_rbo.loop.nonsmooth import checked_bounds, concrete, for_each_leaf, require_inside
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves


def as_scales(scale: PyTree, x0: PyTree) -> Leaves | None:
    if scale is None:
        return None
    scales = for_each_leaf(scale, x0, "scale", 1.0, "x0")
    for leaf in concrete(scales):
        if not np.all((leaf > 0) & (leaf < np.inf)):
            raise ValueError(f"scale must be finite and positive, got {leaf}.")
    return scales


def as_bounds(bounds: Any, x0: PyTree, layout: Layout) -> tuple[Bounds, PyTree]:
    """The bounds; and the start, moved inside them if only rounding had put it outside."""
    lows, highs = checked_bounds(bounds, x0, layout, "bounds")
    start: list[Any] = variables_of(x0)
    for k, label in enumerate(layout.labels):
        low, high, x = lows[k], highs[k], start[k]
        if len(concrete([low, high])) < 2 or is_complex(x):
            continue
        require_inside(x, low, high, label)
        lows[k], highs[k] = _rounded_inward(low, high, x.dtype)
        xp, x = (jnp, x) if isinstance(x, jax.core.Tracer) else (np, np.asarray(x))
        outside = (x < low.astype(x.dtype)) | (x > high.astype(x.dtype))
        start[k] = xp.where(outside, x, xp.clip(x, lows[k], highs[k]))
    return (lows, highs), layout.rebuild(start)


def as_log_scale(log_scale: PyTree, x0: PyTree, layout: Layout) -> Leaves | None:
    """For each variable, 1 where it is on a log scale; None if no entry is."""
    flags = for_each_leaf(log_scale, x0, "log_scale", 0.0, "x0")
    rows = zip(flags, variables_of(x0), layout.manifolds, layout.labels, strict=True)
    for chosen, x, manifold, label in rows:
        if not (concrete([chosen]) and np.isin(chosen, (0, 1)).all()):
            raise ValueError(f"log_scale must be a fixed True or False for each entry of {label}.")
        if chosen.any() and is_curved(manifold):
            raise ValueError(
                f"{label} is on {type(manifold).__name__}, so it cannot have log_scale."
            )
        if any(np.any((chosen > 0) & (is_complex(at) | (at.real <= 0))) for at in concrete([x])):
            raise ValueError(
                f"{label} = {x} has log_scale, so it must be real and start above zero."
            )
    return flags if any(chosen.any() for chosen in flags) else None


def _rounded_inward(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> tuple[Any, Any]:
    """The widest bounds of this dtype that lie within these, if there are any."""
    near_low, near_high = low.astype(dtype), high.astype(dtype)
    new_low = np.where(near_low < low, np.nextafter(near_low, dtype.type(np.inf)), near_low)
    new_high = np.where(near_high > high, np.nextafter(near_high, dtype.type(-np.inf)), near_high)
    fits = new_low <= new_high
    return np.where(fits, new_low, near_low), np.where(fits, new_high, near_high)
