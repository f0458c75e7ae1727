"""Tune a network's weight decay on noisy labels: one for all of it, then one for each layer."""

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
from experiments.applications.digit_network import Data, Network

GRID = np.arange(-10, -3.9, 0.5)
STARTS = (-10.0, -7.0, -4.0)


def decayed(log_decay: Array, network: Network, rows: Array, data: Data) -> Array:
    """There is one decay, or one for each layer."""
    sizes = jnp.stack([optax.tree.norm(layer, squared=True) for layer in network])
    return net.losses(network, data.train.at(rows)).mean() + jnp.sum(jnp.exp(log_decay) * sizes)


def learn(start: Array, data: Data, seed: int) -> rbo.Solution:
    problem, key = rbo.Bilevel(net.clean_loss, decayed), jax.random.key(seed)
    return rbo.solve(problem, start, net.init(key), (data,), batches=data.batches(), key=key)


def judged(log_decay: Array, data: Data, seed: int) -> list[float]:
    """The loss of a fresh network on the clean images and on the test images."""
    network, _ = net.trained(decayed, log_decay * jnp.ones(2), data, seed, steps=6000)
    return [float(net.losses(network, images).mean()) for images in (data.clean, data.test)]


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.seeds_for(__doc__, "weight_decay", argv)
    scores, (figure, (left, right)) = collections.defaultdict(list), report.panels(2)
    for seed in range(options.seeds):
        data = net.load(seed, noise=0.4)
        clean, test = np.transpose([judged(value, data, seed) for value in GRID])
        scores["a grid's best"].append(float(test[clean.argmin()]))
        left.plot(GRID, test, color=f"C{seed}", label=f"grid, seed {seed}")
        starts = {f"from {start:g}": jnp.float32(start) for start in STARTS}
        for name, start in (starts | {"one for each layer": jnp.full(2, -7, jnp.float32)}).items():
            sol = learn(start, data, seed)
            scores[name].append(judged(sol.x, data, seed)[1])
            print(f"Seed {seed}, {name}: {np.round(sol.x, 2)}, {sol.status}")
            if not start.ndim:
                left.plot(sol.x, scores[name][-1], "o", color=f"C{seed}")
    left.set(xlabel="log weight decay", ylabel="test loss", title="Dots are learned decays")
    left.legend(frameon=False)
    report.dots(right, scores, "test loss")
    means = report.print_scores("Test loss of a fresh network", scores)
    report.save(figure, options.figure)
    return means


if __name__ == "__main__":
    main()
