"""Bounds, a lasso's hypergradient and the tuning of an elastic net, beside their peers.

Each peer is given the least effort that reaches the accuracy. Ours runs with its defaults, and
with bounds also at the loosest `tol` that reaches it.
"""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.signal
from jax import Array
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import Lasso, enet_path

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import fastest

with warnings.catch_warnings(action="ignore"):
    import jaxopt

VALUE_GAP, GRADIENT_ERROR = 1e-9, 1e-6
STEP_COUNTS = np.unique(np.geomspace(2, 5000, 70).astype(int)).tolist()


class Boxed(NamedTuple):
    fn: Callable[..., Array]
    start: np.ndarray
    args: tuple[Any, ...]
    bounds: tuple[Any, Any]


def squares(w: Array, inputs: Array, targets: Array) -> Array:
    return jnp.mean((inputs @ w - targets) ** 2) / 2


def regression(rows: int, columns: int, correlation: float, seed: int) -> tuple[Any, Any]:
    """Neighbouring columns correlate, one in 100 matters, and noise is a third of the signal."""
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(rows, columns))
    inputs = scipy.signal.lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], draws)
    signal = inputs @ np.where(
        rng.permutation(columns) < columns / 100, rng.normal(size=columns), 0
    )
    return inputs, signal + signal.std() / 3 * rng.normal(size=rows)


def boxed_problems() -> dict[str, Boxed]:
    def logistic(w: Array, inputs: Array, signs: Array) -> Array:
        return jnp.mean(jax.nn.softplus(-signs * (inputs @ w))) + 1e-4 * (w @ w)

    def dual(a: Array, kernel: Array) -> Array:
        return a @ (kernel @ a) / 2 - a.sum()

    def torsion(u: Array) -> Array:
        grid = jnp.pad(u.reshape(100, 100), 1)
        return sum(jnp.sum(jnp.diff(grid, axis=k) ** 2) for k in (0, 1)) / 2 - 5e-4 * u.sum()

    def valley(x: Array) -> Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    table, labels = load_breast_cancer(return_X_y=True)
    pixels, digits = load_digits(return_X_y=True)
    signs, pixels = 2.0 * (digits % 2) - 1, pixels / 16
    distances = np.sum(pixels**2, 1) + np.sum(pixels**2, 1)[:, None] - 2 * pixels @ pixels.T
    kernel = (np.exp(-0.1 * distances) + 1) * np.outer(signs, signs)
    edge = np.minimum(np.arange(1, 101), np.arange(100, 0, -1)) / 100
    room = np.minimum.outer(edge, edge).ravel()
    return {
        "Rosenbrock's valley in a box": Boxed(valley, np.full(20, -1.0), (), (-1.5, 0.8)),
        "logistic regression on raw columns": Boxed(
            logistic, np.zeros(30), (table, 2.0 * labels - 1), (-1, 1)
        ),
        "non-negative least squares": Boxed(
            squares, np.zeros(1000), regression(2000, 1000, 0.9, 0), (0, np.inf)
        ),
        "an SVM's dual, on digits": Boxed(dual, np.zeros(len(signs)), (kernel,), (0, 10)),
        "elastic torsion": Boxed(torsion, np.zeros(10_000), (), (-room, room)),
    }


def least_effort(
    run: Callable[[Any], Any], efforts: Iterable[Any], suffices: Callable[[Any], Any]
) -> tuple[float, float]:
    """The seconds of the first call, and of later ones at the first effort that suffices."""
    first = None
    for effort in efforts:
        result, seconds = report.timed(functools.partial(run, effort))
        first = first or seconds
        if suffices(result):
            return first, fastest(functools.partial(run, effort), 1 if seconds > 1 else 7)
    return first or math.inf, math.inf


def with_bounds(problem: Boxed) -> list[object]:
    fn, start, args = problem.fn, problem.start, jax.device_put(problem.args)
    low, high = (np.full(start.shape, side, float) for side in problem.bounds)
    evaluate = jax.jit(jax.value_and_grad(fn))

    def by_scipy(steps: int) -> np.ndarray:
        return scipy.optimize.minimize(
            lambda x: tuple(map(np.asarray, evaluate(x, *args))),
            start,
            jac=True,
            bounds=scipy.optimize.Bounds(low, high),
            options={"ftol": 0, "gtol": 0, "maxiter": steps, "maxfun": 50 * steps},
        ).x

    @jax.jit
    def by_jaxopt(args: Any, steps: Array) -> Array:
        solver = jaxopt.LBFGSB(fn, maxiter=steps, tol=0, implicit_diff=False, unroll=False)
        return solver.run(start, (low, high), *args).params

    @jax.jit
    def ours(args: Any, tol: Array | None) -> Array:
        return rbo.minimize(fn, start, args, bounds=(low, high), tol=tol).x

    def value(x: Any) -> float:
        return float(evaluate(x, *args)[0])

    best, first = report.timed(lambda: ours(args, None))
    least = min(value(best), value(by_scipy(STEP_COUNTS[-1])))

    def suffices(x: Any) -> bool:
        return value(x) - least <= VALUE_GAP * (value(start) - least)

    # Doubling finds out cheaply whether a peer gets there at all.
    def counts(run: Callable[[int], Any]) -> list[int]:
        enough = next((n for n in STEP_COUNTS[6::7] if suffices(run(n))), 0)
        return [n for n in STEP_COUNTS if enough / 2.5 < n <= enough]

    peers = [
        least_effort(run, counts(run), suffices)[1]
        for run in (by_scipy, functools.partial(by_jaxopt, args))
    ]
    time.sleep(0.5)  # NumPy's BLAS threads spin for a while after their last call.
    tols = 10 ** np.arange(2, -12, -0.25)
    own = [
        least_effort(functools.partial(ours, args), each, suffices)[1] for each in (tols, [None])
    ]
    ratios = (f"{min(peers) / seconds:.1f}" for seconds in own)
    return [start.size, f"{first:.1f}", *map(_milliseconds, own + peers), *ratios]


