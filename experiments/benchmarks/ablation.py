"""What each pass is worth on the work that it exists for: all passes on, and that one off."""

import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks import kinks
from experiments.benchmarks.growth import leafwise
from experiments.benchmarks.measure import fastest, in_new_process
from experiments.similarity_problem import PROBLEM, make_instance
from jaxopt_rbo import portfolio
from jaxopt_rbo._jaxprs.switch import PASSES, VARIABLE
from jaxopt_rbo.homotopy import estimators
from jaxopt_rbo.natural import evolution, recentring

Work = Callable[[], rbo.Solution]


def _normal(*shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in shapes]


def _misfit(body: list[Array], head: Array, inputs: Array, targets: Array) -> Array:
    for weight in body:
        inputs = jnp.tanh(inputs @ weight / len(weight) ** 0.5)
    return jnp.mean((inputs @ head - targets) ** 2)


def ridge_head() -> Work:
    """The lower level's loops vary the head alone, so the features need not be in them."""
    *body, inputs, targets = _normal((128, 128), (128, 64), (2, 2000, 128), (2, 2000))
    problem = rbo.Bilevel(
        lambda x, y, a, b: _misfit(x, y, a[0], b[0]),
        lambda x, y, a, b: _misfit(x, y, a[1], b[1]) + 1e-2 * y @ y,
    )
    head = jnp.zeros(64)
    return lambda: rbo.solve(problem, body, head, (inputs, targets), max_steps=10, tol=0)


def similarity() -> Work:
    """As it is written, it multiplies the data by itself in every call."""
    w, m, *data = jax.device_put(make_instance(1000, 50, 20, 0))
    return lambda: rbo.solve(PROBLEM, w, m, data, tol=1e-2)


def rugged_search() -> Work:
    """The objective costs about as much as its random draws do."""
    start = jnp.full(10, 3.0)
    return lambda: rbo.search(_rastrigin, start, scale=2.0, budget=20_000)


def _rastrigin(x: Array) -> Array:
    return jnp.sum(x**2 - 10 * jnp.cos(2 * jnp.pi * x))


def logistic_regression() -> Work:
    """Nearly all of its time goes on products of a matrix and a vector."""
    inputs, scores = _normal((10_000, 300), (10_000,))
    start, args = jnp.zeros(300), (inputs, jnp.sign(scores))

    def loss(w: Array, inputs: Array, labels: Array) -> Array:
        return jax.nn.softplus(-labels * (inputs @ w)).mean()

    return lambda: rbo.minimize(loss, start, args, max_steps=20, tol=0)


def ridge_paths() -> Work:
    """Each lane takes its own number of steps, and its own branches."""
    inputs, noise, truth = _normal((64, 2, 100, 20), (64, 2, 100), (20,))
    targets = inputs @ truth + 5 * noise
    problem = rbo.Bilevel(
        lambda x, y, a, b: jnp.mean((a[0] @ y - b[0]) ** 2),
        lambda x, y, a, b: jnp.mean((a[1] @ y - b[1]) ** 2) + jnp.exp(x) * y @ y,
    )
    run = jax.jit(jax.vmap(lambda *data: rbo.solve(problem, 0.0, jnp.zeros(20), data)))
    return lambda: run(inputs, targets)


def many_leaves() -> Work:
    """Apart, each leaf is a retraction to compile."""
    targets, start = _normal(*[(8, 3)] * 40), [jnp.eye(8, 3)] * 40
    return lambda: rbo.minimize(
        leafwise, start, (targets,), manifold=rbo.Stiefel(), max_steps=20, tol=0
    )


def sparse_hypergradient() -> Work:
    """One coefficient in eight is not zero, so Hessian products need few of the columns."""
    data, start = jax.device_put(kinks.halves(1000, 5000, 0.6)), jnp.zeros(5000)
    return lambda: rbo.solve(kinks.LASSO, 0.05, start, data, max_steps=0, tol=0)


WORK = [
    ("staging", "solve: matrix similarity, n = 1000", similarity),
    ("staging", "solve: a ridge head on a network, 10 steps", ridge_head),
    ("products", "minimize: logistic regression, 10,000 x 300, 20 steps", logistic_regression),
    ("lanes", "vmap of solve: 64 ridge penalties", ridge_paths),
    ("packing", "minimize: 40 Stiefel leaves, 20 steps", many_leaves),
    ("columns", "solve: a lasso's hypergradient, 1,000 x 5,000", sparse_hypergradient),
    ("draws", "search: Rastrigin in 10 unknowns", rugged_search),
]


def _from_jax(seed: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    return jax.random.normal(jax.random.wrap_key_data(seed), shape, dtype)


def seconds(work: Callable[[], Work], without: str | None) -> tuple[float, float]:
    """Of the first call, and of a later one. It changes its process for good."""
    os.environ[VARIABLE] = ",".join(name for name in PASSES if name != without)
    if without == "draws":
        for module in portfolio, evolution, recentring, estimators:
            vars(module)["normal"] = _from_jax
    run = work()
    return report.timed(run)[1], fastest(run, 3)


def main(seeds: int) -> None:
    rows = []
    for name, title, work in WORK:
        on, off = (in_new_process(seconds, work, without) for without in (None, name))
        first = f"{on[0]:.1f}", f"{off[0]:.1f}", f"{off[0] / on[0]:.1f}"
        later = f"{1e3 * on[1]:.1f}", f"{1e3 * off[1]:.1f}", f"{off[1] / on[1]:.1f}"
        rows.append([name, title, *first, *later])
    report.print_table(
        "Each pass on and off; a ratio is off over on",
        ["pass", "work", "first call, s", "off", "ratio", "later call, ms", "off", "ratio"],
        rows,
    )
