"""How small a change flips a classifier trained here, found from its scores alone.

This is the benchmark of Iwakiri, Wang, Ito and Takeda (2022). Its settings are as we recall them.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import networks, report
from jaxopt_rbo import homotopy

PUBLISHED = {
    "ZOSGD": (0.88, 835, 27.70),
    "ZO-AdaMM": (0.85, 3335, 20.24),
    "ZOGradOpt": (0.65, 6789, 41.45),
    "ZOSLGH, ratio": (0.93, 4979, 14.26),
    "ZOSLGH, derivative": (0.92, 4436, 16.49),
}
"""Success, steps to the first, and total loss, on 100 CIFAR-10 images and the authors' network."""


def methods(size: int, in_colour: bool, key: Array) -> dict[str, Any]:
    rate, adamm, t_rate = (
        (0.01 / size, 0.5 / size, 1e-4) if in_colour else (1 / size, 100 / size, 0.1 / size)
    )
    shared: dict[str, Any] = {"scale": 10.0, "t_min": 1e-3, "key": key}
    solvers = (
        homotopy.zo_sgd(rate, key=key),
        homotopy.zo_adamm(adamm, key=key),
        homotopy.zo_gradopt(rate, patience=1000, **shared),
        rbo.zo_slgh(rate, decay=0.999, **shared),
        rbo.zo_slgh(rate, decay=0.999, t_learning_rate=t_rate, **shared),
    )
    return dict(zip(PUBLISHED, solvers, strict=True))


def objective(
    x: Array, image: Array, label: Array, layers: networks.Layers, sharpness: float
) -> tuple[Array, Array]:
    """The loss, and whether the changed image is misclassified."""
    changed = (jnp.tanh(jnp.arctanh((2 * image - 1) * 0.999999) + x) + 1) / 2
    scores = jnp.log(jax.nn.softmax(sharpness * networks.logits(layers, changed[None])[0]) + 1e-10)
    margin = scores[label] - scores.at[label].set(-jnp.inf).max()
    return 10 * jnp.maximum(margin, -1e-10) + jnp.sum((changed - image) ** 2), margin < 0


@eqx.filter_jit
def perturb(
    tx: Any, pictures: networks.Pictures, model: tuple[Any, ...], steps: int
) -> tuple[Array, Array]:
    """For each image and step: the loss, and whether that iterate is misclassified."""

    def one(image: Array, label: Array) -> tuple[Array, Array]:
        args: Any = image, label, *model

        def step(carry: tuple[Array, Any], _: None) -> tuple[Any, tuple[Array, Array]]:
            x, state = carry
            move, state = tx.update(None, state, x, value_fn=objective, args=args, has_aux=True)
            return (x + move, state), objective(x + move, *args)

        start = jnp.zeros_like(image)
        return jax.lax.scan(step, (start, tx.init(start)), length=steps)[1]

    return jax.vmap(one)(*pictures)


def main(argv: Sequence[str] | None = None) -> dict[str, tuple[float, float, float]]:
    parser = report.parser_for(__doc__, "classifier_robustness.png")
    parser.add_argument("--data", default="mnist", help='"mnist", "digits" or an .npz file')
    parser.add_argument("--images", type=report.count, default=30)
    parser.add_argument("--steps", type=report.count, default=10_000)
    parser.add_argument("--sharpness", type=report.rate, default=1.0, help="multiplies the logits")
    options = parser.parse_args(argv)
    train, test = networks.load_pictures(options.data)
    in_colour = train.pixels.shape[-1] > 1
    layers = networks.initial(train, [8, 16] if in_colour else [], [64], 0)
    layers = networks.train("Adam", 0.003, 1000, layers, train)
    print(f"Test accuracy {networks.accuracy(layers, test):.3f}")
    right = np.flatnonzero(networks.logits(layers, test.pixels).argmax(-1) == test.labels)
    chosen = networks.Pictures(*(a[right[: options.images]] for a in test))

    (figure, (left, second)), ours = report.panels(2), {}
    for name, tx in methods(chosen.pixels[0].size, in_colour, jax.random.key(0)).items():
        losses, flipped = perturb(tx, chosen, (layers, options.sharpness), options.steps)
        firsts = np.argmax(flipped, 1)[flipped.any(1)] + 1
        ours[name] = (
            len(firsts) / len(losses),
            float(np.mean(firsts)) if len(firsts) else np.nan,
            float(losses[:, -1].mean()),
        )
        left.semilogy(losses.mean(0), label=name)
        second.plot(np.maximum.accumulate(flipped, 1).mean(0), label=name)
    left.set(title="Mean loss", xlabel="step")
    second.set(title="Share of images flipped so far", xlabel="step")
    second.legend(frameon=False)
    rows = [
        [name, *(f"{a:.2f} / {b:.0f} / {c:.2f}" for a, b, c in (ours[name], PUBLISHED[name]))]
        for name in ours
    ]
    report.print_table(
        "Success / steps to it / final loss", ["method", "here", "published, CIFAR-10"], rows
    )
    for source, table in (("here", ours), ("published", PUBLISHED)):
        print(
            f"By final loss, {source}: "
            + " < ".join(sorted(table, key=lambda name: table[name][2]))
        )
    report.save(figure, options.figure)
    return ours


if __name__ == "__main__":
    main()
