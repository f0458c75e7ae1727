"""Recover phases from noisy measurements of some of their differences."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo


def disagreement(phases: Array, first: Array, second: Array, ratios: Array) -> Array:
    return -jnp.sum(jnp.real(jnp.conj(phases[first]) * ratios * phases[second]))


def make_problem(count: int, seed: int = 0) -> tuple[NDArray, NDArray, tuple[NDArray, ...]]:
    """A random start, the truth, and ten random edges for each phase."""
    rng = np.random.default_rng(seed)
    start, truth = np.exp(2j * np.pi * rng.random((2, count)))
    first = np.repeat(np.arange(count), 10)
    second = (first + rng.integers(1, count, len(first))) % count
    noise = np.exp(0.3j * rng.normal(size=len(first)))
    return start, truth, (first, second, noise * truth[first] / truth[second])


def main() -> None:
    start, truth, edges = make_problem(count=1000)
    sol = rbo.minimize(disagreement, start, edges, manifold=rbo.ComplexCircle())
    # Differences leave one common phase open.
    errors = np.angle(sol.x / truth / np.mean(sol.x / truth))
    print(f"{sol.status} in {sol.steps} steps")
    print(f"mean error in degrees: {np.degrees(np.abs(errors).mean()):.1f}")


if __name__ == "__main__":
    main()
