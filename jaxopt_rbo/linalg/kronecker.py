"""The curvature within one large leaf, in a basis for each side of it as a matrix.

The products `H V` of a few random V show which combinations along the long side are stiff, and
each product teaches as many of them as the short side has entries. They show the same for the
short side. In those two bases the Hessian is taken to be diagonal, which is exact for a Kronecker
product, a Kronecker sum, and either of them plus a ridge. A vector is a matrix with one row.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.branching import cond, select
from jaxopt_rbo.linalg.costs import MULTIPLY_ADDS, Cost
from jaxopt_rbo.linalg.dense import divide, eye_like, matmul, noise, solve_lower, unfused
from jaxopt_rbo.linalg.meshes import may_be_sharded

_LEAST_RANK, _MOST_RANK, _MOST_ROWS = 8, 192, 256
_OVERSAMPLING = 1.25
_SAMPLE_ENTRIES = 2**24
_MOST_LEAVES, _LEAST_POOL = 8, 4
_OUTLYING, _MANY = math.log(8), 0.02
"""The estimate of a norm is this far off once in 100,000 entries."""
_WORTHWHILE = 4.0
"""A basis is applied if curvatures in it differ by this factor, so that it may halve CG's steps."""


class Kronecker(eqx.Module):
    """An inverse Hessian for the entries of one leaf, which it reads as a wide matrix."""

    start: int = eqx.field(static=True)
    shape: tuple[int, int] = eqx.field(static=True)
    stiff: Array
    """The stiffest combinations along the long side, as orthonormal rows."""
    stiff_columns: Array
    """Their transpose, since a product with a transposed operand is several times slower."""
    basis: Array | None
    """All those along the short side, likewise."""
    head: Array
    """For each row of `basis` and of `stiff`, the curvature beside the `tail`."""
    tail: Array
    """For each row of `basis`, the curvature outside the span of `stiff`."""
    deflates: Array
    rotates: Array

    @classmethod
    def identity(
        cls, start: int, shape: tuple[int, int], cost: Cost, dtype: DTypeLike
    ) -> Kronecker | None:
        """With bases that each add at most a quarter to a product; None if none is so cheap."""
        short, long = sorted(shape)
        budget = cost.of() / 4 / long
        rank = min(budget / (1 + short / MULTIPLY_ADDS), long / 2, _SAMPLE_ENTRIES / 2 / long)
        rank = int(min(rank, _MOST_RANK)) if rank >= _LEAST_RANK else 0
        rotates = 1 < short <= _MOST_ROWS and short**2 / MULTIPLY_ADDS <= budget
        if not (rank or rotates):
            return None
        basis, no = jnp.eye(short, dtype=dtype) if rotates else None, jnp.bool_(False)
        head, tail = jnp.ones((short, rank), dtype), jnp.ones((short, 1), dtype)
        stiff = jnp.zeros((rank, long), dtype)
        return cls(start, shape, stiff, stiff.T, basis, head, tail, no, no)

    @property
    def products(self) -> int:
        """How many a fit needs."""
        return math.ceil(self._width / min(self.shape))

    @property
    def arithmetic(self) -> float:
        """The cost of a fit beside its products, in the units of `Cost`."""
        return self._width**2 * (5 * max(self.shape) / MULTIPLY_ADDS + 2 * self._width)

    @property
    def _width(self) -> int:
        return int(_OVERSAMPLING * len(self.stiff))

    def apply(self, vector: Array) -> Array:
        """The vector, with this leaf's entries multiplied by the inverse."""
        matrix = self._rotated(unfused(self._read(vector)))
        if len(self.stiff):
            matrix = cond(self.deflates, self._deflated, lambda matrix: matrix, matrix)
        return self._write(vector, unfused(self._rotated(matrix / self.tail, back=True)))

    def pooled(self, logs: Array, changes: Array, least: float) -> Array:
        """`changes`, with this leaf's made from the logarithms of the Hessian's row norms.

        Scaling whole rows and columns keeps a Kronecker product one. So an entry gets a unit of its
        own only if it stands out from the noise, and a row or a column if its effect is `least`.
        """
        if min(self.shape) < _LEAST_POOL:
            return changes
        matrix = self._read(logs)
        mean = matrix.mean()
        rows, columns = (matrix.mean(axis, keepdims=True) - mean for axis in (0, 1))
        own = matrix - mean - rows - columns
        outlying = jnp.abs(own) > _OUTLYING
        rows, columns = (
            jnp.where(jnp.abs(effect) > least, effect, 0) for effect in (rows, columns)
        )
        pooled = mean + rows + columns + jnp.where(outlying, own, 0)
        is_scattered = outlying.mean(dtype=own.dtype) > _MANY
        return self._write(changes, jnp.where(is_scattered, matrix, pooled))

    def fitted(self, products: Array, others: Array) -> Kronecker:
        """The model for products of an equilibrated Hessian with random vectors.

        The bases come from `products`, and the curvatures from `others`: a sample looks stiff along
        its own leading directions, whatever the Hessian is.
        """
        sample, test = (unfused(self._read(rows)) for rows in (products, others))
        model, rank = self, len(self.stiff)
        if rank:
            if self.basis is not None:
                # Else the stiffest rows would do all the teaching.
                sample = matmul(_whitening(_gram(sample)), sample)
            stiff = _leading_rows(jax.lax.collapse(sample, 0, 2), rank, self._width)
            shares = matmul(test, stiff.T)
            test -= matmul(shares, stiff)
        if self.basis is not None:
            values, vectors = jnp.linalg.eigh(_gram(test), symmetrize_input=False)
            rotates = values[-1] > _WORTHWHILE**2 * values[0]
            model = dataclasses.replace(model, basis=vectors.T, rotates=rotates)

        def sizes(matrices: Array) -> Array:
            # Unless the rows differ, their mean is the same with less noise.
            squares = jnp.mean(model._rotated(matrices) ** 2, 0)
            return jnp.where(model.rotates, squares, squares.mean(0, keepdims=True))

        # A Gram matrix resolves curvatures down to this share of the greatest.
        resolved = float(jnp.finfo(test.dtype).eps) ** 0.5
        tail = jnp.sqrt(sizes(test).sum(1, keepdims=True) / (test.shape[2] - rank))
        # A row with no curvature is a symmetry, as of a softmax, and holds only rounding errors.
        tail = jnp.where(tail > resolved * tail.max(), tail, tail.max())
        if rank:
            head = jnp.clip(jnp.sqrt(sizes(shares)) / tail, 1, 1 / resolved)
            deflates = head.max() > _WORTHWHILE
            model = dataclasses.replace(
                model, stiff=stiff, stiff_columns=stiff.T, head=head, deflates=deflates
            )
        usable = jnp.all((tail > 0) & (tail < jnp.inf))
        return select(usable, dataclasses.replace(model, tail=tail), self.forgotten())

    def forgotten(self) -> Kronecker:
        no = jnp.bool_(False)
        return dataclasses.replace(self, tail=jnp.ones_like(self.tail), deflates=no, rotates=no)

    def _deflated(self, matrix: Array) -> Array:
        def times(a: Array, b: Array) -> Array:
            return unfused(matmul(a, b) if len(a) > 1 else matmul(a[0], b)[None])

        return matrix - times(times(matrix, self.stiff_columns) * (1 - 1 / self.head), self.stiff)

    def _rotated(self, matrices: Array, back: bool = False) -> Array:
        if (basis := self.basis) is None:
            return matrices
        return cond(
            self.rotates, lambda: matmul(basis.T if back else basis, matrices), lambda: matrices
        )

    def _read(self, vectors: Array) -> Array:
        entries = vectors[..., self.start : self.start + math.prod(self.shape)]
        matrices = entries.reshape(*vectors.shape[:-1], *self.shape)
        return matrices if self.shape[0] <= self.shape[1] else matrices.mT

    def _write(self, vector: Array, matrix: Array) -> Array:
        entries = (matrix if self.shape[0] <= self.shape[1] else matrix.T).ravel()
        return vector.at[self.start : self.start + entries.size].set(entries)


