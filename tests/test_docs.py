"""The manual builds, and each page's Python blocks run, in order, as a new user's script would."""

import re
import subprocess
import sys

import pytest

import jaxopt_rbo as rbo
from experiments.benchmarks import figures
from tests.pages import ROOT, code_of

PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if code_of(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    command = [sys.executable, "-c", code_of(page)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_manual_builds_strictly_with_its_formulae_and_every_export(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    mathematics = (tmp_path / "mathematics/index.html").read_text(encoding="utf-8")
    assert "<mfrac>" in mathematics
    assert not re.search(r"\\[a-zA-Z]+", mathematics)
    reference = (tmp_path / "api/index.html").read_text(encoding="utf-8")
    assert [name for name in rbo.__all__ if f'id="jaxopt_rbo.{name}"' not in reference] == []


def test_a_run_replaces_its_own_block_of_figures_and_nothing_else(tmp_path):
    page, other = tmp_path / "page.md", "<!-- figures: b --seed 1 -->\nkept\n<!-- end -->"
    page.write_text(f"Before\n<!-- figures: a -->\nstale\n<!-- end -->\n{other}", encoding="utf-8")
    for value in ("1", "2"):
        figures.publish("a", [("Title", [["|x|", "y"], [value, "µ"]])], "a machine", tmp_path)
    text = page.read_text(encoding="utf-8")
    assert figures.commands(tmp_path) == ["a", "b --seed 1"]
    assert text.startswith("Before\n")
    assert text.endswith(other)
    assert "stale" not in text
    assert "| \\|x\\| | y |\n| --- | --- |\n| 2 | µ |\n\n" in text
