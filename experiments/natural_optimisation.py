"""`structured_newton` beside L-BFGS on seven problems, and the Wishart step on metric nearness."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import landscapes, report
from jaxopt_rbo.natural import Heisenberg, Lower, Structure

STEPS, GAP = 3000, 1e-10


class Problem(NamedTuple):
    fn: Callable[..., Array]
    start: np.ndarray
    args: tuple[Any, ...]
    structure: Structure
    """A small one that suits it."""


def problems(seed: int, size: int = 200) -> dict[str, Problem]:
    rng, corners = np.random.default_rng(seed), Heisenberg([-1], [0])
    far, normal = rng.uniform(1, 20, size), rng.normal(size=size)
    rotated = (landscapes.ellipsoid_root(size, 1e4, seed),)
    return {
        "Rosenbrock": Problem(landscapes.rosenbrock, far, (), corners),
        "Rosenbrock from (-1.2, 1)": Problem(
            landscapes.rosenbrock, np.resize([-1.2, 1], size), (), corners
        ),
        "Dixon-Price": Problem(landscapes.dixon_price, far, (), corners),
        "Dixon-Price, mixed signs": Problem(
            landscapes.dixon_price, rng.uniform(-20, 20, size), (), corners
        ),
        "stiff": Problem(
            landscapes.spiked, normal, landscapes.stiff_quadratic(size, seed), Lower(4)
        ),
        "rotated": Problem(landscapes.ellipsoid, normal, rotated, Lower(4)),
        "logistic": Problem(
            landscapes.logistic, np.zeros(31), (landscapes.breast_cancer(False),), Lower(4)
        ),
    }


def least_value(problem: Problem) -> float:
    if problem.fn is not landscapes.logistic:
        return 0.0
    return float(rbo.minimize(*problem[:3], solver=rbo.trust_region(), tol=0).value)


def nearness(z: Array, images: Array, points: Array) -> Array:
    return jnp.mean(jnp.sum((images @ z - points) ** 2, 1)) / 2


def main(argv: Sequence[str] | None = None) -> dict[tuple[str, str], str]:
    options = report.options_for(__doc__, "natural_optimisation", argv)
    jax.config.update("jax_enable_x64", True)
    figure, panels = report.panels(4, rows=2)
    table: dict[tuple[str, str], str] = {}

    def record(panel: Any, title: str, label: str, sol: rbo.Solution, least: float = 0) -> None:
        assert sol.history is not None
        gaps = np.maximum(sol.history.value[: int(sol.steps) + 1] - least, 1e-14)
        reached = np.flatnonzero(gaps < GAP)
        table[title, label] = str(reached[0]) if len(reached) else f"stops at {gaps[-1]:.0e}"
        panel.loglog(np.arange(1, len(gaps) + 1), gaps, label=label)
        panel.set(title=title, xlabel="step", ylabel="gap", ylim=(1e-15, 100 * gaps[0]))
        panel.legend(frameon=False, loc="lower left")

    for panel, (title, problem) in zip(panels, problems(options.seed).items(), strict=False):
        solvers = {
            "default": rbo.structured_newton(),
            "small structure": rbo.structured_newton(problem.structure),
            "the paper's form": rbo.structured_newton(problem.structure, learning_rate=0.1),
            "L-BFGS": rbo.lbfgs(),
        }
        least = least_value(problem)
        for label, solver in solvers.items():
            sol = rbo.minimize(*problem[:3], solver=solver, tol=0, max_steps=STEPS, history=True)
            record(panel, title, label, sol, least)
    rows = [[title, *(table[title, label] for label in solvers)] for title in problems(0)]
    report.print_table(f"Steps to a gap of {GAP}, of at most {STEPS}", ["", *solvers], rows)

    points = np.random.default_rng(options.seed).normal(size=(1000, 50))
    axes, rates = landscapes.orthonormal(50, 50, options.seed), ("0.05", "0.1", "0.15", "0.3")
    data = points @ (axes * np.logspace(-0.5, 0.5, 50)) @ axes.T, points
    for rate in rates:
        tx: optax.GradientTransformation = rbo.natural.wishart_descent(float(rate))
        sol = rbo.minimize(nearness, np.eye(50), data, solver=tx, max_steps=500, history=True)
        record(panels[-1], "metric nearness", rate, sol)
    rows = [[rate, table["metric nearness", rate]] for rate in rates]
    report.print_table("Metric nearness by wishart_descent", ["learning rate", "steps"], rows)
    report.save(figure, options.figure)
    return table


if __name__ == "__main__":
    main()
