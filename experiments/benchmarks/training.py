"""`kronecker_ngd` beside Adam and Muon on 4,000 MNIST images, with batches of 64; float32.

The target is Adam's training loss after 600 steps at its best rate. The others take the shortest
run, in multiples of 60 steps, that ends below it at their best rate. All decay by a cosine.
"""

import functools

from experiments import networks, report
from experiments.benchmarks.measure import fastest

STEPS = 600
MODELS = {"MLP 784-128-64-10": ([], [128, 64]), "CNN 8-16, then 64": ([8, 16], [64])}


def main(seeds: int) -> None:
    (pictures, test), rows = networks.load_pictures("mnist"), []
    for model, layout in MODELS.items():
        start = networks.initial(pictures, *layout, 1)
        target = networks.tuned("Adam", STEPS, start, pictures)[0]
        for name in networks.OPTIMISERS:
            for steps in [STEPS] if name == "Adam" else range(240, 3 * STEPS, 60):
                loss, rate, layers = networks.tuned(name, steps, start, pictures)
                if loss <= target:
                    break
            seconds = fastest(
                functools.partial(networks.train, name, rate, steps, start, pictures), 3
            )
            score = networks.accuracy(layers, test)
            rows.append([model, name, rate, steps, f"{seconds:.2f}", f"{loss:.1e}", f"{score:.3f}"])
    header = ["model", "optimiser", "rate", "steps", "seconds", "training loss", "test accuracy"]
    report.print_table("To Adam's training loss", header, rows)
