"""Recover a 20,000 x 20,000 matrix of low rank from a million of its entries."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo

Factors = tuple[NDArray, NDArray]


def entries(factors: tuple[Array, Array] | Factors, rows: NDArray, columns: NDArray) -> Array:
    left, right = factors
    return jnp.sum(left[rows] * right[columns], -1)


def misfit(factors: tuple[Array, Array], rows: NDArray, columns: NDArray, seen: NDArray) -> Array:
    return jnp.sum((entries(factors, rows, columns) - seen) ** 2) / 2


def make_problem(
    size: int, rank: int, count: int, condition: float, seed: int = 0
) -> tuple[Factors, Factors, tuple[NDArray, ...]]:
    """A random start, the true factors, and the places and values of some entries."""
    rng = np.random.default_rng(seed)
    left, right = rng.normal(size=(2, size, rank)) * np.geomspace(1, condition**-0.5, rank)
    rows, columns = np.divmod(np.sort(rng.choice(size**2, count, replace=False)), size)
    seen = np.sum(left[rows] * right[columns], -1)
    first, second = rng.normal(size=(2, size, rank)) * (seen.var() / rank) ** 0.25
    return (first, second), (left, right), (rows, columns, seen)


def main() -> None:
    start, truth, data = make_problem(size=20_000, rank=4, count=10**6, condition=3)
    sol = rbo.minimize(misfit, start, data, manifold=rbo.LowRank())
    places = np.random.default_rng(1).integers(20_000, size=(2, 10**5))
    error = jnp.abs(entries(sol.x, *places) - entries(truth, *places)).max()
    print(f"{sol.status} in {sol.steps} steps")
    print(f"largest error in 100,000 other entries: {error:.1e}")


if __name__ == "__main__":
    main()
