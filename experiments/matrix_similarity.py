"""Solve the Stiefel/SPD matrix-similarity problem with each solver, in float64."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from matplotlib.axes import Axes

import jaxopt_rbo as rbo
from experiments import report
from experiments.similarity_problem import PROBLEM, Instance, make_instance, true_grad_norm


class Outcome(NamedTuple):
    solution: rbo.Solution
    seconds: float
    true_norm: float


def solvers(learning_rate: float) -> dict[str, optax.GradientTransformationExtraArgs]:
    return {
        "default": rbo.implicit_lbfgs(),
        "AdaRHD-CG": rbo.adarhd(learning_rate),
        "AdaRHD-GD": rbo.adarhd(learning_rate, "gd"),
        "RHGD": rbo.rhgd(learning_rate),
    }


def compare(
    instance: Instance,
    methods: dict[str, optax.GradientTransformationExtraArgs],
    tol: float,
    max_steps: int,
) -> dict[str, Outcome]:
    """Run each solver and print a table. Times are those of a second call, without compiling."""
    outcomes = {}
    start = (PROBLEM, instance.w0, instance.m0, (instance.x, instance.y))
    for name, solver in methods.items():
        run = functools.partial(rbo.solve, *start, solver=solver, max_steps=max_steps, history=True)
        run(tol=1e30)
        solution, seconds = report.timed(functools.partial(run, tol=tol))
        outcomes[name] = Outcome(solution, seconds, true_grad_norm(solution.x, instance))
    (n, d), r = instance.x.shape, instance.y.shape[1]
    report.print_table(
        f"Matrix similarity, n = {n}, d = {d}, r = {r}, to a gradient norm of {tol:g}",
        ["solver", "status", "steps", "Hessian products", "F", "true gradient norm", "seconds"],
        [
            [
                name,
                s.status,
                s.steps,
                s.counts.hessian_products,
                f"{s.value:.6f}",
                f"{h:.1e}",
                f"{t:.3f}",
            ]
            for name, (s, t, h) in outcomes.items()
        ],
    )
    return outcomes


def draw(panel: Axes, outcomes: dict[str, Outcome], title: str) -> None:
    runs = {name: outcome[0] for name, outcome in outcomes.items()}
    rbo.plot.convergence(runs, "grad_norm", against="calls", ax=panel).set(
        title=title, xscale="log"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser_for(__doc__, "matrix_similarity.png")
    parser.add_argument("--n", type=report.count, nargs="+", default=[100, 1000], help="rows")
    parser.add_argument("--d", type=report.count, default=50, help="columns of X")
    parser.add_argument("--r", type=report.count, default=20, help="columns of Y")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the start")
    parser.add_argument("--tol", type=report.rate, default=1e-3, help="the gradient norm to reach")
    parser.add_argument("--max-steps", type=report.count, default=3000, help="cap on outer steps")
    parser.add_argument(
        "--learning-rate", type=report.rate, default=0.5, help="for AdaRHD and RHGD"
    )
    options = parser.parse_args(argv)
    if not options.r <= options.d <= min(options.n):
        parser.error("the problem needs r <= d <= n")

    figure, axes = report.panels(len(options.n))
    for panel, n in zip(axes, options.n, strict=True):
        instance = make_instance(n, options.d, options.r, options.seed)
        outcomes = compare(instance, solvers(options.learning_rate), options.tol, options.max_steps)
        draw(panel, outcomes, f"Matrix similarity, n = {n}")
    report.save(figure, options.figure)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