def validation(x: Array, w: Array, *data: Array) -> Array:
    return squares(w, *data[2:])


LASSO = rbo.Bilevel(
    validation, lambda x, w, *data: squares(w, *data[:2]), y_penalty=lambda x, *_: rbo.L1(x)
)


def halves(rows: int, columns: int, correlation: float) -> tuple[Any, ...]:
    inputs, targets = regression(2 * rows, columns, correlation, 1)
    return inputs[:rows], targets[:rows], inputs[rows:], targets[rows:]


def lasso_hypergradient(correlation: float, share: float) -> list[object]:
    inputs, targets, held_inputs, held_targets = data = halves(1000, 5000, correlation)
    weight, start = share * np.abs(targets @ inputs).max() / len(inputs), np.zeros(5000)
    w = Lasso(weight, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(inputs, targets).coef_
    kept, residuals = inputs[:, w != 0], held_inputs @ w - held_targets
    truth = -residuals @ held_inputs[:, w != 0] @ np.linalg.solve(kept.T @ kept, np.sign(w[w != 0]))

    @functools.partial(jax.jit, static_argnums=0)
    def by_jaxopt(accelerated: bool, data: Any, tol: Array) -> Array:
        solver = jaxopt.ProximalGradient(
            squares,
            jaxopt.prox.prox_lasso,
            maxiter=20_000,
            tol=tol,
            acceleration=accelerated,
            implicit_diff_solve=functools.partial(jaxopt.linear_solve.solve_bicgstab, tol=tol),
        )

        def outer(x: Array) -> Array:
            return squares(solver.run(start, x, *data[:2]).params, *data[2:])

        return jax.grad(outer)(weight)

    def suffices(gradient: Array) -> Array:
        return abs(gradient - truth) <= GRADIENT_ERROR * abs(truth)

    data, tols = jax.device_put(data), 10.0 ** -np.arange(4, 13)
    peer = min(
        least_effort(functools.partial(by_jaxopt, accelerated, data), tols, suffices)[1]
        for accelerated in (True, False)
    )
    own = least_effort(lambda _: rbo.hypergradient(LASSO, weight, start, data), [None], suffices)
    seconds = (f"{t:.2f}" for t in (*own, peer))
    return [correlation, share, np.count_nonzero(w), *seconds, f"{peer / own[1]:.1f}"]


def elastic_net(rows: int, columns: int, correlation: float) -> list[object]:
    inputs, targets, held_inputs, held_targets = data = halves(rows, columns, correlation)
    by_columns = np.asfortranarray(inputs)

    def grid() -> float:
        def along(ratio: float) -> float:
            path = enet_path(by_columns, targets, l1_ratio=ratio, alphas=100)[1]
            return np.mean((held_inputs @ path - held_targets[:, None]) ** 2, 0).min() / 2

        with warnings.catch_warnings(action="ignore"):
            return min(map(along, np.linspace(0.1, 1, 10)))

    problem = rbo.Bilevel(
        validation,
        lambda x, w, *data: squares(w, *data[:2]) + jnp.exp(x[1]) * (w @ w) / 2,
        y_penalty=lambda x, *_: rbo.L1(jnp.exp(x[0])),
    )
    best, peer = report.timed(grid)
    time.sleep(0.5)
    start = np.full(2, np.log(np.abs(targets @ inputs).max() / rows / 10))
    solve = functools.partial(rbo.solve, problem, start, np.zeros(columns), jax.device_put(data))
    sol, first = report.timed(solve)
    steps = range(2, int(sol.steps) + 2, 2)
    level = least_effort(lambda n: solve(max_steps=n), steps, lambda sol: sol.value <= best)[1]
    whole = fastest(solve, 1)
    seconds = (f"{t:.2f}" if t < math.inf else "not reached" for t in (first, level, whole, peer))
    ratios = (f"{peer / t:.1f}" for t in (level, whole))
    return [
        f"{rows:,} x {columns:,}",
        correlation,
        sol.status,
        f"{sol.value / best:.5f}",
        *seconds,
        *ratios,
    ]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.1f}" if seconds < math.inf else "gave up"


def bounds_table() -> None:
    header = ["problem", "unknowns", "first call s", "ms with tol", "default ms", "SciPy ms"]
    header += ["JAXopt ms", "ratio with tol", "default ratio"]
    rows = [[name, *with_bounds(problem)] for name, problem in boxed_problems().items()]
    report.print_table("Minimising within bounds", header, rows)


def lasso_table() -> None:
    header = ["correlation", "share of the greatest weight", "support", "first call s", "s"]
    rows = [lasso_hypergradient(*case) for case in ((0.0, 0.05), (0.6, 0.02), (0.9, 0.02))]
    report.print_table(
        "A lasso and its hypergradient, 1,000 x 5,000", [*header, "JAXopt s", "ratio"], rows
    )


def tuning_table() -> None:
    header = ["data", "correlation", "status", "error over the grid's", "first call s"]
    header += ["s to the grid's error", "s to the end", "grid s", "ratio", "ratio to the end"]
    rows = [elastic_net(*case) for case in ((200, 1000, 0.6), (1000, 5000, 0.6), (1000, 5000, 0.9))]
    report.print_table("Tuning an elastic net", header, rows)


def main(seeds: int) -> None:
    with jax.enable_x64(True):
        bounds_table()
        lasso_table()
        tuning_table()
