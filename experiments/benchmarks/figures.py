"""The blocks of the manual that hold measured figures. Each names the run that fills it."""

import re
from collections.abc import Sequence
from pathlib import Path

from experiments.report import Table

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"<!-- figures: (.+?) -->\n.*?<!-- end -->", re.DOTALL)


def commands(docs: Path = DOCS) -> list[str]:
    """A benchmark's name, or an experiment's with its options, for each block."""
    pages = sorted(docs.glob("*.md"))
    return [name for page in pages for name in _BLOCK.findall(page.read_text(encoding="utf-8"))]


def publish(command: str, tables: Sequence[Table], machine: str, docs: Path = DOCS) -> None:
    parts = [f"<!-- figures: {command} -->", *map(_markdown, tables), f"<small>{machine}</small>"]
    block = "\n\n".join([*parts, "<!-- end -->"])
    for page in docs.glob("*.md"):
        old = page.read_text(encoding="utf-8")
        if (
            new := _BLOCK.sub(lambda found: block if found[1] == command else found[0], old)
        ) != old:
            page.write_text(new, encoding="utf-8")


def _markdown(table: Table) -> str:
    title, (header, *rows) = table
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    lines.insert(1, " | ".join(["---"] * len(header)))
    return f"**{title.replace(chr(10), ' ')}**\n\n" + "\n".join(f"| {line} |" for line in lines)
