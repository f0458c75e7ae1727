"""Search on shifted, rotated Ackley, Rastrigin and Griewank functions, with 1000 d evaluations."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import landscapes, report

TARGET, FIRST_SEED = 1e-3, 1000


def run(name: str, size: int, seeds: range, bounded: bool = False, **options: Any) -> rbo.Solution:
    """A batch of solutions, one for the instance of each seed."""
    cases = [landscapes.rugged_instance(name, size, seed) for seed in seeds]
    (fn, half), rows = (
        landscapes.RUGGED[name],
        [(start, *args[1:], seed) for (start, args, _), seed in zip(cases, seeds, strict=True)],
    )
    options |= {"scale": half / 2, "budget": 1000 * size, "target": TARGET}

    def search(case: tuple[Any, ...]) -> rbo.Solution:
        start, *data, seed = case
        bounds, key = (-half, half) if bounded else None, jax.random.key(seed)
        return rbo.search(landscapes.placed, start, (fn, *data), bounds=bounds, key=key, **options)

    return rbo.sweep(search, case=tuple(map(np.stack, zip(*rows, strict=True)))).results


def summary(values: Any, evaluations: Any) -> str:
    """The successes, with their median evaluations; or the median value if there are none."""
    solved = np.less_equal(values, TARGET)
    if not solved.any():
        return f"0/{len(solved)} [{np.median(values):.2g}]"
    return (
        f"{solved.sum()}/{len(solved)} ({np.median(np.compress(solved, evaluations)) / 1e3:.1f}k)"
    )


def main(argv: Sequence[str] | None = None) -> list[list[str]]:
    parser = report.parser_for(__doc__, "rugged_search.png")
    parser.add_argument("--sizes", type=report.count, nargs="+", default=[10, 30, 100])
    parser.add_argument("--seeds", type=report.count, default=30, help="instances of each")
    options = parser.parse_args(argv)
    methods: dict[str, dict[str, Any]] = {
        "default": {},
        "default, in the box": {"bounded": True},
        "structured_nes": {"solver": rbo.structured_nes()},
        "zo_slgh": {"solver": rbo.zo_slgh()},
    }
    (figure, panels), rows = report.panels(3), []
    for panel, name in zip(panels, landscapes.RUGGED, strict=True):
        for size in options.sizes:
            seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
            runs = {
                k: run(name, size, seeds, history=True, **method) for k, method in methods.items()
            }
            rows.append(
                [name, str(size), *(summary(s.value, s.counts.evaluations) for s in runs.values())]
            )
        rbo.plot.convergence(runs, against="calls", ax=panel).set(title=f"{name}, d = {size}")
        panel.set_ylim(bottom=TARGET / 3)
    report.print_table(f"Runs that reach {TARGET}", ["function", "d", *methods], rows)
    report.save(figure, options.figure)
    return rows


if __name__ == "__main__":
    main()
