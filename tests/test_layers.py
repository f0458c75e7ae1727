"""Imports point only down the table in ARCHITECTURE.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "jaxopt_rbo"


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_no_layer_imports_from_its_own_row_or_above():
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "ARCHITECTURE.md").read_text(encoding="utf-8"), re.M
    )
    depth = {name: k for k, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    faults = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        layers = {n[1] for n in imported(path.read_text(encoding="utf-8")) if n[0] == PACKAGE.name}
        faults += [(path.name, layer) for layer in layers - {own} if depth[layer] <= depth[own]]
    assert not faults
