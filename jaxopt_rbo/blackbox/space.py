"""Where a search takes place: manifolds, bounds, and a scale for each entry."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.box import Box
from jaxopt_rbo.descent.flat_rule import is_curved
from jaxopt_rbo.linalg.dense import divide, norm
from jaxopt_rbo.manifolds.chart import Chart, Leaves
from jaxopt_rbo.manifolds.layout import Layout, variables_of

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


def _shaped_like(x: Leaves, arrays: Leaves) -> Leaves:
    return [jnp.broadcast_to(a, b.shape).astype(b.dtype) for a, b in zip(arrays, x, strict=True)]
