"""`kronecker_ngd` beside Adam and Muon on 4,000 MNIST images, in float32.

The target is Adam's training loss at its best rate. The others take the shortest run, in tenths of
Adam's, that ends below it at their best rate. All decay by a cosine.
"""

import functools
from collections.abc import Sequence

from experiments import networks, report
from experiments.benchmarks.measure import fastest

MODELS = {
    "MLP 784-128-64-10": ([], [128, 64], 64, 600),
    "MLP 784-512-512-10": ([], [512, 512], 1024, 100),
    "CNN 8-16, then 64": ([8, 16], [64], 64, 600),
}
"""The channels, the widths, the batch and Adam's steps."""


def main(seeds: int) -> None:
    (pictures, test), rows = networks.load_pictures("mnist"), []
    for model, (channels, widths, batch, length) in MODELS.items():
        job = networks.initial(pictures, channels, widths, 1), pictures, batch
        target = None
        for name in sorted(networks.OPTIMISERS):
            rates: Sequence[float] = networks.RATES
            for tenths in [10] if target is None else range(4, 30):
                steps = length * tenths // 10
                loss, rate, layers = networks.tuned(name, steps, *job, rates)
                rates = rate / 2, rate, 2 * rate
                if loss <= (target := target or loss):
                    break
            seconds = fastest(functools.partial(networks.train, name, rate, steps, *job), 2)
            scores = f"{seconds:.2f}", f"{loss:.1e}", f"{networks.accuracy(layers, test):.3f}"
            rows.append([model, batch, name, rate, steps, *scores])
    header = ["model", "batch", "optimiser", "rate", "steps", "seconds", "training loss"]
    report.print_table("To Adam's training loss", [*header, "test accuracy"], rows)
