"""Installed into an empty environment, far from the checkout, the README's example runs."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.pages import ROOT, code_of

pytestmark = pytest.mark.slow


def run(*command, cwd, check=True):
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=settings, capture_output=True, text=True, check=False
    )
    assert (result.returncode == 0) == check, result.stderr
    return result


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=source)
    return str(*source.glob("*.whl"))


def as_repository(source):
    identity = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy of the working tree"]):
        run("git", *identity, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_repository])
def test_the_runtime_dependencies_suffice(package, tmp_path):
    source, python = tmp_path / "source", tmp_path / "env/bin/python"
    shutil.copytree(
        ROOT / "jaxopt_rbo", source / "jaxopt_rbo", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(tmp_path / "env", symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        package(source),
        cwd=tmp_path,
    )

    status, value = run(python, "-c", code_of(ROOT / "README.md"), cwd=tmp_path).stdout.split()
    assert status == "CONVERGED"
    assert float(value) == pytest.approx(0.01, rel=0.3)
    calls = {"plots": "plot.convergence({})", "progress": "minimize(abs, 1.0, progress=True)"}
    for extra, call in calls.items():
        failed = run(
            python, "-c", f"import jaxopt_rbo as rbo; rbo.{call}", cwd=tmp_path, check=False
        )
        assert f"pip install 'jaxopt_rbo[{extra}]'" in failed.stderr
    shutil.rmtree(tmp_path / "env")
