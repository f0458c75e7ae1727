"""A user's scales and bounds, checked and matched to the leaves of the start."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.space import Bounds
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, is_number_list, variables_of
from jaxopt_rbo.manifolds.packing import Leaves

_PAIRS_HINT = "For a pair for each entry, pass np.transpose(pairs)."


def as_scales(scale: PyTree, x0: PyTree) -> Leaves | None:
    if scale is None:
        return None
    scales = _for_each_leaf(scale, x0, "scale", 1.0)
    for leaf in _concrete(scales):
        if not np.all((leaf > 0) & (leaf < np.inf)):
            raise ValueError(f"scale must be finite and positive, got {leaf}.")
    return scales


def as_bounds(bounds: Any, x0: PyTree, layout: Layout) -> tuple[Bounds, PyTree]:
    """The bounds; and the start, moved inside them if only rounding had put it outside."""
    if not (isinstance(bounds, Sequence | np.ndarray | Array) and len(bounds) == 2):
        raise TypeError(
            f"bounds must be one pair (low, high), each a number or shaped like x0. {_PAIRS_HINT}"
        )
    lows = _for_each_leaf(bounds[0], x0, "bounds[0]", -np.inf)
    highs = _for_each_leaf(bounds[1], x0, "bounds[1]", np.inf)
    start: list[Any] = variables_of(x0)
    for k, (manifold, label) in enumerate(zip(layout.manifolds, layout.labels, strict=True)):
        low, high, x = lows[k], highs[k], start[k]
        if len(_concrete([low, high])) < 2:
            continue
        if not np.all(low <= high):
            raise ValueError(
                f"bounds is (low, high), but for {label} {low} is not below {high}. {_PAIRS_HINT}"
            )
        if is_curved(manifold) and np.any(np.isfinite(low) | np.isfinite(high)):
            raise ValueError(f"{label} is on {type(manifold).__name__}, so it cannot have bounds.")
        lows[k], highs[k] = _rounded_inward(low, high, x.dtype)
        xp, x = (jnp, x) if isinstance(x, jax.core.Tracer) else (np, np.asarray(x))
        outside = (x < low.astype(x.dtype)) | (x > high.astype(x.dtype))
        if xp is np and outside.any():
            raise ValueError(f"{label} = {x} lies outside the bounds {low} to {high}.")
        start[k] = xp.where(outside, x, xp.clip(x, lows[k], highs[k]))
    return (lows, highs), layout.rebuild(start)


def _for_each_leaf(values: PyTree, x0: PyTree, name: str, default: float) -> list[Any]:
    """An array for each variable, from a pytree prefix in which None means the default."""

    def spread(value: Any, part: PyTree) -> tuple[Any, ...]:
        value = default if value is None else value
        return tuple(_for_leaf(value, leaf) for leaf in variables_of(part))

    try:
        rows = jax.tree.map(spread, values, x0, is_leaf=lambda v: v is None or is_number_list(v))
    except (TypeError, ValueError) as error:
        hint = f" {_PAIRS_HINT}" if name != "scale" else ""
        raise ValueError(f"{name} must be a number, or be shaped like x0.{hint}") from error
    return jax.tree.leaves(rows)


def _for_leaf(value: Any, leaf: Array) -> Any:
    value = value if isinstance(value, jax.core.Tracer) else np.asarray(value, np.float64)
    if np.broadcast_shapes(value.shape, leaf.shape) != leaf.shape:
        raise ValueError(f"The shape {value.shape} does not fit {leaf.shape}.")
    return value


def _rounded_inward(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> tuple[Any, Any]:
    """The widest bounds of this dtype that lie within these, if there are any."""
    near_low, near_high = low.astype(dtype), high.astype(dtype)
    new_low = np.where(near_low < low, np.nextafter(near_low, dtype.type(np.inf)), near_low)
    new_high = np.where(near_high > high, np.nextafter(near_high, dtype.type(-np.inf)), near_high)
    fits = new_low <= new_high
    return np.where(fits, new_low, near_low), np.where(fits, new_high, near_high)


def _concrete(arrays: Leaves) -> list[np.ndarray]:
    return [np.asarray(a) for a in arrays if not isinstance(a, jax.core.Tracer)]
