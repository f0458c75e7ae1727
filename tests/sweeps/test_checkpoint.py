import json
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


@pytest.mark.parametrize("make", [rbo.lbfgs, rbo.structured_nes, rbo.zo_slgh])
def test_a_solvers_state_is_plain_arrays_that_save_and_restore(make, tmp_path):
    def step(x, state):
        move, state = make().update(None, state, x, value_fn=quartic)
        return x + move, state

    start = jnp.arange(3.0), make().init(jnp.arange(3.0))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", middle := step(*start))
    restored = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", start)
    assert_array_equal(step(*restored)[0], step(*middle)[0])
    assert not np.array_equal(step(*restored)[0], step(middle[0], start[1])[0])


def quartic(x):
    return jnp.sum((x - 5) ** 4)
