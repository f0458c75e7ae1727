"""Where a search takes place: manifolds, bounds, and a scale for each entry."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.box import Box, Logarithms
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves

Bounds = tuple[Leaves, Leaves]
_VAST = 2.0**23
"""In float32, a width this many times the start, or the default scale, loses them in rounding."""


class Space(eqx.Module):
    """Strategies see offsets from a centre, in its frame, with no bounds and one scale."""

    layout: Layout
    boxes: tuple[Box, ...] | None
    scale: Array
    stretch: Array
    """Each coordinate's own scale, relative to that one."""
    longest: Array | None
    """The longest step of use in each coordinate; None in unbounded flat space."""
    logs: tuple[Logarithms, ...] | None
    """Where strategies, and the boxes, see an entry's logarithm."""

    @classmethod
    def of(
        cls,
        x0: PyTree,
        manifold: PyTree,
        scales: Leaves | None,
        bounds: Bounds | None = None,
        log_scale: Leaves | None = None,
    ) -> Space:
        layout = Layout.of(x0, manifold, "x0", packed=True)
        x, leaves = layout.pack(x0), variables_of(x0)

        def packed(arrays: Leaves) -> Leaves:
            return layout.pack(_shaped_like(leaves, arrays))

        sides = None if bounds is None else (packed(bounds[0]), packed(bounds[1]))
        logs, start = None, x
        if sides is not None and log_scale is not None:
            logs = tuple(map(Logarithms.of, packed(log_scale), *sides, strict=True))
            start, *both = (_each(Logarithms.outward, logs, side) for side in (x, *sides))
            sides = both[0], both[1]
        spans = []
        for k, (space, pack) in enumerate(zip(layout.pack_manifolds, x, strict=True)):
            if is_curved(space):
                # A step that is much longer than 1 is mostly lost in the retraction.
                spans.append(4 / (pack.shape[-space.ndim] if space.ndim else 1) ** 0.5)
            else:
                spans.append(
                    jnp.inf if sides is None else _span(sides[0][k], start[k], sides[1][k])
                )
        spans = _shaped_like(x, spans)
        scales = packed(scales) if scales else [jnp.where(a < jnp.inf, a / 4, 1) for a in spans]
        boxes = None if sides is None else tuple(map(Box.of, *sides, scales, strict=True))
        flat, longest = layout.packing.to_vector(scales), None
        if bounds is not None or any(map(is_curved, layout.manifolds)):
            longest = jnp.maximum(0.5 * layout.packing.to_vector(spans), 2 * flat)
        scale = jnp.where(jnp.all(flat == flat[0]), flat[0], norm(flat) / flat.size**0.5)
        return cls(layout, boxes, scale, divide(flat, scale), longest, logs)

    @property
    def size(self) -> int:
        return self.stretch.shape[-1]

    def contains(self, x: Leaves) -> Array:
        inside = self.layout.contains(x) & jnp.isfinite(self.scale) & jnp.all(self.stretch >= 0)
        if self.logs:
            inside &= jnp.isfinite(self.layout.packing.to_vector(self.outward(x))).all()
        ranges: tuple[Logarithms | Box, ...] = self.logs or self.boxes or ()
        for box, leaf in zip(ranges, x, strict=False):
            inside &= jnp.all((box.low <= leaf) & (leaf <= box.high))
        return inside

    def step(self, centre: Chart, offset: Array) -> Array:
        """An offset in the frame's own coordinates."""
        return centre.project(self.stretch * offset)

    def moved(self, centre: Chart, offset: Array) -> Leaves:
        return centre.move(self.step(centre, offset))

    def inward(self, point: Leaves) -> Leaves:
        """The point that the objective sees."""
        return _each(Logarithms.inward, self.logs, _each(Box.inward, self.boxes, point))

    def outward(self, x: Leaves) -> Leaves:
        return _each(Box.outward, self.boxes, _each(Logarithms.outward, self.logs, x))

    def magnitudes(self, centre: Chart) -> Array:
        """What rounding is relative to. A logarithm's is never less than that of its number."""
        sizes = jnp.abs(centre.extent())
        if self.logs:
            sizes += centre.flatten(one.chosen.astype(sizes.dtype) for one in self.logs)
        return sizes

    def limits(self, centre: Chart, margins: float = 1) -> tuple[Array, Array]:
        """The offsets, in units of the scale, that reach the bounds of a flat space."""
        if self.boxes is None:
            return jnp.full_like(self.stretch, -jnp.inf), jnp.full_like(self.stretch, jnp.inf)
        lows = centre.flatten(box.low - margins * box.margin for box in self.boxes)
        highs = centre.flatten(box.high + margins * box.margin for box in self.boxes)
        here, units = centre.flatten(centre.point), self.scale * self.stretch
        return divide(lows - here, units), divide(highs - here, units)

    def region(self, centre: Chart) -> tuple[Array, Array]:
        """Such offsets, around where the solution is expected. By default that is the whole box."""
        low, high = self.limits(centre, 0)
        reach = jnp.where(high - low < _VAST, 4, 2).astype(low.dtype)
        return jnp.maximum(low, -reach), jnp.minimum(high, reach)

    def clearing(self, centre: Chart, distance: Array) -> Array:
        """The offset to the nearest point that is this far from every bound."""
        assert self.boxes is not None
        points = map(
            Box.clear, self.boxes, centre.point, centre.parts(distance * self.stretch), strict=True
        )
        return divide(
            centre.flatten(map(jnp.subtract, points, centre.point, strict=True)), self.stretch
        )

    def bounded(self, centre: Chart, offset: Array) -> Array:
        """What is left of an offset once the bounds have turned it."""
        point = centre.point
        there = jax.tree.map(jnp.add, point, centre.parts(self.step(centre, offset)))
        moves = jax.tree.map(
            jnp.subtract, *(_each(Box.inward, self.boxes, p) for p in (there, point))
        )
        return divide(centre.flatten(moves), self.stretch)


def _span(low: Array, x0: Array, high: Array) -> Array:
    """The width of the bounds; infinite where they only keep the numbers finite."""
    return jnp.where(high - low < _VAST * (jnp.abs(x0) + 1), high - low, jnp.inf)


def _each(fn: Callable[[Any, Array], Array], maps: tuple[Any, ...] | None, point: Leaves) -> Leaves:
    return point if maps is None else list(map(fn, maps, point, strict=True))


def _shaped_like(x: Leaves, arrays: Leaves) -> Leaves:
    return [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(arrays, x, strict=True)]
