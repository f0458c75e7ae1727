"""Optimal transport under a learned metric (Han et al., arXiv:2402.03883), on shifted digits.

The upper level chooses a coupling of 100 source and 100 target images. The lower level's metric is
the midpoint of the covariances of the source and of its transported copy. This tests the manifold
of couplings; it makes no claim of accuracy.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from scipy.optimize import linear_sum_assignment

import jaxopt_rbo as rbo
from experiments import digits, report

SPD, FEATURES = rbo.SPD(), 16


def costs(metric: Array, a: Array, b: Array) -> Array:
    a, b = (jnp.linalg.solve(jnp.linalg.cholesky(metric), rows.T).T for rows in (a, b))
    return jnp.sum(a**2, 1)[:, None] + jnp.sum(b**2, 1) - 2 * a @ b.T


def covariances(plan: Array, source: Array, target: Array) -> Array:
    rows = jnp.stack([source, len(source) * plan @ target])
    return rows.mT @ rows + 0.01 * jnp.eye(source.shape[1])


def upper(plan: Array, metric: Array, source: Array, target: Array) -> Array:
    return jnp.sum(plan * costs(metric, source, target))


def lower(plan: Array, metric: Array, source: Array, target: Array) -> Array:
    return SPD.squared_dist(metric, covariances(plan, source, target)).mean()


def midpoint(plan: Array, source: Array, target: Array) -> Array:
    first, second = covariances(plan, source, target)
    return SPD.exp(first, SPD.log(first, second) / 2)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "domain_adaptation", argv)
    first, second, _ = digits.load([100, 100], options.seed)
    shifted = jnp.roll(second.pixels[:, :64].reshape(-1, 8, 8), 1, -1).reshape(-1, 64)
    rows = jnp.stack([first.pixels[:, :64], shifted])
    rows -= rows.mean(1, keepdims=True)
    rows @= jnp.linalg.svd(rows.reshape(200, 64))[2][:FEATURES].T
    source, target = rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)
    identity = jnp.eye(FEATURES)

    def accuracy(moved: Array, metric: Array) -> float:
        nearest = costs(metric, moved, target).argmin(0)
        return float(jnp.mean(first.labels[nearest] == second.labels))

    matched = linear_sum_assignment(costs(identity, source, target))[1]
    table = [
        ["no adaptation", "-", f"{accuracy(source, identity):.2f}", "-"],
        ["one level: optimal transport", "-", f"{accuracy(target[matched], identity):.2f}", "-"],
    ]
    problem, scores = rbo.Bilevel(upper, lower, rbo.Couplings(), SPD), {}
    published = rbo.double_loop(rbo.parts.closed_form(midpoint), rbo.parts.cg(200), optax.sgd(0.5))
    figure, (left, right) = report.panels(2)
    for name, solver in {"RHGD, closed-form metric": published, "default": None}.items():
        start = jnp.full((100, 100), 1e-4), identity, (source, target)
        sol = rbo.solve(problem, *start, solver=solver, max_steps=100, history=True)
        assert sol.history is not None
        scores[name] = float(sol.history.value[0] / sol.value)
        table.append(
            [
                name,
                f"{scores[name]:.1f}",
                f"{accuracy(100 * sol.x @ target, sol.y):.2f}",
                str(sol.status),
            ]
        )
        rbo.plot.convergence({name: sol}, ax=left).set_xscale("symlog", linthresh=1)
    report.print_table(
        "Domain adaptation, 100 steps",
        ["method", "fall of the cost", "target accuracy", "status"],
        table,
    )
    left.set(title="Domain adaptation", ylabel="transport cost", yscale="log")
    right.imshow(sol.x[jnp.argsort(first.labels)][:, jnp.argsort(second.labels)], cmap="Greys")
    right.set(title="The default's coupling, sorted by digit", xlabel="target", ylabel="source")
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
