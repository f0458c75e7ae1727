"""Recover rotations from noisy measurements of some of their ratios."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo


def disagreement(rotations: Array, first: Array, second: Array, ratios: Array) -> Array:
    return jnp.sum((rotations[first] - ratios @ rotations[second]) ** 2) / 2


def nearest_rotations(matrices: NDArray) -> NDArray:
    left, _, right = np.linalg.svd(matrices)
    left[..., -1] *= np.linalg.det(left @ right)[..., None]
    return left @ right


def make_problem(count: int, seed: int = 0) -> tuple[NDArray, NDArray, tuple[NDArray, ...]]:
    """A rough start, the truth, and the edges of a ring with random chords."""
    rng = np.random.default_rng(seed)
    truth = nearest_rotations(rng.normal(size=(count, 3, 3)))
    first = np.tile(np.arange(count), 3)
    second = (first + np.append(np.ones(count, int), rng.integers(2, count, 2 * count))) % count
    ratios = truth[first] @ truth[second].mT + 0.05 * rng.normal(size=(len(first), 3, 3))
    start = nearest_rotations(truth + 0.4 * rng.normal(size=truth.shape))
    return start, truth, (first, second, nearest_rotations(ratios))


def main() -> None:
    start, truth, edges = make_problem(count=333)
    manifold = rbo.SpecialOrthogonal()
    sol = rbo.minimize(disagreement, start, edges, manifold=manifold)
    # Ratios leave one common rotation open.
    aligned = sol.x @ nearest_rotations(np.sum(sol.x.mT @ truth, 0))
    degrees = np.degrees(manifold.dist(aligned, jnp.asarray(truth)).mean() / np.sqrt(2))
    print(f"{sol.status} in {sol.steps} steps")
    print(f"mean error in degrees: {degrees:.1f}")


if __name__ == "__main__":
    main()
