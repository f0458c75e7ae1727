"""Each example runs as a user would run it, and the last figure that it prints is good."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BOUNDS = {
    "pca": (0, 2e-2),
    "karcher_layer": (0, 0.08),
    "weighted_lasso": (0.4, 0.49),
    "matrix_completion": (0, 2e-2),
    "rotation_sync": (0, 3),
    "phase_sync": (0, 4),
    "pose_graph": (0, 0.2),
    "large_completion": (0, 1e-3),
    "hyperbolic_embedding": (0, 0.08),
    "orthogonal_network": (0.98, 1),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_example(name):
    command = [sys.executable, "-m", f"examples.{name}"]
    result = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    low, high = BOUNDS[name]
    assert low <= float(result.stdout.split()[-1]) <= high
