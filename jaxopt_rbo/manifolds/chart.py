"""The frames of all of a point's leaves, joined into one flat vector of coordinates."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.linalg.dense import unfused
from jaxopt_rbo.linalg.meshes import varied
from jaxopt_rbo.manifolds.base import Frame, Manifold
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.packing import Leaves, Packing


class Chart(eqx.Module):
    """What a solver sees of a pytree of manifolds: a flat space with the plain dot product.

    One vector for all leaves makes every norm and coefficient a single scalar. Points and tangent
    vectors are lists of packs, with a manifold and a frame for each.
    """

    manifolds: tuple[Manifold, ...]
    frames: tuple[Frame, ...]
    dtype: np.dtype = eqx.field(static=True)
    packing: Packing = eqx.field(static=True)

    @classmethod
    def at(
        cls,
        manifolds: tuple[Manifold, ...],
        point: Leaves,
        dtype: np.dtype,
        packing: Packing | None = None,
    ) -> Chart:
        frames = tuple(m.frame(x) for m, x in zip(manifolds, point, strict=True))
        return cls(manifolds, frames, dtype, packing or Packing.apart(point))

    def moved_to(self, point: Leaves) -> Chart:
        return Chart.at(self.manifolds, point, self.dtype, self.packing)

    @property
    def point(self) -> Leaves:
        return [frame.point for frame in self.frames]

    @property
    def dimension(self) -> int:
        """The intrinsic one, which is less than the coordinates' where a frame projects."""
        return sum(m.dimension(x.shape) for m, x in zip(self.manifolds, self.point, strict=True))

    @property
    def held(self) -> Array | None:
        """The coordinates that bounds and penalties hold still; None if there are neither."""
        return None

    @property
    def contact(self) -> Array | None:
        """The `Contact` of each entry with those."""
        return None

    @property
    def pressed(self) -> Array | None:
        """The same, for derivatives in the bounds."""
        return None

    def within(self, kinks: Any) -> Chart:
        """At the nearest point under other bounds and penalties."""
        return self

    def facing(self, gradient: Array) -> tuple[Chart, Array]:
        """The chart of what this gradient leaves free to move, and the shortest subgradient."""
        return self, gradient

    def continued(self, target: Chart, step: Array, gradient: Array) -> Array:
        """The gradient at `target`, in this chart and as if the step there had met no kink."""
        return self.mirror(step, gradient)

    def admitted(self, direction: Array) -> Array:
        """A solver's direction, made fit to step along."""
        return self.project(direction)

    def displacement(self, point: Leaves) -> Leaves:
        """What `optax.apply_updates` must add to reach this point."""
        return list(map(jnp.subtract, point, self.point, strict=True))

    def project(self, m: Array) -> Array:
        return self.flatten(frame.project(part) for frame, part in self._split(m))

    def tangent(self, m: Array) -> Leaves:
        return [frame.tangent(part) for frame, part in self._split(m)]

    def coordinates(self, u: Sequence[Array]) -> Array:
        return self.flatten(frame.coordinates(a) for frame, a in zip(self.frames, u, strict=True))

    def gradient(self, euclidean: Sequence[Array]) -> Array:
        """The coordinates of the Riemannian gradient."""
        pairs = zip(self.frames, euclidean, strict=True)
        return self.flatten(frame.project(frame.pull(e)) for frame, e in pairs)

    def covector(self, m: Array) -> Leaves:
        """The Euclidean gradient with no normal part whose `gradient` is m."""
        return jax.vjp(self.coordinates, [jnp.zeros_like(x) for x in self.point])[1](m)[0]

    def hessian(
        self, euclidean: Sequence[Array], euclidean_hessian: Callable[[Leaves], Leaves]
    ) -> Callable[[Array], Array]:
        """The Riemannian Hessian in coordinates, before projection.

        CG projects its residual anyway, so projecting here would do it twice a step.
        """
        curvatures = [frame.curvature(e) for frame, e in zip(self.frames, euclidean, strict=True)]

        def product(m: Array) -> Array:
            terms = zip(self._split(m), euclidean_hessian(self.tangent(m)), curvatures, strict=True)
            return self.flatten(frame.pull(e) + bent(part) for (frame, part), e, bent in terms)

        return product

    def move(self, m: Array, exponential: bool = False) -> Leaves:
        """The point that the retraction, or the exponential map, takes `m` to."""
        if not exponential:
            return [frame.retract(part) for frame, part in self._split(m)]
        triples = zip(self.manifolds, self.point, self.tangent(m), strict=True)
        return [manifold.exp(x, u) for manifold, x, u in triples]

    def transport(self, target: Chart, m: Array) -> Array:
        """Carry coordinates to `target` by each manifold's transport."""
        rows = zip(self.manifolds, self.point, target.point, self.tangent(m), strict=True)
        return target.coordinates([manifold.transport(x, y, u) for manifold, x, y, u in rows])

    def mirror(self, step: Array, m: Array) -> Array:
        """Convert m between this chart and the one at `move(step)`, if that step reflected."""
        if all(type(frame).mirror is Frame.mirror for frame in self.frames):
            return m
        rows = zip(self._split(step), self.parts(m), strict=True)
        return self.flatten(frame.mirror(moved, part) for (frame, moved), part in rows)

    @property
    def tempers(self) -> bool:
        return any(type(frame).tempered is not Frame.tempered for frame in self.frames)

    def tempered(self, m: Array, error: Array) -> Array:
        if not self.tempers:
            return m
        return self.flatten(frame.tempered(part, error) for frame, part in self._split(m))

    def parts(self, m: Array) -> Leaves:
        """The coordinates of each pack, in its shape."""
        return [part for _, part in self._split(m)]

    def flatten(self, parts: Iterable[Array]) -> Array:
        """The inverse of `parts`."""
        return self.packing.to_vector([unfused(part).astype(self.dtype) for part in parts])

    def extent(self) -> Array:
        """Coordinates as large as the point itself."""
        return self.flatten(frame.extent() for frame in self.frames)

    def magnitudes(self) -> Array:
        """What each coordinate of a step is small beside. Curvature mixes a point's entries."""
        extents = [jnp.abs(frame.extent()) for frame in self.frames]
        pairs = zip(self.manifolds, extents, strict=True)
        return self.flatten(jnp.hypot(e, e.mean()) if is_curved(m) else e for m, e in pairs)

    def shortened(self, m: Array) -> Array:
        """m, cut down to the size of each curved point, beyond which retractions fold."""
        rows = zip(self.manifolds, self._split(m), strict=True)
        excess = [
            jnp.abs(part).max(initial=0) / jnp.abs(frame.extent()).max(initial=0)
            for manifold, (frame, part) in rows
            if is_curved(manifold)
        ]
        return m / functools.reduce(jnp.fmax, excess, jnp.ones((), m.dtype))

    def rounded(self, m: Array) -> Array:
        """What rounding the point leaves of a step."""
        extent = self.extent()
        return unfused(extent + m) - extent

    def is_sound(self) -> Array | bool:
        """Whether rounding has left the point on its manifolds."""
        return functools.reduce(operator.and_, (frame.is_sound() for frame in self.frames))

    def _split(self, m: Array) -> list[tuple[Frame, Array]]:
        pairs = zip(self.frames, self.packing.from_vector(varied(m)), strict=True)
        return [(frame, part.astype(frame.point.dtype)) for frame, part in pairs]
