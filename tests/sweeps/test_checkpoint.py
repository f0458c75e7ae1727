import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from jaxopt_rbo.sweeps import storage

SLOW = """
import sys, time, jax, jaxopt_rbo as rbo

def note(a):
    print(int(a), flush=True)
    time.sleep(0.05)

def run(a):
    jax.debug.callback(note, a)
    return rbo.minimize(lambda x: (x - a) ** 2, 0.0)

grid = rbo.sweep(run, a=range(60), checkpoint=sys.argv[1])
assert grid.results.converged.all() and abs(grid.results.x - grid.axes["a"]).max() < 1e-4
"""


def sweep(directory, data=(1.0, 2.0), values=(1, 2, 3), fn=jnp.sin):
    def run(a, sign):
        value = fn(a * jnp.asarray(np.array(data))) * (1 if sign == "+" else -1)
        return {"value": value, "coarse": jnp.bfloat16(a), "key": jax.random.key(a)}

    return rbo.sweep(run, a=values, sign=["+", "-"], checkpoint=directory)


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_killed_sweep_continues_with_the_missing_lanes(tmp_path):
    command = [sys.executable, "-c", SLOW, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        while first.poll() is None and not list(tmp_path.glob("lanes-*")):
            time.sleep(0.01)
        first.kill()
    kept = {int(lane) for path in tmp_path.glob("lanes-*") for lane in np.load(path)["lanes"]}
    assert 0 < len(kept) < 60
    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(second.stdout.splitlines()) == 60 - len(kept)


def test_finished_lanes_are_read_back_whole(tmp_path):
    first, files = sweep(tmp_path).results, contents(tmp_path)
    (tmp_path / ".left-by-a-kill.partial").write_bytes(b"PK")
    assert eqx.tree_equal(sweep(tmp_path).results, first)
    assert contents(tmp_path).keys() == {*files, ".left-by-a-kill.partial"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": (1.0, 2.5)}, "other data"),
        ({"fn": jnp.cos}, "another function"),
        ({"values": (1, 2, 4)}, "another grid"),
    ],
)
def test_another_sweep_is_refused_and_nothing_is_overwritten(change, cause, tmp_path):
    sweep(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=cause):
        sweep(tmp_path, **change)
    assert contents(tmp_path) == before


def test_a_damaged_file_is_named(tmp_path):
    sweep(tmp_path)
    path = next(tmp_path.glob("lanes-*"))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        sweep(tmp_path)


def test_a_directory_of_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ValueError, match="holds other files"):
        sweep(tmp_path)


def test_format_1_from_other_software_continues_only_if_its_lanes_repeat(tmp_path):
    for path in (Path(__file__).parent / "format_1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 1
    with pytest.raises(ValueError, match="come out differently"):
        sweep(tmp_path, fn=jnp.cos)
    results = sweep(tmp_path).results
    assert_allclose(results["value"][:, 1], -np.sin(np.outer([1, 2, 3], [1, 2])))
    assert_array_equal(results["coarse"][:, 0].astype(float), [1, 2, 3])


ROWS = np.arange(100.0)


def by_row(directory, rows=ROWS):
    return rbo.sweep(lambda k: jnp.asarray(rows)[k] ** 2, k=range(100), checkpoint=directory)


def with_changed_rows():
    """None of them is one of eight evenly spaced lanes."""
    return np.where((ROWS > 0) & (ROWS < 14), -1.0, ROWS)


def test_after_an_upgrade_a_sweep_resumes_unless_its_data_has_changed(tmp_path, monkeypatch):
    by_row(tmp_path)
    monkeypatch.setattr(storage, "_libraries", lambda: "another release")
    with pytest.raises(ValueError, match="belongs to a sweep of other data"):
        by_row(tmp_path, with_changed_rows())
    next(tmp_path.glob("lanes-*")).unlink()
    assert_array_equal(by_row(tmp_path).results, ROWS**2)


def test_format_1_lets_no_changed_row_through_and_gains_its_missing_lanes(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1_rows", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="its data or a solver has changed"):
        by_row(tmp_path, with_changed_rows())
    for _ in range(2):
        assert_array_equal(by_row(tmp_path).results, ROWS**2)


def test_lanes_of_another_sweep_are_refused(tmp_path):
    by_row(tmp_path / "ours")
    by_row(tmp_path / "theirs", -ROWS)
    shutil.copy(next((tmp_path / "theirs").glob("lanes-*")), tmp_path / "ours" / "lanes-x.npz")
    with pytest.raises(ValueError, match=r"lanes-x\.npz belongs to another sweep"):
        by_row(tmp_path / "ours")


def test_a_truncated_manifest_and_a_url_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        by_row("gs://bucket/run")
    by_row(tmp_path)
    (tmp_path / "manifest.json").write_text((tmp_path / "manifest.json").read_text()[:50])
    with pytest.raises(ValueError, match="has a damaged manifest"):
        by_row(tmp_path)
