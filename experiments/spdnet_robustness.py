"""Train an SPD network as a bilevel problem, at many initial step sizes, in float32.

The upper level fits the network to a validation set; the lower level fits a linear classifier of
its features to a training set (Shi, Xiao and Jiang, arXiv:2504.06042). The default data is Japanese
Vowels (Kudo, Toyama and Shimbo 1999, CC BY 4.0).
"""

import itertools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from matplotlib.axes import Axes

import jaxopt_rbo as rbo
from experiments import report, spd_data
from experiments.spd_data import Dataset, Samples

RIDGE = 0.05

METHODS: dict[str, Callable[..., Any]] = {
    "AdaRHD-CG": rbo.adarhd,
    "AdaRHD-GD": lambda rate: rbo.adarhd(rate, "gd"),
    "RHGD": rbo.rhgd,
}


def _fit(net: rbo.nn.SPDNet, head: Array, samples: Samples) -> tuple[Array, Array]:
    """The cross-entropy and the accuracy."""
    logits = net(samples.matrices) @ head
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, samples.labels).mean()
    return loss, jnp.mean(logits.argmax(-1) == samples.labels)


def upper(net: rbo.nn.SPDNet, head: Array, _: Samples, validation: Samples) -> tuple[Array, Array]:
    return _fit(net, head, validation)


def lower(net: rbo.nn.SPDNet, head: Array, train: Samples, _: Samples) -> Array:
    return _fit(net, head, train)[0] + RIDGE * jnp.sum(head**2)


PROBLEM = rbo.Bilevel(upper, lower)


def default_sizes(n: int) -> list[int]:
    """12 -> 10 -> 8 -> 5 for Japanese Vowels, and the paper's 400 -> 100 -> 20 -> 5."""
    third = min(20, round(2 * n / 3))
    return [min(100, round(5 * n / 6)), third, min(5, third)]


def sweep(
    data: Dataset,
    methods: Sequence[str],
    rates: Sequence[float],
    seeds: int,
    max_steps: int,
    sizes: Sequence[int] | None = None,
) -> rbo.Sweep:
    """Train with each method at each rate, and print a table. "default" has no use for a rate."""
    n = data.samples.matrices.shape[-1]
    splits = jax.tree.map(lambda *parts: jnp.stack(parts), *map(data.split, range(seeds)))

    def train(method: str, step_size: Array, seed: Array) -> dict[str, Any]:
        sets = [Samples(c[seed].astype(jnp.float32), y[seed]) for c, y in splits]
        net_key, head_key = jax.random.split(jax.random.key(seed))
        net = rbo.nn.SPDNet([n, *(sizes or default_sizes(n))], key=net_key, dtype=jnp.float32)
        head = jax.random.normal(head_key, (net.out_features, data.classes), jnp.float32)
        solver = None if method == "default" else METHODS[method](step_size)
        sol = rbo.solve(
            PROBLEM,
            net,
            head,
            tuple(sets[:2]),
            solver=solver,
            max_steps=max_steps,
            has_aux=True,
            history=True,
        )
        assert sol.history is not None
        own, test = sol.history.aux[sol.steps], _fit(sol.x, sol.y, sets[2])[1]
        return {"sol": sol.replace(history=None), "own": own, "validation": sol.aux, "test": test}

    grid = rbo.sweep(
        train,
        method=list(methods),
        step_size=list(map(float, rates)),
        seed=range(seeds),
        progress=True,
    )
    rows = []
    for method, rate in itertools.product(methods, rates):
        results = grid.select(method=method, step_size=rate).results
        statuses = ", ".join(sorted({rbo.Status(code).name for code in results["sol"].status_code}))
        scores = (f"{results[name].mean():.3f}" for name in ("own", "validation", "test"))
        rows.append([method, "-" if method == "default" else f"{rate:g}", *scores, statuses])
    report.print_table(
        f"SPDNet accuracy after at most {max_steps} steps, mean of {seeds} seed(s)\n"
        "(own: with the method's last classifier; otherwise with the lower solution it returns)",
        ["solver", "step", "own validation", "validation", "test", "status"],
        rows,
    )
    return grid


def draw(panel: Axes, grid: rbo.Sweep) -> None:
    rbo.plot.robustness(grid, by="own", ax=panel)
    panel.images[0].set_clim(min(0.8, panel.images[0].get_clim()[0]), 1)
    panel.set(title="SPD network: validation accuracy")


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser_for(__doc__, "spdnet_robustness.png")
    add = parser.add_argument
    add("--data", type=Path, default=spd_data.VOWELS, metavar="FILE", help=spd_data.FORMAT)
    add("--sizes", type=report.count, nargs="+", help="layer sizes after the input's; None: chosen")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="beside the default")
    add("--rates", type=report.rate, nargs="+", default=[0.05, 0.1, 0.5, 1, 5], help="step sizes")
    add("--seeds", type=report.count, default=5, help="runs for each method and step size")
    add("--max-steps", type=report.count, default=1000, help="cap on outer steps")
    options = parser.parse_args(argv)
    try:
        data = spd_data.load(options.data)
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot use {options.data}: {error}\n--data takes {spd_data.FORMAT}.")
    sizes = [data.samples.matrices.shape[-1], *(options.sizes or [])]
    if sizes != sorted(sizes, reverse=True):
        parser.error(f"--sizes cannot grow, and the matrices are {sizes[0]} x {sizes[0]}")

    rest = options.seeds, options.max_steps, options.sizes
    sweep(data, ["default"], [1], *rest)
    results = sweep(data, options.methods, options.rates, *rest)
    figure, (panel,) = report.panels(1)
    draw(panel, results)
    report.save(figure, options.figure)


if __name__ == "__main__":
    main()
