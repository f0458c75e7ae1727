"""Complex vectors and matrices as points of a real manifold of twice their size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.complex import from_blocks, to_blocks
from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape


class Realified(Manifold):
    """The complex points of `model`, with their two parts along a last axis.

    A vector becomes a real one of twice the length, and a matrix one of 2 x 2 blocks. The model's
    geodesics keep that pattern, so all its formulae hold as they are.
    """

    model: Manifold

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.model.ndim + 1

    @property
    def requirement(self) -> str:  # type: ignore[override]
        return self.model.requirement

    def embedded(self, parts: Array) -> Array:
        return to_blocks(parts) if self.model.ndim == 2 else jax.lax.collapse(parts, -2)

    def extracted(self, image: Array) -> Array:
        if self.model.ndim == 2:
            return from_blocks(image)
        return image.reshape(*image.shape[:-1], -1, 2)

    def through(self, method: Callable[..., Array], *arrays: Array) -> Array:
        """What a method of the model, or of its frame, does to these parts."""
        return self.extracted(method(*map(self.embedded, arrays, strict=True)))

    def check_shape(self, shape: Shape, name: str) -> None:
        self.model.check_shape(shape[:-1], name)

    def frame(self, x: Array) -> Frame:
        return _RealifiedFrame(x, self, self.model.frame(self.embedded(x)))

    def contains(self, x: Array) -> Array:
        return self.model.contains(self.embedded(x))

    def nearest(self, x: Array) -> Array:
        # Where many points are nearest, the model may first choose one that breaks the pattern.
        return self.through(self.model.nearest, self.through(self.model.nearest, x))

    def project(self, x: Array, u: Array) -> Array:
        return self.through(self.model.project, x, u)

    def retract(self, x: Array, u: Array) -> Array:
        return self.through(self.model.retract, x, u)

    def exp(self, x: Array, u: Array) -> Array:
        return self.through(self.model.exp, x, u)

    def log(self, x: Array, y: Array) -> Array:
        return self.through(self.model.log, x, y)

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        return self.through(self.model.transport, x, y, u)

    def squared_dist(self, x: Array, y: Array) -> Array:
        copies = self.model.ndim  # Blocks hold each part twice.
        return self.model.squared_dist(self.embedded(x), self.embedded(y)) / copies

    def dimension(self, shape: Shape) -> int:
        return self.model.dimension(shape[:-1], complex)  # type: ignore[call-arg]

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        draws = jax.random.normal(key, shape, dtype)
        return self.through(self.model._from_normal, draws)  # type: ignore[attr-defined]


class _RealifiedFrame(Frame):
    manifold: Realified
    image: Frame

    def project(self, m: Array) -> Array:
        return self.manifold.through(self.image.project, m)

    def tangent(self, m: Array) -> Array:
        return self.manifold.through(self.image.tangent, m)

    def coordinates(self, u: Array) -> Array:
        return self.manifold.through(self.image.coordinates, u)

    def pull(self, euclidean: Array) -> Array:
        return self.manifold.through(self.image.pull, euclidean)

    def bend(self, m: Array) -> Array:
        return self.manifold.through(self.image.bend, m)

    def retract(self, m: Array) -> Array:
        return self.manifold.through(self.image.retract, m)

    def extent(self) -> Array:
        return self.manifold.extracted(self.image.extent())

    def is_sound(self) -> Array | bool:
        return self.image.is_sound()


def parts_in(dtype: DTypeLike) -> int:
    """The real numbers in each entry."""
    return 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1
