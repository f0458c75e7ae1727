"""Evolution strategies on quadratics: which side of the structure suits which problem."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import landscapes, report
from jaxopt_rbo.natural import Heisenberg, Lower, Upper

TARGET = 1e-8


def quadratics(size: int, seed: int) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Two stiff directions, two flat ones, and ellipsoids of condition 1e4."""
    plane = landscapes.orthonormal(size, 2, seed)
    return {
        "stiff": (landscapes.spiked, (1.0, plane, 1e6)),
        "flat": (landscapes.troughed, (plane, 1e4)),
        "rotated": (landscapes.ellipsoid, (landscapes.ellipsoid_root(size, 1e4, seed),)),
        "separable": (landscapes.ellipsoid, (landscapes.ellipsoid_root(size, 1e4, None),)),
    }


def _outcome(runs: rbo.Solution) -> str:
    if runs.converged.all():
        return f"{np.median(runs.counts.evaluations):,.0f}"
    return f"stops at {np.median(runs.value):.0e}"


def main(argv: Sequence[str] | None = None) -> list[list[str]]:
    parser = report.parser_for(__doc__, "natural_search.png")
    parser.add_argument("--size", type=report.count, default=40, help="the unknowns")
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    solvers = {
        "default structure": rbo.structured_nes(),
        "Lower(4)": rbo.structured_nes(Lower(4)),
        "Upper(4)": rbo.structured_nes(Upper(4)),
        "Heisenberg(4, 4)": rbo.structured_nes(Heisenberg(4, 4)),
        "xNES": rbo.xnes(),
    }
    keys = jax.random.split(jax.random.key(0), 3)
    figure, panels = report.panels(2, rows=2)
    rows, start, budget = [], np.ones(options.size), 5000 * options.size
    for panel, (title, (fn, args)) in zip(panels, quadratics(options.size, 0).items(), strict=True):
        run = functools.partial(
            rbo.search, fn, start, args, budget=budget, target=TARGET, history=True
        )
        sweeps = {
            label: rbo.sweep(functools.partial(run, solver=solver), key=keys).results
            for label, solver in solvers.items()
        }
        rbo.plot.convergence(sweeps, against="calls", ax=panel).set(title=title, xscale="log")
        rows.append([title, *map(_outcome, sweeps.values())])
    report.print_table(
        f"Median evaluations to {TARGET}, of at most {budget:,}", ["", *solvers], rows
    )
    report.save(figure, options.figure)
    return rows


if __name__ == "__main__":
    main()
