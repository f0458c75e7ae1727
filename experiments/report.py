"""Tables, figures and timing, as every experiment uses them."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
