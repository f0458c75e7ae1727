"""Where a search takes place: manifolds, bounds, and a scale for each entry."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.box import Box
from jaxopt_rbo.descent.flat_rule import is_curved
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart, Leaves
from jaxopt_rbo.manifolds.layout import Layout, is_number_list, variables_of

Bounds = tuple[Leaves, Leaves]
_PAIRS_HINT = "For a pair for each entry, pass np.transpose(pairs)."


class Space(eqx.Module):
    """Strategies see offsets from a centre, in its frame, with no bounds and one scale."""

    layout: Layout
    boxes: tuple[Box, ...] | None
    scale: Array
    stretch: Array
    """Each coordinate's own scale, relative to that one."""
    longest: Array | None
    """The longest step of use in each coordinate; None in unbounded flat space."""

    @classmethod
    def of(
        cls, x0: PyTree, manifold: PyTree, scales: Leaves | None, bounds: Bounds | None
    ) -> "Space":
        layout, x = Layout.of(x0, manifold, "x0"), variables_of(x0)
        usual, spans = [], []
        for k, (space, leaf) in enumerate(zip(layout.manifolds, x, strict=True)):
            if is_curved(space):
                # A step that is much longer than 1 is mostly lost in the retraction.
                span = jnp.asarray(4 / (leaf.shape[-space.ndim] if space.ndim else 1) ** 0.5)
            else:
                span = jnp.asarray(jnp.inf if bounds is None else bounds[1][k] - bounds[0][k])
            usual.append(jnp.where(span < jnp.inf, span / 4, 1))
            spans.append(span)
        scales, longest = _shaped_like(x, scales or usual), None
        if bounds is not None or any(map(is_curved, layout.manifolds)):
            pairs = zip(_shaped_like(x, spans), scales, strict=True)
            longest = jnp.concatenate([jnp.maximum(0.5 * a, 2 * b).ravel() for a, b in pairs])
        boxes = None
        if bounds is not None:
            boxes = tuple(map(Box.of, *(_shaped_like(x, side) for side in bounds), scales))
        flat = jnp.concatenate([scale.ravel() for scale in scales])
        scale = jnp.where(jnp.all(flat == flat[0]), flat[0], norm(flat) / flat.size**0.5)
        return cls(layout, boxes, scale, divide(flat, scale), longest)

    @property
    def size(self) -> int:
        return self.stretch.shape[-1]

    def contains(self, x: Leaves) -> Array:
        inside = self.layout.contains(x) & jnp.isfinite(self.scale) & jnp.all(self.stretch >= 0)
        for box, leaf in zip(self.boxes or (), x, strict=False):
            inside &= jnp.all((box.low <= leaf) & (leaf <= box.high))
        return inside

    def chart(self, point: Leaves) -> Chart:
        return self.layout.chart(point)

    def step(self, centre: Chart, offset: Array) -> Array:
        """An offset in the frame's own coordinates."""
        return centre.project(self.stretch * offset)

    def moved(self, centre: Chart, offset: Array) -> Leaves:
        return centre.move(self.step(centre, offset))

    def inward(self, point: Leaves) -> Leaves:
        """The point that the objective sees."""
        return point if self.boxes is None else list(map(Box.inward, self.boxes, point))

    def outward(self, x: Leaves) -> Leaves:
        return x if self.boxes is None else list(map(Box.outward, self.boxes, x))

    def clearing(self, centre: Chart, distance: Array) -> Array:
        """The offset to the nearest point that is this far from every bound."""
        assert self.boxes is not None
        points = map(Box.clear, self.boxes, centre.point, centre.parts(distance * self.stretch))
        return divide(centre.flatten(map(jnp.subtract, points, centre.point)), self.stretch)

    def bounded(self, centre: Chart, offset: Array) -> Array:
        """What is left of an offset once the bounds have turned it."""
        point = centre.point
        there = jax.tree.map(jnp.add, point, centre.parts(self.step(centre, offset)))
        moves = jax.tree.map(jnp.subtract, self.inward(there), self.inward(point))
        return divide(centre.flatten(moves), self.stretch)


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


def _shaped_like(x: Leaves, arrays: Leaves) -> Leaves:
    return [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(arrays, x, strict=True)]
