"""Figures of runs and sweeps. They need matplotlib: `pip install 'jaxopt_rbo[plots]'`.

Each draws on `ax`, or on a new figure, and returns the axes.
"""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_rbo.extras import import_extra
from jaxopt_rbo.loop.inputs import as_args, check_choice
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.sweeps.result import Score, Sweep

_REPEATS, _DASHES = ("seed", "key"), ("-", "--", ":", "-.")


def convergence(
    runs: Solution | Sweep | Mapping[str, Solution],
    field: str | Callable[[Any], ArrayLike] = "value",
    *,
    against: str = "steps",
    over: str | Sequence[str] | None = None,
    floor: float = 0.0,
    ax: Any = None,
) -> Any:
    """Curves from `history=True`: the median of repeated runs, in a band from least to greatest.

    Args:
        runs: a solution, a dict of them by label, or a sweep whose results hold one. The lanes of a
            batched solution are repeats.
        field: "value", "grad_norm", or "aux" if that is a number. Or a function that takes
            a result to curves of your own, with steps along the last axis.
        against: "steps", or "calls" for the sum of the oracle counts.
        over: a sweep's axes that are repeats, besides any named seed or key. Each setting of the
            other axes gets a curve.
        floor: is subtracted first, to show the gap to a known minimum.
        ax: where to draw.
    """
    check_choice(against, "against", ("steps", "calls"))
    ax, medians = _axes(ax), []
    for label, result in _curves(runs, over).items():
        x, rows = _rows(result, field, against)
        low, middle, high = _spread(rows - floor, 0)
        dashes = _DASHES[len(ax.lines) // 10 % len(_DASHES)]
        (line,) = ax.plot(x, middle, dashes, label=_literal(label))
        if len(rows) > 1:
            ax.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        medians.append(middle)
    least, _, greatest = _spread(np.concatenate(medians), 0)
    ax.set_yscale("log" if greatest > 0 and (least >= 0 or floor) else "linear")
    # A run that diverged must not flatten the others.
    first = _spread(np.array([curve[0] for curve in medians]), 0)[2]
    if greatest > 1e4 * first > 0:
        ax.set_ylim(least / 3 if least > 0 else None, 100 * first)
    name = field.replace("_", " ") if isinstance(field, str) else "curve"
    ax.set_xlabel("oracle calls" if against == "calls" else "step")
    ax.set_ylabel(name + (f" - {floor:g}" if floor else ""))
    return _with_legend(ax)


def _rows(result: Any, field: Any, against: str) -> tuple[np.ndarray, np.ndarray]:
    """The abscissae, and a row for each repeat."""
    if callable(field):
        curves = np.asarray(field(result), float)
        return np.arange(curves.shape[-1]), curves.reshape(-1, curves.shape[-1])
    check_choice(field, "field", ("value", "grad_norm", "aux"))
    if len(solutions := Sweep(result, {}).solutions) != 1:
        raise TypeError("Each run must hold one solution, or field must be a function of it.")
    if (history := solutions[0].history) is None:
        raise ValueError("The runs have no history. Pass history=True to the call.")
    length, shown = history.value.shape[-1], int(np.max(solutions[0].steps)) + 1
    rows = np.asarray(getattr(history, field), float).reshape(-1, length)[:, :shown]
    if against == "steps":
        return np.arange(rows.shape[1]), rows
    calls = [getattr(history.counts, n) for n in history.counts._fields if n != "non_finite"]
    return np.median(np.sum(calls, 0).reshape(-1, length)[:, :shown], 0), rows


def robustness(
    grid: Sweep, x: str | None = None, y: str | None = None, *, by: Score = None, ax: Any = None
) -> Any:
    """A map of a score over one or two axes. Each cell is the median over all other axes.

    Lanes that have failed, or have no finite score, are left out, and counted in their cell.

    Args:
        grid: the sweep.
        x: the axis along the bottom; by default the first of numbers that is not a seed or a key.
        y: the axis up the side; by default the next that is not a seed or a key.
        by: the score, as for `Sweep.scores`.
        ax: where to draw.
    """
    if not isinstance(grid, Sweep):
        raise TypeError(f"grid must be the result of rbo.sweep, got {type(grid).__name__}.")
    labels, names = grid.labels, list(grid.labels)
    settings = sorted(names, key=lambda n: (n.startswith(_REPEATS), labels[n].dtype.kind != "f"))
    x = x or next(name for name in settings if name != y)
    y = y or next((n for n in settings if n != x and not n.startswith(_REPEATS)), None)
    shown = [x] if y is None else [y, x]
    for name in shown:
        check_choice(name, "An axis", tuple(names))

    def cells(array: np.ndarray) -> np.ndarray:
        array = np.moveaxis(array, [names.index(name) for name in shown], range(len(shown)))
        return array.reshape(1 if y is None else len(labels[y]), len(labels[x]), -1)

    scores = cells(grid.scores(by))
    failed = cells(grid.failed) | ~np.isfinite(scores)
    medians, ax = _spread(np.where(failed, np.nan, scores), -1)[1], _axes(ax)
    low, _, high = np.nan_to_num(_spread(medians.ravel(), 0))
    ax.set_facecolor("0.9")
    scale = "log" if low > 0 and high > 100 * low else "linear"
    image = ax.imshow(medians, origin="lower", aspect="auto", norm=scale, vmin=low, vmax=high)
    ax.figure.colorbar(image, ax=ax, label=_literal(by) if isinstance(by, str) else None)
    for (row, column), count in np.ndenumerate(failed.sum(-1)):
        if count:
            text = f"{count}/{failed.shape[-1]}\nfailed" if medians.shape[1] <= 12 else "x"
            box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
            ax.text(column, row, text, ha="center", va="center", c="firebrick", size=8, bbox=box)
    for side, axis in ((ax.xaxis, x), (ax.yaxis, y)):
        texts = [] if axis is None else list(map(_text, labels[axis]))
        every = len(texts) // 12 + 1
        side.set_ticks(range(0, len(texts), every), map(_literal, texts[::every]))
        side.set_label_text(axis or "")
    ax.grid(False)
    return ax


def path(
    fn: Callable[..., Any],
    points: ArrayLike | Mapping[str, ArrayLike],
    args: Any = (),
    *,
    window: Sequence[float] | None = None,
    ax: Any = None,
) -> Any:
    """Paths over the contours of a function of two variables. A dot marks the end of each.

    Args:
        fn: `fn(x, *args)`, for an x of shape (2,).
        points: an array of shape (n, 2), or a dict of them by label. To record a run's iterates,
            return x as its aux and take `sol.history.aux`.
        args: passed on to `fn`.
        window: left, right, bottom and top; by default a margin around the paths.
        ax: where to draw.
    """
    named = points if isinstance(points, Mapping) else {"": points}
    paths = {label: np.asarray(rows, float) for label, rows in named.items()}
    if any(rows.ndim != 2 or rows.shape[1] != 2 for rows in paths.values()):
        raise ValueError(f"points must have shape (n, 2), got {[p.shape for p in paths.values()]}.")
    if window is None:
        low, _, high = _spread(np.concatenate(list(paths.values())), 0)
        margin = 0.15 * (high - low) + 0.05 * (np.max(high - low) or 1)
        window = np.stack([low - margin, high + margin], 1).ravel().tolist()
    x, y = np.meshgrid(
        np.linspace(window[0], window[1], 150), np.linspace(window[2], window[3], 150)
    )

    def height(point: jax.Array) -> jax.Array:
        return jnp.reshape(jax.tree.leaves(fn(point, *as_args(args)))[0], ())

    heights = jax.lax.map(height, jnp.stack([x.ravel(), y.ravel()], 1), batch_size=150)
    heights, ax = np.ma.masked_invalid(np.reshape(heights, x.shape)), _axes(ax)
    levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.05, 0.98, 14) ** 2))
    ax.contour(x, y, heights, levels, colors="0.75", linewidths=0.6, linestyles="solid")
    for label, rows in paths.items():
        ax.plot(*rows.T, "-o", markevery=[-1], linewidth=1.2, label=_literal(label))
    ax.set(xlim=window[:2], ylim=window[2:])
    ax.grid(False)
    return _with_legend(ax)


