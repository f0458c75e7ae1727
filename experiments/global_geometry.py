"""Global search beyond flat space: a rotation among outliers, and a bilevel problem's outer level.

In the registration, restarted L-BFGS gets the same evaluations, a gradient counting as three.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import report

ROTATIONS = rbo.SpecialOrthogonal()
SIZE, POINTS, OUTLIERS, WIDTH, BUDGET = 6, 100, 60, 0.15, 6000


def mismatch(rotation: Array, source: Array, target: Array) -> Array:
    """The Cauchy loss, which has a dip wherever any one pair happens to meet."""
    squared = jnp.sum((source @ rotation.T - target) ** 2, 1)
    return jnp.mean(jnp.log1p(squared / WIDTH**2))


@jax.jit
def register(key: Array) -> dict[str, Array]:
    """How far above the true rotation's value each method ends."""
    keys = iter(jax.random.split(key, 6))
    truth = ROTATIONS.random_point(next(keys), (SIZE, SIZE))
    source, strays = jax.random.normal(next(keys), (2, POINTS, SIZE))
    matched = source @ truth.T + 0.02 * jax.random.normal(next(keys), source.shape)
    data = source, matched.at[:OUTLIERS].set(strays[:OUTLIERS])
    starts = ROTATIONS.random_point(next(keys), (BUDGET // 30, SIZE, SIZE))

    def restart(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, spent, best = carry
        sol = rbo.minimize(mismatch, starts[count], data, manifold=ROTATIONS, tol=1e-3)
        return count + 1, spent + 3 * sol.counts.gradients, jnp.minimum(best, sol.value)

    first = jnp.int32(0), jnp.int32(0), mismatch(starts[0], *data)
    restarted = jax.lax.while_loop(lambda carry: carry[1] < BUDGET, restart, first)[2]
    found = rbo.search(mismatch, starts[0], data, manifold=ROTATIONS, budget=BUDGET, key=next(keys))
    return {
        "search": found.value - mismatch(truth, *data),
        "restarted minimize": restarted - mismatch(truth, *data),
    }


def phase_error(frequencies: Array, weights: Array, times: Array, signal: Array) -> Array:
    return jnp.mean((_waves(frequencies, times[1]) @ weights - signal[1]) ** 2)


def fit_error(frequencies: Array, weights: Array, times: Array, signal: Array) -> Array:
    return (
        jnp.mean((_waves(frequencies, times[0]) @ weights - signal[0]) ** 2)
        + 1e-3 * weights @ weights
    )


def _waves(frequencies: Array, times: Array) -> Array:
    phases = times[:, None] * frequencies
    return jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], 1)


def tune_frequencies(seed: int) -> dict[str, rbo.Solution]:
    """Two sinusoids' frequencies on top, and their amplitudes below."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(-3, 3, (2, 60))
    data = times, np.sin(5 * times) + 0.7 * np.cos(8 * times) + 0.05 * rng.normal(size=times.shape)
    problem, y0 = rbo.Bilevel(phase_error, fit_error), np.zeros(4)
    stuck = rbo.solve(problem, [1.0, 2.5], y0, data, solver=rbo.adarhd(), tol=1e-3)
    moved = rbo.search(rbo.outer_objective(problem, y0), stuck.x, data, scale=3.0, budget=2000)
    return {
        "AdaRHD": stuck,
        "search, then AdaRHD": rbo.solve(problem, moved.x, y0, data, solver=rbo.adarhd(), tol=1e-3),
    }


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = report.parser_for(__doc__, "global_geometry.png")
    parser.add_argument("--seeds", type=report.count, default=100, help="registrations")
    options = parser.parse_args(argv)
    gaps = jax.lax.map(register, jax.random.split(jax.random.key(100), options.seeds))
    scores = {name: float(np.mean(gap < 0.01)) for name, gap in gaps.items()}
    report.print_table(
        "Registration",
        ["method", "finds the rotation"],
        [[k, f"{v:.2f}"] for k, v in scores.items()],
    )
    figure, (left, right) = report.panels(2)
    left.hist(list(gaps.values()), 20, label=list(gaps))
    left.set(title="Registration", xlabel="value above the true rotation's", ylabel="runs")
    left.legend(frameon=False)

    rows = []
    for name, sol in tune_frequencies(0).items():
        scores[name] = float(sol.value)
        rows.append([name, np.round(sol.x, 2), f"{sol.value:.4f}", sol.status])
        right.scatter(*np.sort(np.abs(sol.x)), label=f"{name}: {sol.value:.3f}")
    right.set(title="Frequencies; the truth is (5, 8)", xlim=(0, 10), ylim=(0, 10))
    right.legend(frameon=False)
    report.print_table("Bilevel", ["method", "frequencies", "held-out error", "status"], rows)
    report.save(figure, options.figure)
    return scores


if __name__ == "__main__":
    main()
