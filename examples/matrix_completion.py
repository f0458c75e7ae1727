"""Recover a matrix of low rank from 30% of its entries."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo


def misfit(matrix: Array, observed: Array, mask: Array) -> Array:
    return jnp.sum(jnp.where(mask, matrix - observed, 0) ** 2) / 2


def make_problem(size: int, rank: int, seed: int = 0) -> tuple[NDArray, NDArray, NDArray]:
    """The usual spectral start, the true matrix, and which of its entries are seen."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(size, rank)) @ rng.normal(size=(rank, size))
    mask = rng.random((size, size)) < 0.3
    left, values, right = np.linalg.svd(mask * truth / 0.3)
    return (left * values)[:, :rank] @ right[:rank], truth, mask


def main() -> None:
    start, truth, mask = make_problem(size=100, rank=5)
    sol = rbo.minimize(misfit, start, (mask * truth, mask), manifold=rbo.FixedRank(5))
    print(f"{sol.status} in {sol.steps} steps")
    print(f"largest error in a hidden entry: {np.abs(sol.x - truth)[~mask].max():.1e}")


if __name__ == "__main__":
    main()