def _curves(runs: Any, over: str | Sequence[str] | None) -> Mapping[str, Any]:
    if not isinstance(runs, Sweep):
        return runs if isinstance(runs, Mapping) else {"": runs}
    repeats = [over] if isinstance(over, str) else list(over or ())
    for name in repeats:
        check_choice(name, "over", tuple(runs.labels))
    repeats += [name for name in runs.labels if name.startswith(_REPEATS)]
    names, curves = [name for name in runs.labels if name not in repeats], {}
    for point in itertools.product(*(runs.labels[name] for name in names)):
        setting = dict(zip(names, point, strict=True))
        texts = (v if isinstance(v, str) else f"{name} = {_text(v)}" for name, v in setting.items())
        curves[", ".join(texts)] = runs.select(**setting).results
    return curves


def _spread(values: np.ndarray, axis: int) -> np.ndarray:
    """The least, the median and the greatest of the finite values; NaN where there are none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanquantile(np.where(np.isfinite(values), values, np.nan), [0, 0.5, 1], axis)


def _text(label: Any) -> str:
    return f"{label:.3g}" if isinstance(label, float | np.floating) else str(label)


def _literal(label: Any) -> str:
    """Matplotlib reads dollar signs as mathematics, and hides what starts with an underscore."""
    text = str(label).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]


def _with_legend(ax: Any) -> Any:
    if ax.get_legend_handles_labels()[1]:
        ax.legend(framealpha=0.7, edgecolor="none", fontsize="small")
    return ax
