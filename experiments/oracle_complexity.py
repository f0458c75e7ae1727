"""Oracle calls to reach a squared gradient norm of eps, with fitted slopes beside the published.

The published orders (Shi, Xiao and Jiang, arXiv:2504.06042) bound the worst case, up to logarithms.
Near this problem's minimum the exact methods converge linearly, so their slopes lie far below.
"""

from collections.abc import Sequence

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import method_comparison, report
from experiments.similarity_problem import make_instance, true_grad_norm

ORDERS = {
    "AdaRHD-CG": (1, 2, 1, 1),
    "AdaRHD-GD": (1, 2, 2, 1),
    "AdaRHD-S": (1, 1, 1, 1),
    "RHGD-CG": (1, 1, 1, 1),
    "RieBO": (1, 1, 1, 1),
    "RF2SA": (1.5, 1.5, None, None),
    "RSHGD-HINV": (2, 2, None, 2),
    "RieSBO": (2, 2, 2, 2),
    "RF2SA, batches": (3.5, 3.5, None, None),
}
"""The powers of 1 / eps, in the order of `rbo.Counts`."""


def main(argv: Sequence[str] | None = None) -> None:
    options = report.options_for(__doc__, "oracle_complexity", argv)
    instance = make_instance(method_comparison.ROWS, 10, 4, options.seed)
    figure, axes = report.panels(len(rbo.Counts._fields))
    rows: list[list[str]] = []
    for name, orders in ORDERS.items():
        sol = method_comparison.run(method_comparison.methods()[name], instance, options.seed)
        assert sol.history is not None
        steps = np.unique(np.geomspace(1, int(sol.steps), 400).astype(int))
        points = np.asarray(sol.history.aux)[steps]
        best = np.minimum.accumulate([true_grad_norm(w, instance) ** 2 for w in points])
        levels = np.geomspace(1e-3, max(1e-8, 1.01 * best[-1]), 12)
        reached = steps[np.argmax(best <= levels[:, None], axis=1)]
        cells = []
        for panel, counts, order in zip(axes, sol.history.counts, orders, strict=True):
            if order is None:
                cells.append("-")
                continue
            calls = np.asarray(counts)[reached]
            slope = np.polyfit(-np.log(levels), np.log(calls), 1)[0]
            cells.append(f"{slope:.2f} ({order:g})")
            panel.loglog(1 / levels, calls, ".-", c=f"C{len(rows)}", label=f"{name}: {cells[-1]}")
        rows.append([name, *cells])
    titles = [field.replace("_", " ") for field in rbo.Counts._fields]
    report.print_table("Fitted slope (published order)", ["method", *titles], rows)
    for panel, title in zip(axes, titles, strict=True):
        panel.set(title=title, xlabel="1 / eps", ylabel="calls")
        panel.legend(frameon=False, fontsize=7, title="slope (published order)", title_fontsize=7)
    report.save(figure, options.figure)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
