"""Learn a weight for each of 3,000 training images, 40% mislabelled, from 200 clean ones."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.metrics import roc_auc_score

import jaxopt_rbo as rbo
from experiments import report
from experiments.applications import digit_network as net
from experiments.applications.digit_network import Data, Network


def weighted(trust: Array, network: Network, rows: Array, data: Data) -> Array:
    fit = jnp.mean(jax.nn.sigmoid(trust[rows]) * net.losses(network, data.train.at(rows)))
    return fit + 1e-4 * optax.tree.norm(network, squared=True)


def learn(data: Data, seed: int) -> rbo.Solution:
    problem, key = rbo.Bilevel(net.clean_loss, weighted), jax.random.key(seed)
    trust = jnp.zeros(len(data.wrong), jnp.float32)
    return rbo.solve(problem, trust, net.init(key), (data,), batches=data.batches(), key=key)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.seeds_for(__doc__, "example_weights", argv)
    scores = collections.defaultdict(list)
    for seed in range(options.seeds):
        data = net.load(seed, noise=0.4)
        sol = learn(data, seed)
        print(f"Seed {seed}: {sol.status} after {sol.steps} steps")
        pooled = jax.tree.map(lambda *parts: jnp.concatenate(parts), data.train, data.clean)
        runs = {
            "equal weights": (jnp.zeros(3200), data._replace(train=pooled)),
            "the clean images alone": (jnp.zeros(200), data._replace(train=data.clean)),
            "learned weights": (sol.x, data),
            "true weights": (jnp.where(data.wrong, -20.0, 20.0), data),
        }
        for name, (trust, seen) in runs.items():
            last, _ = net.trained(weighted, trust, seen, seed)
            scores[name].append(net.accuracy(last, data.test))
        for name, trust in (("equal", jnp.zeros(3000)), ("learned", sol.x)):
            _, best = net.trained(weighted, trust, data, seed)
            scores[f"{name} weights, stopped early"].append(net.accuracy(best, data.test))
        scores["AUC of the learned weights"].append(roc_auc_score(data.wrong, -sol.x))

    plain = functools.partial(net.trained, weighted, sol.x, data, 0, int(sol.steps))
    plain()
    ours, theirs = (report.timed(run)[1] for run in (lambda: learn(data, seed), plain))
    means = report.print_scores("Test accuracy of a fresh network", scores)
    row = [sol.steps, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.1f}"]
    report.print_table("Seconds, after compiling", ["steps", "two levels", "one", "ratio"], [row])

    figure, (left, right) = report.panels(2)
    report.dots(left, {k: v for k, v in scores.items() if "AUC" not in k}, "test accuracy")
    weights = np.asarray(jax.nn.sigmoid(sol.x))
    right.hist([weights[~data.wrong], weights[data.wrong]], 20, label=["right", "wrong"])
    right.set(xlabel="learned weight", ylabel="images")
    right.legend(title="label", frameon=False, loc="upper center")
    report.save(figure, options.figure)
    return means


if __name__ == "__main__":
    main()
