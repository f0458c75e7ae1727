"""Every bilevel method on matrix similarity (n = 100, d = 10, r = 4), by time and oracle calls."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import matplotlib
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.similarity_problem import BATCHED, PROBLEM, Instance, make_instance, true_gradient

ROWS, BATCH = 100, 32


class Method(NamedTuple):
    solver: optax.GradientTransformationExtraArgs
    steps: int
    batched: bool = False


def methods() -> dict[str, Method]:
    return {
        "default": Method(rbo.implicit_lbfgs(), 100),
        "AdaRHD-CG": Method(rbo.adarhd(0.5), 1000),
        "AdaRHD-GD": Method(rbo.adarhd(0.5, "gd"), 1000),
        "AdaRHD-S": Method(rbo.adarhd_s(1.0), 1000),
        "RHGD-HINV": Method(rbo.rhgd(0.5, estimator="exact"), 1000),
        "RHGD-CG": Method(rbo.rhgd(0.5), 1000),
        "RHGD-NS": Method(rbo.rhgd(0.5, estimator=rbo.parts.neumann(1.0, 50)), 1000),
        "RHGD-AD": Method(rbo.rhgd(0.5, 50, estimator="unroll", lower_learning_rate=2.0), 1000),
        "RieBO": Method(rbo.riebo(0.5), 1000),
        "RF2SA": Method(rbo.rf2sa(1.0, lower_learning_rate=2.0), 1000),
        "default, batches": Method(rbo.adaptive_soba(), 10_000, True),
        "RSHGD-HINV": Method(rbo.rshgd(0.1, lower_learning_rate=0.5), 10_000, True),
        "RieSBO": Method(
            rbo.riesbo(0.1, lower_learning_rate=0.5, linear_learning_rate=2.0), 10_000, True
        ),
        "RF2SA, batches": Method(
            rbo.rf2sa(0.25, noise="both", penalty=10.0, lower_learning_rate=1.0), 10_000, True
        ),
    }


def draw_rows(key: Array) -> Array:
    return jax.random.randint(key, (BATCH,), 0, ROWS)


def _recording(upper: Any) -> Any:
    return lambda w, *rest: (upper(w, *rest), w)


_PROBLEMS = [
    rbo.Bilevel(_recording(p.upper), p.lower, p.x_manifold, p.y_manifold)
    for p in (PROBLEM, BATCHED)
]


def run(method: Method, instance: Instance, seed: int = 0) -> rbo.Solution:
    """All the method's steps, with each W as the history's aux."""
    return rbo.solve(
        _PROBLEMS[method.batched],
        instance.w0,
        instance.m0,
        (instance.x, instance.y),
        solver=method.solver,
        tol=1e-9,
        max_steps=method.steps,
        key=jax.random.key(seed),
        batches=draw_rows if method.batched else None,
        has_aux=True,
        history=True,
    )


def estimator_errors(instance: Instance) -> dict[str, list[tuple[int, float]]]:
    """For each estimator, the oracle calls and the relative error of its hypergradient at W0."""
    parts, data = rbo.parts, (instance.x, instance.y)
    truth = true_gradient(instance.w0, instance)
    solved = rbo.solve(PROBLEM, instance.w0, instance.m0, data, max_steps=0).y
    still, rule = parts.descent(optax.sgd(2.0), tol=1.0, min_steps=0), optax.sgd(2.0)
    families = {
        "cg": lambda k: (still, parts.cg(k, tol=0)),
        "Neumann": lambda k: (still, parts.neumann(2.0, k)),
        "adaptive gd": lambda k: (still, parts.gd(None, k)),
        "unrolled": lambda k: (still, parts.unrolled(k)),
        "penalty": lambda k: (parts.descent(rule, k), parts.penalty(1e4)),
    }
    errors: dict[str, list[tuple[int, float]]] = {name: [] for name in families}
    for name, family in families.items():
        for effort in (2, 8, 32, 128):
            lower, estimator = family(effort)
            link = rbo.hypergradient_link(PROBLEM, solved, lower=lower, estimator=estimator)
            h, state = link.update(None, link.init(instance.w0), instance.w0, args=data)
            error = np.linalg.norm(h - truth) / np.linalg.norm(truth)
            errors[name].append((int(sum(state.counts)), float(error)))
    return errors


def main(argv: Sequence[str] | None = None) -> None:
    options = report.options_for(__doc__, "method_comparison", argv)
    instance = make_instance(ROWS, 10, 4, options.seed)
    figure, (by_time, by_calls, by_effort) = report.panels(3)
    rows = []
    for index, (name, method) in enumerate(methods().items()):
        run(method, instance, options.seed)
        sol, seconds = report.timed(functools.partial(run, method, instance, options.seed))
        assert sol.history is not None
        steps = np.unique(np.geomspace(1, int(sol.steps), 100).round().astype(int))
        points = np.asarray(sol.history.aux)[steps]
        norms = [np.linalg.norm(true_gradient(w, instance)) for w in points]
        calls = np.sum(sol.history.counts, 0)[steps]
        style = {
            "c": matplotlib.colormaps["tab10"](index % 10),
            "ls": "--" if method.batched else "-",
        }
        by_calls.loglog(calls, norms, label=name, **style)
        by_time.loglog(seconds * calls / calls[-1], norms, **style)
        rows.append([name, sol.steps, calls[-1], f"{seconds:.3f}", f"{norms[-1]:.1e}", sol.status])
    report.print_table(
        "Matrix similarity, to a tolerance of 1e-9",
        ["method", "steps", "oracle calls", "seconds", "true gradient norm", "status"],
        rows,
    )
    for name, pairs in estimator_errors(instance).items():
        by_effort.loglog(*zip(*pairs, strict=True), "o-", label=name)
    by_time.set(xlabel="seconds, shared out by oracle calls", ylabel="true gradient norm")
    by_calls.set(xlabel="oracle calls")
    by_effort.set(xlabel="oracle calls", ylabel="relative error of one hypergradient")
    by_calls.legend(frameon=False, fontsize=7, ncols=2, loc="lower right")
    by_effort.legend(frameon=False)
    report.save(figure, options.figure)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
