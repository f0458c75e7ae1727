"""The untuned stochastic default beside tuned SOBA: hyper-cleaning on 5,000 MNIST images, float32.

SOBA runs 5,000 steps at each point of a 5 x 5 grid of step sizes. The target is the best validation
loss that any point ends with. We take the fewest steps, in multiples of 250, that end below it.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_rbo as rbo
from experiments import digits, hyper_cleaning, report
from experiments.benchmarks.measure import fastest
from experiments.digits import Images

BATCH, STEPS = 50, 5000
GRID = list(itertools.product((0.01, 0.03, 0.1, 0.3, 1.0), (10.0, 30.0, 100.0, 300.0, 1000.0)))


def upper(_: Array, weights: Array, batch: Images) -> Array:
    return digits.losses(weights, batch).mean()


def lower(trust: Array, weights: Array, batch: tuple[Array, Images]) -> Array:
    return hyper_cleaning.lower(trust[batch[0]], weights, batch[1], batch[1])


PROBLEM = rbo.Bilevel(upper, lower)


@jax.jit
def soba(x: Array, y: Array, data: rbo.LevelBatches, inner: float, outer: float) -> Array:
    """Dagreou, Ablin, Vaiter and Moreau (2022), with constant step sizes. Returns y."""

    def step(
        state: tuple[Array, Array, Array], picks: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array, Array], None]:
        x, y, v = state
        clean, noisy = (
            jax.tree.map(lambda a, i=i: a[i], d) for i, d in zip(picks, data, strict=True)
        )
        gradient, pull = jax.vjp(lambda x, y: jax.grad(lower, 1)(x, y, noisy), x, y)
        cross, product = pull(v)
        residual = product - jax.grad(upper, 1)(x, y, clean)
        return (x + outer * cross, y - inner * gradient, v - inner * residual), None

    counts = jnp.array([[len(jax.tree.leaves(level)[0])] for level in data])
    picks = jax.random.randint(jax.random.key(0), (2, STEPS), 0, counts)
    return jax.lax.scan(step, (x, y, jnp.zeros_like(y)), (picks[0], picks[1]))[0][1]


def make_problem() -> tuple[Array, Array, rbo.LevelBatches, Images]:
    train, clean = digits.load_mnist([4000], 0)
    levels = rbo.LevelBatches(clean, (jnp.arange(4000), hyper_cleaning.corrupt(train, 0)[0]))
    data = jax.tree.map(lambda a: a.reshape(-1, BATCH, *a.shape[1:]), levels)
    return jnp.zeros(4000), jnp.zeros((785, 10)), data, clean


def main(seeds: int) -> None:
    x0, y0, data, clean = make_problem()
    peer = functools.partial(soba, x0, y0, data)
    peer(*GRID[0])
    runs = [report.timed(functools.partial(peer, *sizes)) for sizes in GRID]
    losses = jnp.array([upper(x0, y, clean) for y, _ in runs])
    target, sizes = float(jnp.nanmin(losses)), GRID[int(jnp.nanargmin(losses))]
    best, grid = fastest(functools.partial(peer, *sizes), 3), sum(seconds for _, seconds in runs)

    def sampler(level: Any) -> Any:
        count = len(jax.tree.leaves(level)[0])
        return jax.tree_util.Partial(_pick, count_of=jnp.int32(count), level=level)

    rows = []
    for label, batches in (("stacked", data), ("sampled", rbo.LevelBatches(*map(sampler, data)))):
        ours = functools.partial(rbo.solve, PROBLEM, x0, y0, batches=batches, key=jax.random.key(0))
        reaching = (
            k for k in range(250, 4 * STEPS, 250) if upper(x0, ours(max_steps=k).y, clean) <= target
        )
        steps = next(reaching)
        seconds = fastest(functools.partial(ours, max_steps=steps), 3)
        rows.append(
            [label, steps, f"{seconds:.2f}", f"{best / seconds:.1f}", f"{grid / seconds:.0f}"]
        )
    report.print_table(
        f"SOBA's best: loss {target:.3f} at {sizes}, in {best:.2f} s; its grid took {grid:.1f} s",
        ["our batches", "steps", "seconds", "ratio to its best run", "ratio to its grid"],
        rows,
    )


def _pick(key: Array, count_of: Array, level: Any) -> Any:
    index = jax.random.randint(key, (), 0, count_of)
    return jax.tree.map(lambda a: a[index], level)
