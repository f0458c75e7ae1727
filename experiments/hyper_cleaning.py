"""Data hyper-cleaning: weigh 600 training digits, 40% mislabelled, to do well on 300 clean ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.metrics import roc_auc_score

import jaxopt_rbo as rbo
from experiments import digits, report
from experiments.digits import Images


def upper(_: Array, weights: Array, __: Images, clean: Images) -> Array:
    return digits.losses(weights, clean).mean()


def lower(trust: Array, weights: Array, noisy: Images, _: Images) -> Array:
    fit = jnp.mean(jax.nn.sigmoid(trust) * digits.losses(weights, noisy))
    return fit + digits.RIDGE * jnp.sum(weights**2)


PROBLEM = rbo.Bilevel(upper, lower)


def corrupt(images: Images, seed: int) -> tuple[Images, np.ndarray]:
    """The images with 40% of their labels wrong, and which those are."""
    rng, count = np.random.default_rng(seed), len(images.labels)
    wrong = rng.permutation(count) < 0.4 * count
    return images._replace(labels=(images.labels + wrong * rng.integers(1, 10, count)) % 10), wrong


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "hyper_cleaning", argv)
    train, clean, test = digits.load([600, 300], options.seed)
    noisy, wrong = corrupt(train, options.seed)
    right_ones = Images(noisy.pixels[~wrong], noisy.labels[~wrong])
    start = PROBLEM, jnp.zeros(600), jnp.zeros((65, 10)), (noisy, clean)
    solvers = {
        "default, 10 steps": (None, 10),
        "default, 100 steps": (None, 100),
        "D-TFBO, 50 steps": (rbo.d_tfbo(a0=0.01), 50),
        "S-TFBO, 2000 steps": (rbo.s_tfbo(a0=0.01), 2000),
    }
    scores = {
        "one level: noisy images": digits.accuracy(digits.fit(noisy), test),
        "one level: noisy and clean images": digits.accuracy(digits.fit(noisy, clean), test),
        "one level: clean images alone": digits.accuracy(digits.fit(clean), test),
        "oracle: the rightly labelled images": digits.accuracy(digits.fit(right_ones), test),
    }
    rows = [[name, f"{score:.3f}", "-", "-"] for name, score in scores.items()]
    figure, (left, right) = report.panels(2)
    for name, (solver, steps) in solvers.items():
        sol = rbo.solve(*start, solver=solver, max_steps=steps, history=True)
        scores[name] = digits.accuracy(sol.y, test)
        rows.append(
            [name, f"{scores[name]:.3f}", f"{roc_auc_score(wrong, -sol.x):.3f}", str(sol.status)]
        )
        if steps > 10:
            rbo.plot.convergence({name: sol}, ax=left).set_xscale("symlog", linthresh=1)
    report.print_table(
        "Hyper-cleaning", ["method", "test accuracy", "AUC for wrong labels", "status"], rows
    )
    left.set(title="Hyper-cleaning", ylabel="validation loss", yscale="log")
    trust = np.asarray(jax.nn.sigmoid(sol.x))
    right.hist([trust[~wrong], trust[wrong]], bins=20, label=["right label", "wrong label"])
    right.set(title="Weights after S-TFBO", xlabel="weight", ylabel="images")
    right.legend(frameon=False)
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    main()
