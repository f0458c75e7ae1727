"""Embed a tree in the hyperbolic plane, which has room for it where the flat plane has not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo


def stress(points: Array, space: rbo.Manifold, first: Array, second: Array, hops: Array) -> Array:
    return jnp.mean((space.dist(points[first], points[second]) / hops - 1) ** 2)


def hops_between(a: int, b: int) -> int:
    """In the binary tree where node k has the children 2k and 2k + 1."""
    return 0 if a == b else 1 + hops_between(min(a, b), max(a, b) // 2)


def main() -> None:
    jax.config.update("jax_enable_x64", True)  # The leaves end up very close to the boundary.
    nodes = np.arange(1, 64)
    first, second = np.triu_indices(len(nodes), 1)
    hops = np.vectorize(hops_between)(nodes[first], nodes[second])
    depth = np.floor(np.log2(nodes))
    angle = 2 * np.pi * (nodes + 0.5) / 2**depth
    start = 0.05 * depth[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    for space in (rbo.Euclidean(axes=1), rbo.PoincareBall()):
        sol = rbo.minimize(stress, start, (space, first, second, hops), manifold=space)
        print(f"{type(space).__name__}, {sol.status}; relative distortion: {sol.value**0.5:.3f}")


if __name__ == "__main__":
    main()
