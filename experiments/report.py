"""Tables, figures and timing, as every experiment uses them."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Scores = Mapping[str, Sequence[Any]]
Table = tuple[str, list[list[str]]]

PRINTED: list[Table] = []
"""This process's tables, for `make bench` to write into the manual."""


def parser_for(description: str | None, figure: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    default = Path("results") / figure
    parser.add_argument("--figure", type=Path, default=default, help="where to save the figure")
    return parser


def options_for(
    description: str | None, name: str, argv: Sequence[str] | None
) -> argparse.Namespace:
    """The options of an experiment that has only a seed and a figure."""
    parser = parser_for(description, f"{name}.png")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the start")
    return parser.parse_args(argv)


def seeds_for(description: str | None, name: str, argv: Sequence[str] | None) -> argparse.Namespace:
    """The options of an application that has only a number of seeds and a figure."""
    return seeded_parser(description, name).parse_args(argv)


def seeded_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = parser_for(description, f"{name}.png")
    parser.add_argument("--seeds", type=count, default=3, help="each draws the data and the start")
    return parser


def count(text: str) -> int:
    """A positive integer argument."""
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def rate(text: str) -> float:
    """A positive step-size argument."""
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive and finite, got {value}")
    return value


def timed[Result](run: Callable[[], Result]) -> tuple[Result, float]:
    """The result and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    PRINTED.append((title, cells))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{title}")
    for row in cells:
        print("  " + "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)).rstrip())


def print_scores(title: str, scores: Scores) -> dict[str, float]:
    """Print each method's score for each seed, and return the means."""
    means = {name: float(np.mean(np.array(values))) for name, values in scores.items()}
    rows = [
        [name, f"{means[name]:.3f}", " ".join(f"{value:.3f}" for value in values)]
        for name, values in scores.items()
    ]
    print_table(title, ["method", "mean", "by seed"], rows)
    return means


def dots(panel: Axes, scores: Scores, label: str) -> None:
    """A row for each method, with a dot for each seed and a mark at their mean."""
    for row, values in enumerate(map(np.array, scores.values())):
        panel.plot(values, np.full(len(values), row), "o", color="C0", alpha=0.5)
        panel.plot(values.mean(), row, "|", color="black", markersize=18)
    panel.set_yticks(range(len(scores)), list(scores))
    panel.set(xlabel=label, ylim=(len(scores) - 0.5, -0.5))


def picture(panel: Axes, image: np.ndarray) -> None:
    panel.imshow(image, cmap="gray", interpolation="nearest")
    panel.set_axis_off()


def panels(columns: int, rows: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(5.5 * columns, 4 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, k + 1) for k in range(rows * columns)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    print(f"\nSaved {path}")
