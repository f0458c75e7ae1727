"""Adapt a frozen digit classifier to mirrored images by `U C V^T`, with U and V on Stiefel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rbo as rbo
from experiments import digits, report
from experiments.digits import Images

RANK = 4
Bases = tuple[Array, Array]


def adapted(bases: Bases, core: Array, frozen: Array) -> Array:
    return frozen + bases[0] @ core @ bases[1].T


def upper(bases: Bases, core: Array, frozen: Array, _: Images, validation: Images) -> Array:
    return digits.losses(adapted(bases, core, frozen), validation).mean()


def lower(bases: Bases, core: Array, frozen: Array, train: Images, _: Images) -> Array:
    fit = digits.losses(adapted(bases, core, frozen), train).mean()
    return fit + digits.RIDGE * jnp.sum(core**2)


def pooled(point: tuple[Bases, Array], frozen: Array, first: Images, second: Images) -> Array:
    return (lower(*point, frozen, first, second) + lower(*point, frozen, second, first)) / 2


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "low_rank_adaptation", argv)
    original, *others = digits.load([600, 300, 300], options.seed)
    train, validation, test = (images.mirrored() for images in others)
    frozen, stiefel = digits.fit(original), rbo.Stiefel()
    keys = jax.random.split(jax.random.key(options.seed))
    bases = stiefel.random_point(keys[0], (65, RANK)), stiefel.random_point(keys[1], (10, RANK))
    core, data = jnp.zeros((RANK, RANK)), (frozen, train, validation)

    joint = rbo.minimize(pooled, (bases, core), data, manifold=(stiefel, None))
    weights = {"frozen": frozen, "one level: both sets": adapted(joint.x[0], joint.x[1], frozen)}
    statuses = ["-", str(joint.status)]
    figure, (left, right) = report.panels(2)
    solvers = {"default": (None, 2000), "AdaRHD-CG, 200 steps": (rbo.adarhd(b0=0.1), 200)}
    for name, (solver, steps) in solvers.items():
        problem = rbo.Bilevel(upper, lower, stiefel)
        sol = rbo.solve(problem, bases, core, data, solver=solver, max_steps=steps, history=True)
        weights[name] = adapted(sol.x, sol.y, frozen)
        statuses.append(str(sol.status))
        rbo.plot.convergence({name: sol}, ax=left).set_xscale("symlog", linthresh=1)
    scores = {name: digits.accuracy(w, test) for name, w in weights.items()}
    rows = [
        [name, f"{scores[name]:.3f}", status] for name, status in zip(scores, statuses, strict=True)
    ]
    report.print_table("Low-rank adaptation", ["method", "test accuracy", "status"], rows)
    left.set(title="Low-rank adaptation", ylabel="validation loss", yscale="log")
    right.bar_label(right.barh(list(scores), list(scores.values())), fmt="%.3f")
    right.set(xlabel="test accuracy", xlim=(0, 1.1))
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    main()
