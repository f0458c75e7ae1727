import jax
import numpy as np
import pytest

import jaxopt_rbo as rbo
from experiments.benchmarks.timings import ours
from experiments.benchmarks.timings.interfaces import Program
from experiments.benchmarks.timings.problems import PROBLEMS
from tests.solvers import EXPORTED


def test_every_solver_and_manifold_is_a_subject():
    subjects = {
        side.name.split(".")[-1]
        for name, sized in PROBLEMS.items()
        for side in ours.subjects(name, sized(False), 1)
    }
    exports = {name: getattr(rbo, name) for name in rbo.__all__}
    manifolds = {
        name
        for name, kind in exports.items()
        if isinstance(kind, type)
        and issubclass(kind, rbo.Manifold)
        and not name.endswith("Manifold")
    }
    assert manifolds | {name.split(".")[-1] for name in EXPORTED} <= subjects


@pytest.mark.slow
def test_the_steps_found_are_the_fewest_that_reach_the_accuracy():
    problem = PROBLEMS["Sphere"](False)
    instance = jax.device_get(problem.make(5, np.random.default_rng(0)))
    (side,) = ours.subjects("Sphere", problem, 5)
    program = Program(side, "jit", problem, [instance])
    steps = program.time(1e-3).steps
    errors = [problem.error(program.run(k, program.zero)[0], instance) for k in (steps, steps - 2)]
    assert errors[0] <= 1e-3 < errors[1]
