"""Complex numbers of modulus 1."""

import math
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.manifolds.base import Manifold, Recast, Shape
from jaxopt_rbo.manifolds.sphere import Sphere


class ComplexCircle(Sphere):
    """Complex arrays whose entries all have modulus 1. Each entry is a point, a phase.

    Its operations are those of `Sphere` on each entry's real and imaginary part.
    """

    ndim = 0
    requirement = "its entries must be complex, with modulus 1"

    def in_parts(self) -> Manifold:
        return Sphere()

    def dimension(self, shape: Shape, dtype: DTypeLike = complex) -> int:
        return math.prod(shape)

    def random_point(self, key: Array, shape: Shape, dtype: DTypeLike = complex) -> Array:
        return self._random_complex(key, shape, dtype)

    def _recast(self, arguments: dict[str, Any]) -> Recast:
        return self._as_complex()