def identities(
    shapes: Sequence[tuple[int, ...]], cost: Cost, dtype: DTypeLike
) -> tuple[Kronecker, ...]:
    """One for each large leaf, if products are dear. Sharded leaves would be gathered."""
    if not cost.is_dear or may_be_sharded():
        return ()
    sizes = list(map(math.prod, shapes))
    models = (
        Kronecker.identity(start, (size // shape[-1], shape[-1]), cost, dtype)
        for start, size, shape in zip(
            itertools.accumulate([0, *sizes]), sizes, shapes, strict=False
        )
        if size * _MOST_LEAVES >= sum(sizes)
    )
    return tuple(filter(None, models))


def _leading_rows(matrix: Array, rank: int, width: int) -> Array:
    """The leading right singular vectors of about `width` random mixtures of the rows."""
    if len(matrix) > 2 * width:
        matrix = matmul(noise(width * len(matrix), matrix.dtype).reshape(width, -1), matrix)
    vectors = jnp.linalg.eigh(matmul(matrix, matrix.T), symmetrize_input=False)[1]
    rows = unfused(matmul(unfused(vectors.T[: -rank - 1 : -1]), matrix))
    rows = divide(rows, jnp.linalg.norm(rows, axis=1, keepdims=True))
    # The last are far from orthogonal. None may grow beyond 1, or the model would be indefinite.
    return matmul(_whitening(matmul(rows, rows.T)), rows)


def _gram(matrices: Array) -> Array:
    return matmul(matrices, matrices.mT).sum(0)


def _whitening(gram: Array) -> Array:
    """What makes rows with this Gram matrix orthonormal, or a little shorter."""
    shift = 4 * len(gram) ** 0.5 * float(jnp.finfo(gram.dtype).eps) * jnp.diagonal(gram).max()
    return solve_lower(jnp.linalg.cholesky(gram + shift * eye_like(gram)), eye_like(gram))
