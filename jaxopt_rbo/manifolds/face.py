"""A chart on the entries that bounds and penalties leave free.

On those entries the objective is smooth, so every solver works there as it does on a manifold. A
face holds the others still, and cuts each step where it meets a kink.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import while_loop
from jaxopt_rbo.linalg.dense import norm, unfused
from jaxopt_rbo.manifolds import sparse_stiefel
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import Euclidean
from jaxopt_rbo.manifolds.kinks import Contact, Kinks
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.manifolds.sphere import Sphere
from jaxopt_rbo.manifolds.stiefel import Stiefel

_NEWTON_STEPS = 40


class Face(Chart):
    """Until `facing` has seen a gradient, every entry is free."""

    kinks: Kinks
    free: Array
    side: Array
    """The unit direction in which each entry or group lies from zero, or is about to leave it."""
    slope: Array
    """The subgradient of bounds and penalties that leaves the least gradient."""
    factors: tuple[Array | None, ...]
    """For each pack on Stiefel that has a penalty: its `normal_factor`."""

    @classmethod
    def around(cls, chart: Chart, kinks: Kinks) -> Face:
        x = chart.flatten(chart.point)
        fields = chart.manifolds, chart.frames, chart.dtype, chart.packing
        face = cls(*fields, kinks, jnp.ones(x.shape, bool), kinks.unit(x), kinks.slope(x), ())
        return face.with_free(face.free)

    def moved_to(self, point: Leaves) -> Face:
        return Face.around(super().moved_to(point), self.kinks)

    def with_free(self, free: Array) -> Face:
        rows = zip(self._sparse_packs, self.point, self.packing.from_vector(free), strict=True)
        factors = tuple(sparse_stiefel.normal_factor(*row[1:]) if row[0] else None for row in rows)
        return dataclasses.replace(self, free=free, factors=factors)

    @property
    def held(self) -> Array:
        return ~self.free

    @property
    def entries(self) -> Array:
        return self.flatten(self.point)

    @property
    def contact(self) -> Array:
        x, kinks = self.entries, self.kinks
        inside = jnp.where(kinks.at_zero(x), Contact.ZERO, Contact.NONE)
        inside = jnp.where(x >= kinks.high, Contact.HIGH, inside)
        return jnp.where(x <= kinks.low, Contact.LOW, inside).astype(jnp.int32)

    @property
    def pressed(self) -> Array:
        """`contact`. Of two equal bounds, it names the one that the gradient presses on."""
        kinks = self.kinks
        is_pressed = (kinks.low == kinks.high) & (self.slope > kinks.slope(self.entries))
        return jnp.where(is_pressed, jnp.int32(Contact.HIGH), self.contact)

    @property
    def is_leaving(self) -> Array:
        """Whether any entry is about to leave its kink."""
        return jnp.any(self.free & (self.contact != Contact.NONE))

    def within(self, kinks: Kinks) -> Face:
        """At the nearest point under other kinks. An entry on a bound moves with it."""
        x = jnp.clip(kinks.on_bounds(self.entries, self.contact), kinks.low, kinks.high)
        x = jnp.where(kinks.contains(x), x, jnp.nan)
        return Face.around(Chart.moved_to(self, self.parts(x)), kinks)

    def facing(self, gradient: Array) -> tuple[Face, Array]:
        kinks, x = self.kinks, self.entries
        normal = self._least_normal(gradient) if any(self._sparse_packs) else None
        shifted = gradient if normal is None else gradient + normal
        least, free = self._least(shifted)
        side = kinks.unit(jnp.where(kinks.at_zero(x), -least, x))
        slope = kinks.slope(x) + (least - shifted)
        face = dataclasses.replace(self, side=side, slope=slope).with_free(free)
        return face, least if normal is None else face.project(least)

    def continued(self, target: Chart, step: Array, gradient: Array) -> Array:
        assert isinstance(target, Face)
        on_kink = (self.contact != Contact.NONE) | (target.contact != Contact.NONE)
        jump = target.slope - self.slope
        # On a bound, a slope such as that of a square root is infinite.
        jump = jnp.where(on_kink & jnp.isfinite(jump), jump, 0)
        return self.mirror(step, gradient - Chart.project(target, jump))

    def project(self, m: Array) -> Array:
        m = jnp.where(self.free, m, 0)
        parts = [
            frame.project(part) if normal is None else part - normal
            for (frame, part), normal in zip(self._split(m), self._normals(m), strict=True)
        ]
        return jnp.where(self.free, self.flatten(parts), 0)

    def admitted(self, direction: Array) -> Array:
        # A projection would spoil the aim of the entries that are to land on a kink.
        stops = self.landing(direction)[1] & (direction != 0) & self.free
        return jnp.where(stops, direction, self.project(direction))

    def gradient(self, euclidean: Sequence[Array]) -> Array:
        pairs = zip(self.frames, euclidean, strict=True)
        return self.project(self.flatten(frame.pull(e) for frame, e in pairs))

    def hessian(
        self, euclidean: Sequence[Array], euclidean_hessian: Callable[[Leaves], Leaves]
    ) -> Callable[[Array], Array]:
        # The manifold's bending acts through the normal part of the gradient on the free entries.
        leaving = jnp.where(self.contact == Contact.ZERO, self.slope, 0)
        normals = self._normals(self.flatten(euclidean) + leaving)
        pairs = zip(euclidean, normals, strict=True)
        return super().hessian([e if n is None else n for e, n in pairs], euclidean_hessian)

    def cell(self) -> tuple[Array, Array]:
        """The least and the greatest value that a step can give each entry."""
        kinks, x = self.kinks, self.entries
        low, high = kinks.low, kinks.high
        if kinks.has_penalty:
            alone = kinks.sharp & ~kinks.grouped if kinks.has_groups else kinks.sharp
            low = jnp.where(alone & (self.side > 0), jnp.maximum(low, 0), low)
            high = jnp.where(alone & (self.side < 0), jnp.minimum(high, 0), high)
        return jnp.where(self.free, low, x), jnp.where(self.free, high, x)

    def landing(self, m: Array) -> tuple[Array, Array]:
        """The entries after a step, and which of them it has left on a kink."""
        kinks, x, (low, high) = self.kinks, self.entries, self.cell()
        y = unfused(x + m)
        if kinks.has_groups:
            has_side = kinks.sharp & kinks.grouped & (kinks.group_sum(jnp.abs(self.side)) > 0)
            along = kinks.group_sum(self.side * y)
            # The gradient of a group at zero holds only along the ray on which it leaves.
            y = jnp.where(has_side & kinks.at_zero(x), along * self.side, y)
            y = jnp.where(has_side & (along <= 0), 0, y)
        # Comparing steps, not points, lets a step that was aimed at a kink hit it.
        y = jnp.where(m <= low - x, low, jnp.where(m >= high - x, high, jnp.clip(y, low, high)))
        return y, (y == low) | (y == high) | kinks.at_zero(y)

    def rounded(self, m: Array) -> Array:
        y, stops = self.landing(m)
        if self.kinks.has_groups:
            stops |= self.kinks.at_zero(self.entries)
        return jnp.where(stops, y - self.entries, super().rounded(m))

    def move(self, m: Array, exponential: bool = False) -> Leaves:
        landed = self.landing(m)[0]
        if any(self._sparse_packs):
            landed = self._orthonormal(landed)
        point = super().move(m, exponential)
        for k, (manifold, y) in enumerate(zip(self.manifolds, self.parts(landed), strict=True)):
            if self._sparse_packs[k] or type(manifold) is Euclidean:
                point[k] = y
            elif type(manifold) is Sphere:
                point[k] = manifold.retract(y, jnp.zeros_like(y))  # It keeps zeros and signs.
        return point

    def displacement(self, point: Leaves) -> Leaves:
        x, kinks = self.entries, self.kinks
        step = unfused(self.flatten(super().displacement(point)))
        y = self.flatten(map(jnp.add, self.point, self.parts(step), strict=True))
        # Rounding the sum must not take an entry past its bound.
        shorter = [a * (1 - 2 * float(jnp.finfo(a.dtype).eps)) for a in self.parts(step)]
        overshoots = ((y < kinks.low) & (x > y)) | ((y > kinks.high) & (x < y))
        return self.parts(jnp.where(overshoots, self.flatten(shorter), step))

    def is_sound(self) -> Array | bool:
        rows = zip(self._sparse_packs, self.manifolds, self.point, strict=True)
        checks = [jnp.all(manifold.contains(x)) for is_sparse, manifold, x in rows if is_sparse]
        return functools.reduce(operator.and_, checks, super().is_sound())

    def _least(self, gradient: Array) -> tuple[Array, Array]:
        """The shortest subgradient in flat space, and the entries that it leaves free."""
        kinks, x = self.kinks, self.entries
        held = ((x <= kinks.low) & (gradient > 0)) | ((x >= kinks.high) & (gradient < 0))
        held |= kinks.low == kinks.high
        gradient = jnp.where(held, 0, gradient)
        if kinks.has_penalty:
            side, at_zero = kinks.unit(-gradient), kinks.at_zero(x)
            leaving = gradient + kinks.slope_beside_zero(side)
            held |= at_zero & ((kinks.group_sum(leaving * side) >= 0) | (side == 0))
            gradient = jnp.where(held, 0, jnp.where(at_zero, leaving, gradient))
        return gradient, ~held

    @property
    def _sparse_packs(self) -> list[bool]:
        penalties = self.kinks.penalties
        return [
            type(manifold) is Stiefel and any(penalties[k] for k in itertools.chain(*runs))
            for manifold, runs in zip(self.manifolds, self.packing.packs, strict=True)
        ]

    def _normals(self, m: Array) -> list[Array | None]:
        free = self.packing.from_vector(self.free)
        return [
            None if factor is None else sparse_stiefel.normal_part(x, kept, factor, part)
            for x, kept, factor, part in zip(
                self.point, free, self.factors, self.parts(m), strict=True
            )
        ]

    def _on_sparse_packs(self, parts: Sequence[Any]) -> Array:
        pairs = zip(parts, self.point, strict=True)
        return self.flatten(jnp.zeros_like(x) if part is None else part for part, x in pairs)

    def _least_normal(self, gradient: Array) -> Array:
        """The normal vector whose sum with the gradient has the least subgradient.

        That is a piecewise linear least-squares problem, which Newton's method solves.
        """

        def newton(carry: Any) -> Any:
            steps, normal, _ = carry
            least, free = self._least(gradient + normal)
            step = -self._on_sparse_packs(self.with_free(free)._normals(least))

            def rises(size: Array) -> Array:
                there = self._least(gradient + normal + size * step)[0]
                return (norm(there) > norm(least)) & (size > 1e-3)

            size = while_loop(rises, lambda size: size / 2, jnp.ones((), self.dtype))
            return steps + 1, normal + size * step, norm(jnp.where(free, step, 0))

        floor = 4 * float(jnp.finfo(self.dtype).eps) * norm(gradient)
        return while_loop(
            lambda carry: (carry[0] < _NEWTON_STEPS) & (carry[2] > floor),
            newton,
            (jnp.int32(0), jnp.zeros_like(gradient), jnp.full_like(floor, jnp.inf)),
        )[1]

    def _orthonormal(self, y: Array) -> Array:
        """Nearby entries whose columns are orthonormal, with the same zeros and signs."""
        low, high = self.cell()
        dust = self._on_sparse_packs(
            [
                jnp.full_like(x, 8 * jnp.finfo(x.dtype).eps) if is_sparse else None
                for is_sparse, x in zip(self._sparse_packs, self.point, strict=True)
            ]
        )

        def newton(carry: Any) -> Any:
            pairs = zip(self._sparse_packs, self.parts(carry[1]), strict=True)
            step = self._on_sparse_packs(
                [sparse_stiefel.correction(a) if s else None for s, a in pairs]
            )
            y = jnp.where(step != 0, jnp.clip(carry[1] + step, low, high), carry[1])
            # Orthogonality alone can force an entry to zero, up to rounding.
            y = jnp.where(self.kinks.sharp & (jnp.abs(y) < dust), 0, y)
            return carry[0] + 1, y, jnp.any(jnp.abs(step) > dust)

        start = jnp.int32(0), y, jnp.bool_(True)
        return while_loop(lambda carry: carry[2] & (carry[0] < _NEWTON_STEPS), newton, start)[1]
