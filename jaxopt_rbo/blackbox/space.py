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
from jaxopt_rbo.manifolds.layout import Layout, as_point, variables_of

Bounds = tuple[Leaves, Leaves]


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


def as_bounds(bounds: Any, x0: PyTree, manifold: PyTree) -> Bounds | None:
    if bounds is None:
        return None
    if not (isinstance(bounds, Sequence | np.ndarray | Array) and len(bounds) == 2):
        raise TypeError(
            "bounds must be one pair (low, high), each a number or shaped like x0. For a pair for "
            "each entry, pass np.transpose(pairs)."
        )
    lows = _for_each_leaf(bounds[0], x0, "bounds[0]", -np.inf)
    highs = _for_each_leaf(bounds[1], x0, "bounds[1]", np.inf)
    layout = Layout.of(x0, manifold, "x0")
    rows = zip(layout.manifolds, layout.labels, variables_of(x0), lows, highs, strict=True)
    for space, label, *arrays in rows:
        if len(values := _concrete(arrays[1:])) < 2:
            continue
        low, high = values
        if not np.all(low <= high):
            raise ValueError(
                f"bounds is (low, high), but for {label} {low} is not below {high}. For a pair for "
                "each entry, pass np.transpose(pairs)."
            )
        if is_curved(space) and np.any(np.isfinite(low) | np.isfinite(high)):
            raise ValueError(f"{label} is on {type(space).__name__}, so it cannot have bounds.")
        for x in _concrete(arrays[:1]):
            if np.any((x < low) | (x > high)):
                raise ValueError(f"{label} = {x} lies outside the bounds {low} to {high}.")
    return lows, highs


def _for_each_leaf(values: PyTree, x0: PyTree, name: str, default: float) -> Leaves:
    """An array for each variable, from a pytree prefix in which None means the default."""

    def spread(value: Any, part: PyTree) -> tuple[Array, ...]:
        leaves = variables_of(part)
        value = default if value is None else value
        return tuple(_for_leaf(value, leaf) for leaf in leaves)

    try:
        values = values if isinstance(values, int | float) else as_point(values, name)
        return jax.tree.leaves(jax.tree.map(spread, values, x0, is_leaf=lambda node: node is None))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a number, or be shaped like x0: {error}") from None


def _for_leaf(value: Any, leaf: Array) -> Any:
    if np.broadcast_shapes(np.shape(value), leaf.shape) != leaf.shape:
        raise ValueError(f"got shape {np.shape(value)} for an array of shape {leaf.shape}.")
    is_traced = isinstance(value, jax.core.Tracer)
    return value.astype(leaf.dtype) if is_traced else np.asarray(value, leaf.dtype)


def _concrete(arrays: Leaves) -> list[np.ndarray]:
    return [np.asarray(a) for a in arrays if not isinstance(a, jax.core.Tracer)]


def _shaped_like(x: Leaves, arrays: Leaves) -> Leaves:
    return [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(arrays, x, strict=True)]
