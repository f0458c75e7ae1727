"""Train an SPD network as a bilevel problem, at many initial step sizes, in float32.

The upper level fits the network to a validation set; the lower level fits a linear classifier of
its features to a training set (Shi, Xiao and Jiang, arXiv:2504.06042). The default data is Japanese
Vowels (Kudo, Toyama and Shimbo 1999, CC BY 4.0).
"""

import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.axes import Axes

import jaxopt_rbo as rbo
from experiments import report, spd_data
from experiments.spd_data import Dataset, Samples

RIDGE = 0.05

METHODS = {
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


class Outcome(NamedTuple):
    status: rbo.Status
    own_accuracy: float
    """On the validation set, with the classifier that the method's own lower steps last gave."""
    validation_accuracy: float
    """With the classifier that `rbo.solve` returns, which solves the lower problem."""
    test_accuracy: float
    seconds: float


Results = dict[tuple[str, float | None], list[Outcome]]


def default_sizes(n: int) -> list[int]:
    """12 -> 10 -> 8 -> 5 for Japanese Vowels, and the paper's 400 -> 100 -> 20 -> 5."""
    third = min(20, round(2 * n / 3))
    return [min(100, round(5 * n / 6)), third, min(5, third)]


def train(
    data: Dataset,
    solver: optax.GradientTransformationExtraArgs | None,
    seed: int,
    max_steps: int,
    sizes: Sequence[int] | None = None,
) -> Outcome:
    n, (net_key, head_key) = data.samples.matrices.shape[-1], jax.random.split(jax.random.key(seed))
    splits = [Samples(c.astype(np.float32), y) for c, y in data.split(seed)]
    net = rbo.nn.SPDNet([n, *(sizes or default_sizes(n))], key=net_key, dtype=jnp.float32)
    head = jax.random.normal(head_key, (net.out_features, data.classes), jnp.float32)
    sol, seconds = report.timed(
        lambda: rbo.solve(
            PROBLEM,
            net,
            head,
            tuple(splits[:2]),
            solver=solver,
            max_steps=max_steps,
            has_aux=True,
            history=True,
        )
    )
    assert sol.history is not None
    test = eqx.filter_jit(_fit)(sol.x, sol.y, splits[2])[1]
    own = sol.history.aux[sol.steps]
    return Outcome(rbo.Status(int(sol.status)), float(own), float(sol.aux), float(test), seconds)


def sweep(
    data: Dataset,
    methods: Sequence[str],
    rates: Sequence[float],
    seeds: int,
    max_steps: int,
    sizes: Sequence[int] | None = None,
) -> Results:
    """Train with the default solver and with each method at each rate, and print a table."""
    solvers: dict[tuple[str, float | None], optax.GradientTransformationExtraArgs | None]
    solvers = {("default", None): None}
    solvers |= {(name, rate): METHODS[name](rate) for name in methods for rate in rates}
    results: Results = {}
    for label, solver in solvers.items():
        print(f"\rTraining {len(results) + 1} of {len(solvers)}", end="", file=sys.stderr)
        results[label] = [train(data, solver, seed, max_steps, sizes) for seed in range(seeds)]
    print(file=sys.stderr)
    rows = []
    for (name, rate), outcomes in results.items():
        statuses = ", ".join(sorted({str(outcome.status) for outcome in outcomes}))
        own, validation, test, _ = np.mean([outcome[1:] for outcome in outcomes], axis=0)
        scores = (f"{accuracy:.3f}" for accuracy in (own, validation, test))
        rows.append([name, "-" if rate is None else f"{rate:g}", *scores, statuses])
    report.print_table(
        f"SPDNet accuracy after at most {max_steps} steps, mean of {seeds} seed(s)\n"
        "(own: with the method's last classifier; otherwise with the lower solution it returns)",
        ["solver", "step", "own validation", "validation", "test", "status"],
        rows,
    )
    return results


def draw(panel: Axes, results: Results) -> None:
    accuracy = {label: [o.own_accuracy for o in outcomes] for label, outcomes in results.items()}
    for name in dict.fromkeys(name for name, _ in results):
        colour = report.COLOURS[name]
        rates = sorted(rate for other, rate in results if other == name and rate is not None)
        if not rates:
            mean = float(np.mean(accuracy[name, None]))
            panel.axhline(mean, c=colour, ls="--", label="default (has no step size)")
            continue
        scores = np.array([accuracy[name, rate] for rate in rates])
        panel.semilogx(rates, scores.mean(1), "o-", c=colour, label=name)
        panel.fill_between(rates, scores.min(1), scores.max(1), color=colour, alpha=0.15, lw=0)
        panel.set_xticks(rates, [f"{rate:g}" for rate in rates])
    panel.set(title="SPD network", xlabel="initial step size", ylabel="validation accuracy")
    panel.set_ylim(0, 1.03)
    panel.legend(frameon=False, loc="lower left")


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

    results = sweep(
        data, options.methods, options.rates, options.seeds, options.max_steps, options.sizes
    )
    figure, (panel,) = report.panels(1)
    draw(panel, results)
    report.save(figure, options.figure)


if __name__ == "__main__":
    main()
