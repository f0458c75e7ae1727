"""Distil 3,000 digits into ten images, on which any fresh network trains well."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.applications import digit_network as net
from experiments.applications.digit_network import Data, Images, Network


def on_real(_: Array, network: Network, rows: Array, data: Data) -> Array:
    return net.losses(network, data.train.at(rows)).mean()


def on_ten(pixels: Array, network: Network, *_: object) -> Array:
    fit = net.losses(network, Images(pixels, jnp.arange(10))).mean()
    return fit + 1e-3 * optax.tree.norm(network, squared=True)


def learn(start: Array, data: Data, seed: int) -> rbo.Solution:
    """`net.init` is a function of a key, so each step trains a network of its own."""
    problem, batches = rbo.Bilevel(on_real, on_ten), rbo.LevelBatches(data.train.draw, None)
    return rbo.solve(problem, start, net.init, (data,), batches=batches, key=jax.random.key(seed))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.seeds_for(__doc__, "distillation", argv)
    scores = collections.defaultdict(list)
    for seed in range(options.seeds):
        data = net.load(seed, noise=0)
        classes = [data.train.pixels[data.train.labels == label] for label in range(10)]
        sets = {
            "real images": jnp.stack([pixels[0] for pixels in classes]),
            "class means": jnp.stack([pixels.mean(0) for pixels in classes]),
        }
        sol = learn(sets["real images"], data, seed)
        print(f"Seed {seed}: {sol.status} after {sol.steps} steps")
        sets["distilled images"] = sol.x
        for name, pixels in sets.items():
            scores[name].append(net.accuracy(net.trained(on_ten, pixels, data, seed)[0], data.test))

    figure, (left, right) = report.panels(2)
    report.dots(left, scores, "test accuracy")
    rows = [np.hstack(list(x.reshape(10, 14, 14))) for x in sets.values()]
    report.picture(right, np.vstack([(row - row.min()) / np.ptp(row) for row in rows]))
    right.set(title="Real, mean and distilled")
    means = report.print_scores("Test accuracy of a fresh network", scores)
    report.save(figure, options.figure)
    return means


if __name__ == "__main__":
    main()
