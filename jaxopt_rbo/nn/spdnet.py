"""The SPD network of Huang and Van Gool (2017). Every layer broadcasts over leading axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rbo.linalg.dense import as_real, diagonal, eye_like, matmul, sym, unfused
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.linalg.spectral import clip_eigenvalues, logm
from jaxopt_rbo.manifolds.layout import manifold_field
from jaxopt_rbo.manifolds.stiefel import Stiefel


class BiMap(eqx.Module):
    """`W^T X W` for a symmetric X, with the weight W on the Stiefel manifold."""

    weight: Array = manifold_field(Stiefel())

    def __init__(self, in_size: int, out_size: int, *, key: Array, dtype: DTypeLike = float):
        if not 0 < out_size <= in_size:
            raise ValueError(
                f"BiMap cannot widen a matrix: need 0 < out_size <= in_size, got {in_size} -> "
                f"{out_size}."
            )
        self.weight = Stiefel().random_point(key, (in_size, out_size), dtype)

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        x, size = as_real(x, "x"), self.weight.shape[-2]
        if x.shape[-2:] != (size, size):
            raise ValueError(f"This BiMap takes {size} x {size} matrices, got shape {x.shape}.")
        return _congruence(x, self.weight)


@jax.custom_jvp
def _congruence(x: Array, weight: Array) -> Array:
    return _left(weight, matmul(x, weight))


@functools.partial(_congruence.defjvp, symbolic_zeros=True)
def _congruence_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """By symmetry, the derivative in the weight needs no second pass over the large matrices."""
    (x, weight), (dx, dweight) = primals, tangents
    half = matmul(x, weight)
    value = _left(weight, half)
    change = jnp.zeros_like(value)
    if not isinstance(dweight, SymbolicZero):
        change += 2 * sym(_left(dweight, half))
    if not isinstance(dx, SymbolicZero):
        change += _left(weight, matmul(dx, weight))
    return value, change


def _left(weight: Array, half: Array) -> Array:
    return matmul(jnp.broadcast_to(unfused(weight.mT), half.mT.shape), half)


class ReEig(eqx.Module):
    """Raise every eigenvalue to at least `threshold`."""

    threshold: float = eqx.field(static=True, default=1e-4, converter=float)

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        x = as_real(x, "x")
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ValueError(f"ReEig takes square matrices, got shape {x.shape}.")
        # The floor is seldom reached, and Cholesky shows that for a tenth of the cost of eigh.
        factor = jnp.linalg.cholesky(jax.lax.stop_gradient(x) - self.threshold * eye_like(x))
        clip = functools.partial(clip_eigenvalues, min=self.threshold)
        return jax.lax.cond(jnp.all(diagonal(factor) > 0), sym, clip, x)


class LogEig(eqx.Module):
    """The matrix logarithm."""

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        return logm(x)


class SPDNet(eqx.Module):
    """BiMap layers with ReEig between them, then LogEig: SPD matrices in, feature vectors out.

    The features are the upper triangle of the last matrix, `out_features` in all. There is no
    classifier: in a bilevel problem that is the lower variable.

    Only the first ReEig is computed. Orthonormal columns cannot lower the least eigenvalue (Cauchy
    interlacing), so the later ones would change nothing.

    Args:
        sizes: the matrix sizes, from the input's down; `(12, 10, 8, 5)` gives three BiMap layers.
        key: draws the weights.
        threshold: the least eigenvalue that ReEig lets through.
        dtype: that of the weights.
    """

    layers: tuple[BiMap | ReEig | LogEig, ...]
    out_features: int = eqx.field(static=True)

    def __init__(
        self, sizes: Sequence[int], *, key: Array, threshold: float = 1e-4, dtype: DTypeLike = float
    ):
        if len(sizes) < 2:
            raise ValueError(f"sizes needs the input size and at least one more, got {sizes}.")
        key = as_key(key, required=True)
        rows = zip(itertools.pairwise(sizes), jax.random.split(key, len(sizes) - 1), strict=True)
        first, *rest = (BiMap(n, p, key=k, dtype=dtype) for (n, p), k in rows)
        self.layers = (first, ReEig(threshold), *rest, LogEig())
        self.out_features = math.comb(sizes[-1] + 1, 2)

    def __call__(self, x: ArrayLike, *, key: Array | None = None) -> Array:
        x = jnp.asarray(x)
        for layer in self.layers:
            x = layer(x)
        rows, columns = np.triu_indices(x.shape[-1])
        return x[..., rows, columns]
