import subprocess
import sys

import pytest

import jaxopt_rbo as rbo
from experiments.benchmarks import geometry
from experiments.benchmarks.timings import peers, sides
from experiments.benchmarks.timings.interfaces import Program
from experiments.benchmarks.timings.jobs import JOBS, TINY
from experiments.benchmarks.timings.manifold_jobs import manifold_jobs
from tests.pages import ROOT


def test_every_manifold_has_a_job():
    timed = {type(job.manifold or rbo.Euclidean()) for job in (JOBS | manifold_jobs()).values()}
    cases = geometry.completion(1, 20, 300), geometry.phases(10), geometry.poses(30)
    timed |= {type(case.manifold) for case in cases}
    exports = {name: getattr(rbo, name) for name in rbo.__all__ if not name.endswith("Manifold")}
    kinds = {kind for kind in exports.values() if isinstance(kind, type)}
    assert timed == {kind for kind in kinds if issubclass(kind, rbo.Manifold)}


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [True, False])
def test_the_steps_found_are_the_fewest_that_reach_the_accuracy(is_ours):
    problem = TINY["Rayleigh"]
    instance = problem.instance(False, 0)
    side = sides.ours(problem) if is_ours else next(peers.candidates(problem, 1e-6))
    program = Program(side, "jit", problem, [instance], "float64")
    steps = program.time(1e-6).steps
    errors = [problem.error(program.run(k, program.zero)[0], instance) for k in (steps, steps - 2)]
    assert errors[0] <= 1e-6 < errors[1]


@pytest.mark.slow
def test_a_device_check_that_runs_out_of_time_fails_and_says_so(tmp_path):
    output = tmp_path / "check.md"
    options = ["--seconds", "2", "--output", output]
    command = [sys.executable, "-m", "experiments.benchmarks.device_check", *options]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, check=False).returncode == 1
    assert output.read_text(encoding="utf-8").count("STOPPED") == 2
