"""Adapt a sentence encoder at low rank to sort WordNet's glosses, with 30% of the labels wrong.

The upper level learns, from 200 clean rows, how far to trust the labels and how much to shrink each
part of the adapter. The adapter is `U diag(s) V^T`, with U and V on Stiefel.
"""

import collections
import csv
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.applications.sentence_encoder import Encoded, Encoder, embed

GLOSSES = Path(__file__).parents[1] / "data/wordnet_glosses.csv"
RANK, BATCH, CLASSES, CLEAN = 8, 16, 20, 200
RATES = (3e-4, 1e-3, 3e-3)
STIEFEL = {"down": rbo.Stiefel(), "up": rbo.Stiefel()}


class Data(NamedTuple):
    tokens: Encoded
    last_norm: tuple[Array, Array]
    labels: Array
    train: Array
    clean: Array
    test: Array
    """The rows of each part."""


class Adapter(NamedTuple):
    down: Array
    up: Array
    gains: Array | None
    """None for plain LoRA."""
    head: Array
    bias: Array


class Settings(NamedTuple):
    noise: Array
    """The logit of the share of labels that are drawn at random."""
    log_decays: Array
    """For the gains and for the head."""


def start(data: Data, seed: int, orthonormal: bool) -> Adapter:
    wide, narrow = data.tokens.inner.shape[-1], data.tokens.outer.shape[-1]
    keys, zeros = jax.random.split(jax.random.key(seed)), functools.partial(jnp.zeros, dtype="f4")
    down, up = (
        rbo.Stiefel().nearest(jax.random.normal(key, (rows, RANK), "f4"))
        for key, rows in zip(keys, (wide, narrow), strict=True)
    )
    adapter = Adapter(down, up, zeros(RANK), zeros((narrow, CLASSES)), zeros(CLASSES))
    return adapter if orthonormal else adapter._replace(up=0 * up, gains=None)


def logits(adapter: Adapter, rows: Array, data: Data) -> Array:
    up = adapter.up if adapter.gains is None else adapter.up * adapter.gains
    tokens = jax.tree.map(lambda a: a[rows], data.tokens)
    return embed(tokens, adapter.down, up, data.last_norm) @ adapter.head + adapter.bias


def losses(adapter: Adapter, rows: Array, data: Data) -> Array:
    outputs = logits(adapter, rows, data)
    return optax.softmax_cross_entropy_with_integer_labels(outputs, data.labels[rows])


def plain(_: Settings | None, adapter: Adapter, rows: Array, data: Data) -> Array:
    return losses(adapter, rows, data).mean()


def tolerant(settings: Settings, adapter: Adapter, rows: Array, data: Data) -> Array:
    """The likelihood of labels of which some are random, and the penalties."""
    right, random = jax.nn.log_sigmoid(-settings.noise), jax.nn.log_sigmoid(settings.noise)
    fit = -jnp.logaddexp(right - losses(adapter, rows, data), random - np.log(CLASSES)).mean()
    sizes = jnp.stack(
        [optax.tree.norm(part, squared=True) for part in (adapter.gains, adapter.head)]
    )
    return fit + jnp.exp(settings.log_decays) @ sizes


def draw(rows: Array, key: Array) -> Array:
    return jax.random.choice(key, rows, (BATCH,))


def learn(data: Data, seed: int) -> rbo.Solution:
    problem = rbo.Bilevel(plain, tolerant, y_manifold=STIEFEL)
    batches = rbo.LevelBatches(*(functools.partial(draw, r) for r in (data.clean, data.train)))
    settings, key = Settings(jnp.float32(-2), jnp.full(2, -7, "f4")), jax.random.key(seed)
    return rbo.solve(
        problem,
        settings,
        start(data, seed, True),
        (data,),
        batches=batches,
        key=key,
        max_steps=2000,
    )


@jax.jit
def accuracy(adapter: Adapter, rows: Array, data: Data) -> Array:
    return jnp.mean(logits(adapter, rows, data).argmax(-1) == data.labels[rows])


@functools.partial(jax.jit, static_argnames=("lower", "steps"))
def trained(
    lower: Callable[..., Array],
    x: Settings | None,
    first: Adapter,
    rate: float,
    data: Data,
    steps: int,
) -> tuple[Array, Adapter]:
    """The best accuracy on the clean rows at any of 20 stops, and the adapter there."""
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps))
    if first.gains is not None:
        optimiser = rbo.riemannian(optimiser, STIEFEL)

    def step(carry: tuple[Adapter, optax.OptState], key: Array) -> tuple[tuple, None]:
        adapter, state = carry
        gradient = jax.grad(lower, 1)(x, adapter, draw(data.train, key), data)
        updates, state = optimiser.update(gradient, state, adapter)
        return (optax.apply_updates(adapter, updates), state), None

    def stretch(carry: tuple[Adapter, optax.OptState], keys: Array) -> tuple[tuple, tuple]:
        carry, _ = jax.lax.scan(step, carry, keys)
        return carry, (accuracy(carry[0], data.clean, data), carry[0])

    keys = jax.random.split(jax.random.key(1), (20, steps // 20))
    _, seen = jax.lax.scan(stretch, (first, optimiser.init(first)), keys)
    return jax.tree.map(lambda column: column[seen[0].argmax()], seen)


def tuned(
    lower: Callable[..., Array], x: Settings | None, first: Adapter, data: Data, steps: int
) -> Array:
    """The test accuracy at the rate and the stopping time that do best on the clean rows."""
    runs = [trained(lower, x, first, rate, data, steps) for rate in RATES]
    return accuracy(max(runs, key=lambda run: run[0])[1], data.test, data)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = report.seeded_parser(__doc__, "text_adaptation")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder"
    )
    parser.add_argument(
        "--rows", type=report.count, default=4000, help="to train on; half as many test"
    )
    options = parser.parse_args(argv)
    with GLOSSES.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[: options.rows * 3 // 2 + CLEAN]
    encoder, scores = Encoder.load(options.model), collections.defaultdict(list)
    tokens = encoder.encode([row["text"] for row in rows])
    truth = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    steps = max(20, 5 * options.rows // BATCH)
    for seed in range(options.seeds):
        rng, labels = np.random.default_rng(seed), truth.copy()
        parts = np.split(rng.permutation(len(rows)), [options.rows, options.rows + CLEAN])
        wrong = parts[0][rng.random(options.rows) < 0.3]
        labels[wrong] = (labels[wrong] + rng.integers(1, CLASSES, len(wrong))) % CLASSES
        data = Data(tokens, encoder.last_norm, *map(jnp.asarray, (labels, *parts)))
        sol = learn(data, seed)
        noise = jax.nn.sigmoid(sol.x.noise)
        print(f"Seed {seed}: {sol.status}; {noise:.0%} of labels taken for random")
        lora, stiefel = start(data, seed, False), start(data, seed, True)
        scores["LoRA"].append(tuned(plain, None, lora, data, steps))
        scores["Stiefel LoRA"].append(tuned(plain, None, stiefel, data, steps))
        scores["Stiefel LoRA, two levels"].append(tuned(tolerant, sol.x, stiefel, data, steps))

    figure, (panel,) = report.panels(1)
    report.dots(panel, scores, "test accuracy")
    means = report.print_scores("Test accuracy of a fresh adapter", scores)
    report.save(figure, options.figure)
    return means


if __name__ == "__main__":
    main()
