"""A Karcher mean as a layer: learn the weights whose mean ignores corrupted matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo

SPD = rbo.SPD()


def spread(mean: Array, matrices: Array, weights: Array) -> Array:
    return weights @ SPD.squared_dist(mean, matrices) / 2


def karcher_mean(matrices: Array, weights: Array, tol: float | None = None) -> Array:
    start = jnp.tensordot(weights, matrices, 1)
    return rbo.minimize(spread, start, (matrices, weights), manifold=SPD, tol=tol).x


def make_matrices(count: int, size: int, seed: int = 0) -> NDArray:
    """Sample covariances whose truth is the identity."""
    samples = np.random.default_rng(seed).normal(size=(count, size, 2 * size))
    return samples @ samples.mT / (2 * size)


def main() -> None:
    matrices = jnp.asarray(make_matrices(count=8, size=5))
    matrices = matrices.at[:2, 0, 0].add(1000)

    def loss(logits: Array) -> Array:
        return SPD.squared_dist(karcher_mean(matrices, jax.nn.softmax(logits)), jnp.eye(5))

    tx = optax.adam(0.2)

    @jax.jit
    def step(logits: Array, state: optax.OptState) -> tuple[Array, optax.OptState]:
        updates, state = tx.update(jax.grad(loss)(logits), state)
        return optax.apply_updates(logits, updates), state

    logits = jnp.zeros(8)
    state = tx.init(logits)
    for _ in range(100):
        logits, state = step(logits, state)
    print(f"weight on the two corrupted matrices: {jax.nn.softmax(logits)[:2].sum():.3f}")


if __name__ == "__main__":
    main()
