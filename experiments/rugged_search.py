"""Search on shifted, rotated Ackley, Rastrigin and Griewank functions, with 1000 d evaluations."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import landscapes, report

TARGET, FIRST_SEED = 1e-3, 1000


def run(name: str, size: int, seed: int, bounded: bool = False, **options: Any) -> rbo.Solution:
    start, args, half = landscapes.rugged_instance(name, size, seed)
    options |= {"scale": half / 2, "budget": 1000 * size, "key": jax.random.key(seed)}
    bounds = (-half, half) if bounded else None
    return rbo.search(landscapes.placed, start, args, bounds=bounds, target=TARGET, **options)


def summary(values: Sequence[float], evaluations: Sequence[int]) -> str:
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
            rows.append([name, str(size)])
            for label, method in methods.items():
                runs = [
                    run(name, size, FIRST_SEED + seed, history=True, **method)
                    for seed in range(options.seeds)
                ]
                rows[-1].append(
                    summary([float(s.value) for s in runs], [s.counts[0] for s in runs])
                )
                if size == options.sizes[-1]:
                    curve = np.median([sol.history.value for sol in runs if sol.history], 0)
                    panel.semilogy(
                        np.linspace(0, 1000, len(curve)), curve.clip(TARGET), label=label
                    )
        panel.set(title=f"{name}, d = {size}", xlabel="evaluations / d", ylabel="median best value")
        panel.legend(frameon=False)
    report.print_table(f"Runs that reach {TARGET}", ["function", "d", *methods], rows)
    report.save(figure, options.figure)
    return rows


if __name__ == "__main__":
    main()
