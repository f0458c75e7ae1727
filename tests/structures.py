"""One instance of every structure on six unknowns, with a basis of its steps."""

import numpy as np
import pytest
import scipy.linalg

from jaxopt_rbo import natural

P = 6
ROWS, COLUMNS = np.indices((P, P))


def basis_of(pattern):
    """The free parameters of M: one for each one-sided entry or symmetric pair."""
    units = []
    for i, j in zip(*np.nonzero(pattern), strict=True):
        if not (pattern[j, i] and j < i):
            unit = np.zeros(pattern.shape)
            unit[i, j], unit[j, i] = 1, pattern[j, i]
            units.append(unit)
    return np.array(units)


def arrow(head, tail, size=P):
    rows, columns = np.indices((size, size))
    return basis_of(np.isin(rows, head) | np.isin(columns, tail) | (rows == columns))


def blocks(*sizes):
    return basis_of(scipy.linalg.block_diag(*(np.ones((n, n)) for n in sizes)) > 0)


def toeplitz(size):
    return np.array([np.eye(size, k=k) for k in range(size)])


def kronecker(left, right):
    m, n = left.shape[1], right.shape[1]
    return np.array([np.kron(a, np.eye(n)) for a in left] + [np.kron(np.eye(m), b) for b in right])


CASES = {
    "full": (natural.Full(), blocks(P)),
    "diagonal": (natural.Diagonal(), arrow([], [])),
    "upper": (natural.Upper(2), arrow([0, 1], [])),
    "lower": (natural.Lower(2), arrow([], [0, 1])),
    "heisenberg": (natural.Heisenberg(1, 2), arrow([0], [4, 5])),
    "index sets": (natural.Heisenberg({3, -1}, [2, 0]), arrow([3, 5], [0, 2])),
    "no middle": (natural.Heisenberg(4, 9), arrow([0, 1, 2, 3], [4, 5])),
    "triangular": (natural.Triangular(), basis_of(ROWS <= COLUMNS)),
    "lower triangular": (natural.Triangular(lower=True), basis_of(ROWS >= COLUMNS)),
    "blocks": (natural.BlockDiagonal([1, 1, 4]), blocks(1, 1, 4)),
    "blocks of a size": (natural.BlockDiagonal(4), blocks(4, 2)),
    "toeplitz": (natural.Toeplitz(), toeplitz(P)),
    "kronecker": (
        natural.Kronecker(natural.Full(), natural.Lower(1), (2, 3)),
        kronecker(blocks(2), arrow([], [0], 3)),
    ),
    "kronecker of toeplitz": (
        natural.Kronecker(natural.Toeplitz(), natural.Diagonal(), (3, 2)),
        kronecker(toeplitz(3), arrow([], [], 2)),
    ),
}


def in_alternate_dtypes(first):
    """Two tests that begin with different dtypes take every structure through both."""
    dtypes = sorted([np.float32, np.float64], key=lambda dtype: dtype is not first)
    pairs = [(name, dtypes[k % 2]) for k, name in enumerate(CASES)]
    return pytest.mark.parametrize(("name", "dtype"), pairs)
