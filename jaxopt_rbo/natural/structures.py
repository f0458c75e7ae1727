"""The patterns that a Gaussian's precision factor can have."""

import abc
import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_rbo.natural.groups.arrow import Arrow
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.groups.composite import Blocks, Tensor
from jaxopt_rbo.natural.groups.dense import Dense, Triangle
from jaxopt_rbo.natural.groups.toeplitz import Series

MAX_ENTRIES = 10**8
"""A step holds about ten copies of the factor, so this is 8 GB in float64."""

Indices = int | Sequence[int] | np.ndarray


class Structure(abc.ABC):
    """A pattern over the entries of a point, taken leaf by leaf and row by row."""

    @abc.abstractmethod
    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        """The identity matrix of this pattern."""

    def _check_memory(self, entries: int, size: int) -> None:
        if entries > MAX_ENTRIES:
            k = min(4, MAX_ENTRIES // (2 * size))
            raise ValueError(
                f"{self} on {size:,} unknowns would hold {entries:,} numbers, and the limit is "
                f"{MAX_ENTRIES:,}. Use rbo.natural.Heisenberg({k}, {k}), whose cost is linear, "
                "or structure=None."
            )


@dataclasses.dataclass(frozen=True)
class Full(Structure):
    """Any covariance."""

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        self._check_memory(size**2, size)
        return Dense(jnp.eye(size, dtype=dtype))


@dataclasses.dataclass(frozen=True)
class Triangular(Structure):
    """Any covariance, by an upper- or lower-triangular factor."""

    lower: bool = False

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        self._check_memory(size**2, size)
        return Triangle(jnp.eye(size, dtype=dtype), self.lower)


@dataclasses.dataclass(frozen=True)
class Diagonal(Structure):
    """Independent entries."""

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        return Arrow.of(size, np.zeros(0), np.zeros(0), dtype)


@dataclasses.dataclass(frozen=True)
class Heisenberg(Structure):
    """A diagonal, with dense rows for flat directions and dense columns for stiff ones.

    Args:
        head: the indices of the dense rows, or a count of the first entries.
        tail: the indices of the dense columns, or a count of the last entries. Counts larger than
            the point are cut to fit. The paper's lower form is `Heisenberg([-1], [0])`.
    """

    head: Indices
    tail: Indices

    def __post_init__(self) -> None:
        for name in ("head", "tail"):
            object.__setattr__(self, name, _as_indices(getattr(self, name), name))

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        head, tail = (_listed(indices, size) for indices in (self.head, self.tail))
        if len(np.union1d(head, tail)) < len(head) + len(tail):
            raise ValueError(f"{self} names an index twice, among {size} unknowns.")
        if isinstance(self.head, int):
            head = np.setdiff1d(np.arange(min(size, self.head + len(tail))), tail)[: self.head]
        if isinstance(self.tail, int):
            last = np.arange(max(size - self.tail - len(head), 0), size)
            tail = np.setdiff1d(last, head)[::-1][: self.tail][::-1]
        self._check_memory((len(head) + len(tail)) * size, size)
        return Arrow.of(size, head, tail, dtype)


@dataclasses.dataclass(frozen=True)
class Probed(Heisenberg):
    """`Heisenberg` with these counts, placed where the Hessian is flattest and stiffest.

    `structured_newton` and `infer` probe for that. All else places them as `Heisenberg` does.
    """

    head: int
    tail: int

    def __post_init__(self) -> None:
        for name in ("head", "tail"):
            object.__setattr__(self, name, _as_size(getattr(self, name), name, least=0))


@dataclasses.dataclass(frozen=True)
class Upper(Structure):
    """The first k rows dense: a covariance of rank k plus a diagonal, for flat directions."""

    k: int

    def __post_init__(self) -> None:
        _as_size(self.k, "k", least=0)

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        return Heisenberg(self.k, 0).identity(size, dtype)


@dataclasses.dataclass(frozen=True)
class Lower(Structure):
    """The first k columns dense: a precision of rank k plus a diagonal, for stiff directions."""

    k: int

    def __post_init__(self) -> None:
        _as_size(self.k, "k", least=0)

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        return Heisenberg(0, range(min(self.k, size))).identity(size, dtype)


@dataclasses.dataclass(frozen=True)
class BlockDiagonal(Structure):
    """Dense blocks of these sizes; or of one size, with a smaller last block if need be."""

    sizes: Indices

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", _as_indices(self.sizes, "sizes"))
        for size in np.atleast_1d(self.sizes):
            _as_size(size, "A block's size")

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        if isinstance(self.sizes, int):
            count, rest = divmod(size, self.sizes)
            runs = [run for run in ((count, self.sizes), (1, rest)) if min(run)]
        elif sum(self.sizes) == size:
            runs = [(len(list(same)), n) for n, same in itertools.groupby(self.sizes)]
        else:
            raise ValueError(f"The sizes of {self} must add up to the {size} unknowns.")
        self._check_memory(sum(count * n**2 for count, n in runs), size)
        stacks = (jnp.tile(jnp.eye(n, dtype=dtype), (count, 1, 1)) for count, n in runs)
        return Blocks(tuple(map(Dense, stacks)))


@dataclasses.dataclass(frozen=True)
class Toeplitz(Structure):
    """An upper-triangular factor with constant diagonals, for a stationary sequence."""

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        return Series(jnp.zeros(size, dtype)).identity()


@dataclasses.dataclass(frozen=True)
class Kronecker(Structure):
    """For a point that is a matrix of this shape: one structure for its rows, one for columns."""

    rows: Structure
    columns: Structure
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        check_structure(self.rows, "rows")
        check_structure(self.columns, "columns")
        if np.shape(self.shape) != (2,):
            raise ValueError(f"shape must be a pair (rows, columns), got {self.shape!r}.")
        object.__setattr__(self, "shape", tuple(_as_size(n, "shape") for n in self.shape))

    def identity(self, size: int, dtype: DTypeLike) -> Factor:
        m, n = self.shape
        if m * n != size:
            raise ValueError(f"A Kronecker structure of shape {m, n} cannot cover {size} unknowns.")
        return Tensor((self.rows.identity(m, dtype), self.columns.identity(n, dtype)))


def automatic(size: int, dense_up_to: int, k: int) -> Structure:
    """Dense while that is cheap; beyond, both a head and a tail."""
    k = min(k, MAX_ENTRIES // (2 * size))
    return Full() if size <= dense_up_to else Probed(k, k)


def check_structure(structure: Any, name: str = "structure", *, optional: bool = False) -> None:
    if not (isinstance(structure, Structure) or (optional and structure is None)):
        raise TypeError(
            f"{name} must be an instance, such as rbo.natural.Full() or rbo.natural.Lower(4); "
            f"got {structure!r}."
        )


def _as_size(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def _as_indices(value: Any, name: str) -> int | tuple[int, ...]:
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if not np.ndim(value):
        return _as_size(value, name, least=0)
    if np.ndim(value) > 1 or (len(value) and np.asarray(value).dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a count or a list of whole numbers, got {value!r}.")
    return tuple(map(operator.index, value))


def _listed(indices: Indices, size: int) -> np.ndarray:
    """The indices that were given one by one."""
    array = np.array(() if isinstance(indices, int) else indices, int)
    if np.any((array >= size) | (array < -size)):
        raise ValueError(f"The indices {indices} do not all lie among the {size} unknowns.")
    return array % size
