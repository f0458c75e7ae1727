"""Shallow hyper-representation (Han et al., arXiv:2402.03883): regress on `logm(W^T D W)`.

The lower level fits the coefficients on 100 SPD matrices, and the upper level fits W to 100 more.
W has more unknowns than there are matrices, so the upper value is a training loss.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import report

SIZE, REDUCED, RIDGE = 50, 10, 0.05
Data = tuple[Array, Array]


def features(w: Array, matrices: Array) -> Array:
    return rbo.linalg.logm((matrices @ w).mT @ w)[:, *np.triu_indices(REDUCED)]


def error(w: Array, beta: Array, data: Data) -> Array:
    return jnp.mean((features(w, data[0]) @ beta - data[1]) ** 2) / 2


def upper(w: Array, beta: Array, _: Data, validation: Data) -> Array:
    return error(w, beta, validation)


def lower(w: Array, beta: Array, train: Data, _: Data) -> Array:
    return error(w, beta, train) + RIDGE * beta @ beta


def pooled(point: tuple[Array, Array], first: Data, second: Data) -> Array:
    return (lower(*point, first, second) + lower(*point, second, first)) / 2


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "hyper_representation", argv)
    keys, count = jax.random.split(jax.random.key(options.seed), 5), REDUCED * (REDUCED + 1) // 2
    matrices = rbo.linalg.expm(jax.random.normal(keys[0], (700, SIZE, SIZE)) / 2)
    hidden = rbo.Stiefel().random_point(keys[1], (SIZE, REDUCED))
    targets = features(hidden, matrices) @ jax.random.normal(keys[2], (count,))
    targets += jax.random.normal(keys[3], targets.shape)
    train, validation, test = zip(
        *(jnp.split(a, [100, 200]) for a in (matrices, targets)), strict=True
    )
    start = jnp.eye(SIZE, REDUCED), jax.random.normal(keys[4], (count,))

    joint = rbo.minimize(
        pooled, start, (train, validation), manifold=(rbo.Stiefel(), None), max_steps=200
    )
    ends = {"one level: both sets": (*joint.x, joint.status)}
    figure, (panel,) = report.panels(1)
    solvers = {"default": None, "AdaRHD-CG": rbo.adarhd(0.05), "RHGD": rbo.rhgd(0.01)}
    for name, solver in solvers.items():
        problem = rbo.Bilevel(upper, lower, rbo.Stiefel())
        sol = rbo.solve(
            problem, *start, (train, validation), solver=solver, max_steps=200, history=True
        )
        ends[name] = sol.x, sol.y, sol.status
        rbo.plot.convergence({name: sol}, ax=panel).set_xscale("symlog", linthresh=1)
    scores = {name: float(error(w, beta, validation)) for name, (w, beta, _) in ends.items()}
    report.print_table(
        f"Hyper-representation, 200 steps; a constant has the test loss {test[1].var() / 2:.2f}",
        ["method", "upper loss", "test loss", "status"],
        [
            [name, f"{scores[name]:.1e}", f"{error(w, beta, test):.2f}", s]
            for name, (w, beta, s) in ends.items()
        ],
    )
    panel.set(title="Hyper-representation", ylabel="upper loss", yscale="log")
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
