"""Where a search takes place: manifolds, bounds, and a scale for each entry."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.box import Box
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves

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
    ) -> Space:
        layout = Layout.of(x0, manifold, "x0", packed=True)
        x, leaves = layout.pack(x0), variables_of(x0)

        def packed(arrays: Leaves) -> Leaves:
            return layout.pack(_shaped_like(leaves, arrays))

        sides = None if bounds is None else (packed(bounds[0]), packed(bounds[1]))
        spans = []
        for k, (space, pack) in enumerate(zip(layout.pack_manifolds, x, strict=True)):
            if is_curved(space):
                # A step that is much longer than 1 is mostly lost in the retraction.
                spans.append(4 / (pack.shape[-space.ndim] if space.ndim else 1) ** 0.5)
            else:
                spans.append(jnp.inf if sides is None else sides[1][k] - sides[0][k])
        spans = _shaped_like(x, spans)
        scales = packed(scales) if scales else [jnp.where(a < jnp.inf, a / 4, 1) for a in spans]
        boxes = None if sides is None else tuple(map(Box.of, *sides, scales, strict=True))
        flat, longest = layout.packing.to_vector(scales), None
        if bounds is not None or any(map(is_curved, layout.manifolds)):
            longest = jnp.maximum(0.5 * layout.packing.to_vector(spans), 2 * flat)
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

    def step(self, centre: Chart, offset: Array) -> Array:
        """An offset in the frame's own coordinates."""
        return centre.project(self.stretch * offset)

    def moved(self, centre: Chart, offset: Array) -> Leaves:
        return centre.move(self.step(centre, offset))

    def inward(self, point: Leaves) -> Leaves:
        """The point that the objective sees."""
        return (
            point if self.boxes is None else list(map(Box.inward, self.boxes, point, strict=True))
        )

    def outward(self, x: Leaves) -> Leaves:
        return x if self.boxes is None else list(map(Box.outward, self.boxes, x, strict=True))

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
        moves = jax.tree.map(jnp.subtract, self.inward(there), self.inward(point))
        return divide(centre.flatten(moves), self.stretch)


def _shaped_like(x: Leaves, arrays: Leaves) -> Leaves:
    return [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(arrays, x, strict=True)]
