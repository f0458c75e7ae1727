"""Robust Karcher means and covariances (Li and Ma, arXiv:2402.02019), as min-max problems.

An adversary moves the sample weights p away from uniform, at a cost of `penalty |p - 1/n|^2`, and
the estimate S minimises the weighted loss. So S gives up some mean loss for a better worst case.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rbo as rbo
from experiments import report

Losses = Callable[[Array, Array], Array]
SPD = rbo.SPD()


def likelihoods(covariance: Array, samples: Array) -> Array:
    distances = jnp.sum(samples.T * jnp.linalg.solve(covariance, samples.T), 0)
    return (jnp.linalg.slogdet(covariance)[1] + distances) / 2


def weighted(p: Array, estimate: Array, losses: Losses, data: Array, _: float) -> Array:
    return p @ losses(estimate, data)


def game(p: Array, estimate: Array, losses: Losses, data: Array, penalty: float) -> Array:
    return penalty * jnp.sum((p - 1 / len(p)) ** 2) - p @ losses(estimate, data)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.options_for(__doc__, "robust_estimation", argv)
    key = jax.random.key(options.seed)
    cases = {
        "Karcher mean": (
            SPD.squared_dist,
            rbo.linalg.expm(jax.random.normal(key, (10, 20, 20)) / 2),
            1.0,
        ),
        "covariance": (likelihoods, jax.random.normal(key, (100, 50)), 100.0),
    }
    adaptive = rbo.double_loop(rbo.adanorm(0.1), rbo.parts.zero(), rbo.adanorm(0.1))
    figure, axes = report.panels(2)
    rows, scores = [], {}
    for panel, (title, args) in zip(axes, cases.items(), strict=True):
        losses, data, _ = args
        uniform, identity = jnp.full(len(data), 1 / len(data)), jnp.eye(data.shape[-1])
        plain = rbo.minimize(
            lambda s, *a: weighted(a[0], s, *a[1:]), identity, (uniform, *args), manifold=SPD
        )
        problem = rbo.Bilevel(game, weighted, rbo.Simplex(), SPD)
        runs = {
            "rbo.minimax": rbo.minimax(
                game,
                uniform,
                identity,
                args,
                x_manifold=rbo.Simplex(),
                y_manifold=SPD,
                history=True,
            ),
            "AdaRHD, v = 0": rbo.solve(
                problem, uniform, identity, args, solver=adaptive, max_steps=300, history=True
            ),
        }
        ends = {"one level: equal weights": (plain.x, plain)}
        for name, (estimate, sol) in (ends | {n: (s.y, s) for n, s in runs.items()}).items():
            each = losses(estimate, data)
            scores[f"{title}, {name}"] = float(each.max())
            rows.append([title, name, f"{each.mean():.3f}", f"{each.max():.3f}", sol.status])
        for name, sol in runs.items():
            rbo.plot.convergence({name: sol}, "grad_norm", ax=panel).set_xscale(
                "symlog", linthresh=1
            )
        panel.set(title=f"Robust {title}", ylabel="gradient norm", yscale="log")
    report.print_table(
        "Robust estimation", ["problem", "method", "mean loss", "worst loss", "status"], rows
    )
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
