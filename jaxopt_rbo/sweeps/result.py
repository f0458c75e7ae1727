"""What a sweep returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.programs.descriptions import is_key
from jaxopt_rbo.sweeps.axes import Axis

Score = str | Callable[[PyTree], Any] | None

_USABLE = [Status.CONVERGED, Status.MAX_STEPS, Status.BUDGET_SPENT, Status.PRECISION_LIMIT]


class Lane(NamedTuple):
    settings: dict[str, Any]
    result: PyTree


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The results of a grid.

    Attributes:
        results: the function's pytree, with a leading axis on every array for each keyword.
    """

    results: PyTree
    _axes: dict[str, Axis]

    @property
    def axes(self) -> dict[str, Any]:
        """Each keyword's values, in the order of the results' axes."""
        return {name: axis.values for name, axis in self._axes.items()}

    @property
    def labels(self) -> dict[str, np.ndarray]:
        """For each axis, a number or a name for each value; its position if it has neither."""
        return {name: axis.labels for name, axis in self._axes.items()}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels.values()))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(labels)}" for name, labels in self.labels.items())
        return f"Sweep({sizes}) with the columns {', '.join(self._scalars()) or '(none)'}"

    def select(self, **labels: Any) -> Sweep:
        """The part with these values, or labels, and without their axes."""
        if unknown := labels.keys() - self._axes.keys():
            raise ValueError(
                f"There is no axis {', '.join(unknown)}; there are {list(self._axes)}."
            )
        index = tuple(
            _position(name, axis, labels[name]) if name in labels else slice(None)
            for name, axis in self._axes.items()
        )
        return Sweep(self._at(index), {n: a for n, a in self._axes.items() if n not in labels})

    def _at(self, index: tuple[Any, ...]) -> PyTree:
        return jax.tree.map(lambda a: a[index] if eqx.is_array(a) else a, self.results)

    @property
    def solutions(self) -> list[Solution]:
        """Those that the results hold."""
        leaves = jax.tree.leaves(self.results, is_leaf=lambda node: isinstance(node, Solution))
        return [leaf for leaf in leaves if isinstance(leaf, Solution)]

    @property
    def failed(self) -> np.ndarray:
        """The lanes in which a solution met a fault, rather than a limit of steps or precision."""
        faults = [~np.isin(solution.status_code, _USABLE) for solution in self.solutions]
        return np.any([np.zeros(self.shape, bool), *faults], 0)

    def scores(self, by: Score = None) -> np.ndarray:
        """A number for each lane.

        Args:
            by: a column's name, or a function of `results`. The default is a solution's `value`,
                or the only column.
        """
        scalars = self._scalars()
        if callable(by):
            scores = by(self.results)
        elif by in scalars:
            scores = scalars[by]
        elif by is None and len(self.solutions) == 1:
            scores = self.solutions[0].value
        elif by is None and len(scalars) == 1:
            (scores,) = scalars.values()
        else:
            raise ValueError(f"by must be a function of the results, or one of {list(scalars)}.")
        if np.shape(scores) != self.shape:
            raise ValueError(
                f"by must give an array of shape {self.shape}, not {np.shape(scores)}."
            )
        return np.asarray(scores, float)

    def best(self, by: Score = None, *, maximize: bool | None = None) -> Lane:
        """The lane of least score among those that have not `failed` and are finite.

        Args:
            by: as for `scores`.
            maximize: take the greatest instead; the default for the ELBO of `rbo.infer`.
        """
        if maximize is None:
            maximize = by in (None, "value") and any(
                s.distribution is not None for s in self.solutions
            )
        scores = self.scores(by)
        usable = np.isfinite(scores) & ~self.failed
        if not usable.any():
            raise ValueError("Every lane has failed, or has a score that is not finite.")
        flat = np.where(usable, -scores if maximize else scores, np.inf).argmin()
        index = tuple(map(int, np.unravel_index(flat, self.shape)))
        pairs = zip(self._axes.items(), index, strict=True)
        return Lane({name: axis.at(k) for (name, axis), k in pairs}, self._at(index))

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each lane, for `pandas.DataFrame`: its labels and its result's scalars."""
        labels = zip(self.labels, np.meshgrid(*self.labels.values(), indexing="ij"), strict=True)
        columns = {name: column.ravel() for name, column in labels}
        for name, column in self._scalars().items():
            columns[f"result.{name}" if name in columns else name] = column.ravel()
        return columns

    def _scalars(self) -> dict[str, np.ndarray]:
        columns = {}
        for path, leaf in jax.tree.leaves_with_path(self.results):
            if not eqx.is_array(leaf) or is_key(leaf) or leaf.shape != self.shape:
                continue
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "result"
            if self.solutions and name.endswith("status_code"):
                name, leaf = name.removesuffix("_code"), np.array([s.name for s in Status])[leaf]
            columns[name] = np.asarray(leaf)
        return columns


def _position(name: str, axis: Axis, wanted: Any) -> int:
    labels = axis.labels
    if labels.dtype.kind == "U":
        matches = labels == str(wanted)
    elif eqx.is_array_like(wanted) and not is_key(wanted) and not np.ndim(wanted):
        # A number as a figure prints it, to three digits, must find its value.
        gaps, slack = np.abs(labels - float(wanted)), 5e-3 * (labels.dtype.kind == "f")
        matches = (gaps == gaps.min()) & (gaps <= slack * abs(float(wanted)))
    else:
        matches = np.zeros(0, bool)
    if matches.any():
        return int(matches.argmax())
    for position in range(len(labels)):
        if (value := axis.at(position)) is wanted or eqx.tree_equal(value, wanted):
            return position
    raise ValueError(f"The axis {name} has no value {wanted!r}. Give one of {labels}.")
