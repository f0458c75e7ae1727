"""Labelled SPD matrices from an `.npz` file, split three ways."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

VOWELS = Path(__file__).parent / "data" / "japanese_vowels_spd.npz"

FORMAT = (
    "an .npz file with C (N x n x n SPD matrices) or pixels (N x views x n), y (N labels) and "
    "optionally is_test (N booleans)"
)
_MAX_PIXELS = 1024


class Samples(NamedTuple):
    matrices: NDArray
    labels: NDArray


class Splits(NamedTuple):
    train: Samples
    """The lower level fits the classifier to these."""
    validation: Samples
    """The upper level fits the network to these."""
    test: Samples


class Dataset(NamedTuple):
    samples: Samples
    classes: int
    is_test: NDArray | None

    def split(self, seed: int) -> Splits:
        """Halve each class's non-test samples at random. With no given test set, take thirds."""
        rng, labels = np.random.default_rng(seed), self.samples.labels
        part = np.full(len(labels), 2)
        available = np.ones(len(labels), bool) if self.is_test is None else ~self.is_test
        for label in range(self.classes):
            members = rng.permutation(np.flatnonzero(available & (labels == label)))
            part[members] = np.arange(len(members)) % (3 if self.is_test is None else 2)
        return Splits(*(Samples(*(a[part == k] for a in self.samples)) for k in range(3)))


def load(path: Path = VOWELS) -> Dataset:
    """Read and check a file. Labels may be any integers or strings."""
    with np.load(path) as file:
        arrays = dict(file)
    if "C" not in arrays and "pixels" in arrays:
        arrays["C"] = _covariances(arrays["pixels"])
    if missing := {"C", "y"} - arrays.keys():
        raise ValueError(f"it lacks {' and '.join(sorted(missing))}; it holds {sorted(arrays)}")
    matrices, count = _checked_matrices(arrays["C"]), len(arrays["C"])
    names = _column(arrays["y"], "y", count)
    if names.dtype.kind == "f" and not np.all(names == np.round(names)):
        raise ValueError("y must hold class labels, but has fractions or NaN")
    classes, labels = np.unique(names, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("y must hold at least two classes")

    is_test = _test_flags(arrays["is_test"], count) if "is_test" in arrays else None
    usable = np.bincount(labels if is_test is None else labels[~is_test], minlength=len(classes))
    if usable.min() < (needed := 3 if is_test is None else 2):
        raise ValueError(
            f"class {classes[usable.argmin()]} has {usable.min()} samples to train on, and each "
            f"class needs {needed}"
        )
    return Dataset(Samples(matrices, labels), len(classes), is_test)


def _covariances(views: NDArray) -> NDArray:
    """Each set's covariance, plus a thousandth of its trace on the diagonal."""
    if views.ndim != 3 or views.shape[1] < 2 or views.dtype.kind not in "fiu":
        raise ValueError(
            f"pixels must be N x views x n numbers, but is {views.shape} {views.dtype}"
        )
    if views.shape[2] > _MAX_PIXELS:
        raise ValueError(
            f"pixels has {views.shape[2]} for each view, and the limit is {_MAX_PIXELS}"
        )
    centred = views - views.mean(1, keepdims=True, dtype=np.float64)
    matrices = centred.mT @ centred / (views.shape[1] - 1)
    return matrices + 1e-3 * np.einsum("nii->n", matrices)[:, None, None] * np.eye(views.shape[2])


def _checked_matrices(given: NDArray) -> NDArray:
    if given.ndim != 3 or given.shape[1] != given.shape[2] or given.dtype.kind not in "fiu":
        raise ValueError(f"C must be N x n x n real numbers, but is {given.shape} {given.dtype}")
    matrices = given.astype(np.float64)

    def require(good: NDArray | np.bool_, fault: str) -> None:
        if not good.all():
            raise ValueError(f"C[{np.argmin(good)}] {fault}")

    require(np.isfinite(matrices).all((1, 2)), "holds NaN or infinity")
    # Singular matrices pass, up to float32 rounding: the network's ReEig layer lifts them.
    slack = 1e-5 * np.abs(matrices).max((1, 2))
    require(np.abs(matrices - matrices.mT).max((1, 2)) <= slack, "is not symmetric")
    require(np.linalg.eigvalsh(matrices)[:, 0] >= -slack, "has a negative eigenvalue")
    return _in_usual_units(matrices)


def _in_usual_units(matrices: NDArray) -> NDArray:
    """ReEig's threshold is absolute, so it would erase matrices in units such as volts squared."""
    typical = np.median(np.trace(matrices, axis1=1, axis2=2)) / matrices.shape[-1]
    if not typical > 0:
        raise ValueError("most matrices in C are zero")
    return matrices if 1e-2 <= typical <= 1e2 else matrices * (0.1 / typical)


def _column(given: NDArray, name: str, count: int) -> NDArray:
    if given.size != count:
        raise ValueError(f"{name} needs one entry for each of {count} matrices, not {given.shape}")
    return given.ravel()


def _test_flags(given: NDArray, count: int) -> NDArray:
    flags = _column(given, "is_test", count)
    if flags.dtype.kind not in "bfiu" or not np.isin(flags, (0, 1)).all() or not flags.any():
        raise ValueError("is_test must hold booleans, or 0 and 1, and mark at least one sample")
    return flags.astype(bool)
