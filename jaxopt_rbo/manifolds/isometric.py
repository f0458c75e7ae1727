"""Manifolds that are another one in different coordinates."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.manifolds.base import Frame, Manifold, Shape


class IsometricManifold(Manifold):
    """A manifold that takes its whole geometry from a `model`, through a smooth one-to-one map."""

    @property
    @abc.abstractmethod
    def model(self) -> Manifold:
        """The manifold that `to_model` maps onto. Its points have the same shape."""

    @abc.abstractmethod
    def to_model(self, point: Array) -> Array:
        """The model's point for this one."""

    @abc.abstractmethod
    def from_model(self, image: Array) -> Array:
        """The inverse of `to_model`."""

    def frame(self, x: Array) -> ImageFrame:
        return ImageFrame(x, self, self.model.frame(self.to_model(x)))

    def contains(self, x: Array) -> Array:
        return self.model.contains(self.to_model(x))

    def project(self, x: Array, u: Array) -> Array:
        frame = self.frame(x)
        return frame.tangent(frame.project(frame.coordinates(u)))

    def retract(self, x: Array, u: Array) -> Array:
        return self.from_model(self.model.retract(*_push(self.to_model, x, u)))

    def exp(self, x: Array, u: Array) -> Array:
        return self.from_model(self.model.exp(*_push(self.to_model, x, u)))

    def log(self, x: Array, y: Array) -> Array:
        image = self.to_model(x)
        return _push(self.from_model, image, self.model.log(image, self.to_model(y)))[1]

    def squared_dist(self, x: Array, y: Array) -> Array:
        return self.model.squared_dist(self.to_model(x), self.to_model(y))

    def squared_gap(self, x: Array, y: Array) -> Array:
        return self.model.squared_gap(self.to_model(x), self.to_model(y))

    def transport(self, x: Array, y: Array, u: Array) -> Array:
        (image, velocity), target = _push(self.to_model, x, u), self.to_model(y)
        return _push(self.from_model, target, self.model.transport(image, target, velocity))[1]

    def dimension(self, shape: Shape) -> int:
        return self.model.dimension(shape)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = float) -> Array:
        self.check_shape(shape, "the point")
        return self.from_model(self.model.random_point(key, shape, dtype))


class ImageFrame(Frame):
    """The model's frame at the image of the point."""

    manifold: IsometricManifold
    image: Frame

    def project(self, m: Array) -> Array:
        return self.image.project(m)

    def tangent(self, m: Array) -> Array:
        return self._lift(self.image.point, self.image.tangent(m))

    def coordinates(self, u: Array) -> Array:
        return self.image.coordinates(_push(self.manifold.to_model, self.point, u)[1])

    def pull(self, euclidean: Array) -> Array:
        image, euclidean = jnp.broadcast_arrays(self.image.point, euclidean)
        return self.image.pull(jax.vjp(self.from_model_here, image)[1](euclidean)[0])

    def bend(self, m: Array) -> Array:
        image, velocity = self.image.point, self.image.tangent(m)
        acceleration = _push(lambda z: self._lift(z, velocity), image, velocity)[1]
        return self._lift(image, self.image.bend(m)) + acceleration / 2

    def retract(self, m: Array) -> Array:
        return self.manifold.from_model(self.image.retract(m))

    def extent(self) -> Array:
        return self.image.extent()

    def from_model_here(self, image: Array) -> Array:
        """`from_model` where `image` has the value that it has in this frame."""
        return self.manifold.from_model(image)

    def _lift(self, image: Array, velocity: Array) -> Array:
        return _push(self.from_model_here, image, velocity)[1]


def _push(fn: Callable[[Array], Array], point: Array, velocity: Array) -> tuple[Array, Array]:
    point, velocity = jnp.broadcast_arrays(point, velocity)
    return jax.jvp(fn, (point,), (velocity,))
