"""Meta-learning: find the 3 of 20 directions that many small regression tasks share.

The lower level fits one head for each task to its 10 support rows, and the upper level fits the
subspace to the query rows: of 64 fixed tasks, or of 16 fresh ones at every step.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rbo as rbo
from experiments import report

FEATURES, RANK, ROWS, RIDGE = 20, 3, 10, 0.005
Tasks = tuple[Array, Array]
SUPPORT, QUERY = 0, 1


def draw_tasks(truth: Array, count: int, key: Array) -> Tasks:
    keys = jax.random.split(key, 3)
    inputs = jax.random.normal(keys[0], (2, count, ROWS, FEATURES))
    targets = jnp.einsum("stnr,tr->stn", inputs @ truth, jax.random.normal(keys[1], (count, RANK)))
    return inputs, targets + 0.1 * jax.random.normal(keys[2], targets.shape)


def errors(basis: Array, heads: Array, tasks: Tasks, part: int) -> Array:
    predictions = jnp.einsum("tnr,tr->tn", tasks[0][part] @ basis, heads)
    return jnp.mean((predictions - tasks[1][part]) ** 2, 1) / 2


def upper(basis: Array, heads: Array, tasks: Tasks) -> Array:
    return errors(basis, heads, tasks, QUERY).mean()


def lower(basis: Array, heads: Array, tasks: Tasks) -> Array:
    return errors(basis, heads, tasks, SUPPORT).sum() + RIDGE * jnp.sum(heads**2)


def pooled(point: tuple[Array, Array], tasks: Tasks) -> Array:
    return lower(*point, tasks) + errors(*point, tasks, QUERY).sum()


def query_loss(basis: Array, tasks: Tasks) -> float:
    start = jnp.zeros((tasks[0].shape[1], basis.shape[1]))
    return float(upper(basis, rbo.minimize(_adapt, start, (basis, tasks)).x, tasks))


def _adapt(heads: Array, basis: Array, tasks: Tasks) -> Array:
    return lower(basis, heads, tasks)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "meta_learning", argv)
    keys, space = jax.random.split(jax.random.key(options.seed), 5), rbo.Stiefel()
    truth, start = space.random_point(keys[0], (2, FEATURES, RANK))
    fixed, unseen = draw_tasks(truth, 64, keys[1]), draw_tasks(truth, 500, keys[2])
    problem, heads = rbo.Bilevel(upper, lower, space), jnp.zeros((64, RANK))
    solve = functools.partial(rbo.solve, problem, start, history=True)
    runs = {
        "default, fixed tasks": solve(heads, (fixed,)),
        "AdaRHD-CG, fixed tasks": solve(heads, (fixed,), solver=rbo.adarhd(), max_steps=200),
        "fresh tasks": solve(
            heads[:16],
            batches=functools.partial(draw_tasks, truth, 16),
            key=keys[3],
            solver=rbo.double_loop(warm_start=False),
            max_steps=2000,
        ),
    }
    joint = rbo.minimize(pooled, (start, heads), (fixed,), manifold=(space, None))
    ends = {"one level: fixed tasks": (joint.x[0], joint.status)}
    ends |= {name: (sol.x, sol.status) for name, sol in runs.items()}
    scores = {
        name: float(jnp.linalg.norm(w - truth @ truth.T @ w, 2)) for name, (w, _) in ends.items()
    }
    rows = [["each task alone", "-", f"{query_loss(jnp.eye(FEATURES), unseen):.4f}", "-"]]
    rows += [
        [name, f"{scores[name]:.3f}", f"{query_loss(w, unseen):.4f}", str(s)]
        for name, (w, s) in ends.items()
    ]
    report.print_table(
        "Meta-learning", ["method", "sine to the truth", "loss on new tasks", "status"], rows
    )
    figure, (panel,) = report.panels(1)
    for name, sol in runs.items():
        rbo.plot.convergence({name: sol}, ax=panel).set_xscale("symlog", linthresh=1)
    panel.set(title="Meta-learning", ylabel="query loss", yscale="log")
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    main()
