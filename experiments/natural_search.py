"""Evolution strategies on quadratics: which side of the structure suits which problem."""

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
    figure, panels = report.panels(2, rows=2)
    rows, start, budget = [], np.ones(options.size), 5000 * options.size
    for panel, (title, (fn, args)) in zip(panels, quadratics(options.size, 0).items(), strict=True):
        rows.append([title])
        for label, solver in solvers.items():
            sol = rbo.search(
                fn, start, args, solver=solver, budget=budget, target=TARGET, history=True
            )
            assert sol.history is not None
            panel.loglog(sol.history.counts[0][1:], sol.history.value[1:], label=label)
            rows[-1].append(
                f"{sol.counts.evaluations:,}" if sol.converged else f"stops at {sol.value:.0e}"
            )
        panel.set(title=title, xlabel="evaluations", ylabel="best value")
        panel.legend(frameon=False, loc="lower left")
    report.print_table(f"Evaluations to {TARGET}, of at most {budget:,}", ["", *solvers], rows)
    report.save(figure, options.figure)
    return rows


if __name__ == "__main__":
    main()
