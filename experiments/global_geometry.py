"""Search beyond flat space: two problems over rotations, and a bilevel problem's outer level.

On rotations, restarted L-BFGS gets the same evaluations, a gradient counting as three.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments import report

ROTATIONS = rbo.SpecialOrthogonal()
BUDGET = 3000
WAVELENGTH, PHASE_NOISE, RANGE_NOISE = 0.19, 0.02, 0.05
"""In metres, cycles and metres."""
ANTENNAS = np.array([[2.0, 0, 0], [0, 1.5, 0], [0.5, 0.5, 1]])


def mismatch(rotation: Array, source: Array, target: Array) -> Array:
    """The Geman-McClure loss, which has a dip wherever any one pair happens to meet."""
    squared = jnp.sum((source @ rotation.T - target) ** 2, 1)
    return jnp.mean(squared / (squared + 0.1**2))


def point_pairs(truth: Array, key: Array) -> tuple[Array, Array]:
    """A hundred, of which 85 are outliers."""
    source, strays, noise = jax.random.normal(key, (3, 100, 3))
    return source, (source @ truth.T + 0.02 * noise).at[:85].set(strays[:85])


def attitude_misfit(rotation: Array, satellites: Array, ranges: Array, phases: Array) -> Array:
    """Coarse path differences, and precise ones that are known only up to whole wavelengths."""
    paths = ANTENNAS.astype(rotation.dtype) @ rotation.T @ satellites.T
    wrapped = (1 - jnp.cos(2 * jnp.pi * (paths / WAVELENGTH - phases))) / (
        2 * jnp.pi * PHASE_NOISE
    ) ** 2
    return jnp.mean(((paths - ranges) / RANGE_NOISE) ** 2 / 2 + wrapped)


def satellite_signals(truth: Array, key: Array) -> tuple[Array, Array, Array]:
    sky, coarse, fine = jax.random.normal(key, (3, 3, 8))
    satellites = (sky.at[2].set(jnp.abs(sky[2])) / jnp.linalg.norm(sky, axis=0)).T
    paths = ANTENNAS.astype(truth.dtype) @ truth.T @ satellites.T
    return satellites, paths + RANGE_NOISE * coarse, (paths / WAVELENGTH + PHASE_NOISE * fine) % 1


PROBLEMS: dict[str, tuple[Callable[..., Array], Callable[..., Any]]] = {
    "attitude from carrier phases": (attitude_misfit, satellite_signals),
    "registration among outliers": (mismatch, point_pairs),
}


@functools.partial(jax.jit, static_argnums=0)
def errors(name: str, key: Array) -> dict[str, Array]:
    """How far from the true rotation each method ends."""
    (fn, measure), keys = PROBLEMS[name], jax.random.split(key, 3)
    starts = ROTATIONS.random_point(keys[0], (BUDGET // 3 + 1, 3, 3))
    data = measure(truth := starts[-1], keys[1])

    def restart(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, spent, best = carry
        sol = rbo.minimize(
            fn, starts[count], data, manifold=ROTATIONS, tol=1e-2 * fn(starts[0], *data)
        )
        return (
            count + 1,
            spent + 3 * sol.counts.gradients,
            jnp.where(sol.value < fn(best, *data), sol.x, best),
        )

    first = jnp.int32(0), jnp.int32(0), starts[0]
    restarted = jax.lax.while_loop(lambda carry: carry[1] < BUDGET, restart, first)[2]
    found = rbo.search(fn, starts[0], data, manifold=ROTATIONS, budget=BUDGET, key=keys[2]).x
    ends = {"search": found, "restarted minimize": restarted}
    return {method: jnp.linalg.norm(end - truth) for method, end in ends.items()}


def successes(name: str, count: int, seed: int) -> dict[str, float]:
    keys = jax.random.split(jax.random.key(seed), count)
    ends = jax.lax.map(functools.partial(errors, name), keys)
    return {method: float(np.mean(error < 0.03)) for method, error in ends.items()}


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser_for(__doc__, "global_geometry.png")
    parser.add_argument(
        "--seeds", type=report.count, default=100, help="instances of each rotation problem"
    )
    options = parser.parse_args(argv)
    shares = {name: successes(name, options.seeds, 100) for name in PROBLEMS}
    figure, (left, right) = report.panels(2)
    methods = ["search", "restarted minimize"]
    for shift, method in zip((-0.2, 0.2), methods, strict=True):
        left.bar(np.arange(2) + shift, [row[method] for row in shares.values()], 0.4, label=method)
    left.set(
        title="Runs that find the rotation", xticks=[0, 1], xticklabels=list(shares), ylim=(0, 1.2)
    )
    left.legend(frameon=False, ncols=2)
    rows: list[list[Any]] = [
        [name, *(f"{row[m]:.2f}" for m in methods)] for name, row in shares.items()
    ]
    report.print_table("Runs that find the rotation", ["problem", *methods], rows)

    rows = []
    for name, sol in tune_frequencies(0).items():
        rows.append([name, np.round(sol.x, 2), f"{sol.value:.4f}", sol.status])
        right.scatter(*np.sort(np.abs(sol.x)), label=f"{name}: {sol.value:.3f}")
    right.set(title="Frequencies; the truth is (5, 8)", xlim=(0, 10), ylim=(0, 10))
    right.legend(frameon=False)
    report.print_table("Bilevel", ["method", "frequencies", "held-out error", "status"], rows)
    report.save(figure, options.figure)


if __name__ == "__main__":
    main()
