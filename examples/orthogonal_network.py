"""Train a deep network whose hidden weights stay orthogonal, in an ordinary optax loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo


class Network(eqx.Module):
    lift: Array
    biases: Array
    head: Array
    hidden: Array = rbo.manifold_field(rbo.Stiefel())

    def __init__(self, depth: int, width: int, key: Array) -> None:
        keys = jax.random.split(key)
        self.lift = jax.random.normal(keys[0], (2, width))
        self.hidden = rbo.Stiefel().random_point(keys[1], (depth, width, width))
        self.biases, self.head = jnp.zeros((depth, width)), jnp.zeros(width)

    def __call__(self, points: Array) -> Array:
        features = points @ self.lift
        for weight, bias in zip(self.hidden, self.biases, strict=True):
            features = jnp.tanh(features @ weight + bias)
        return features @ self.head


def two_spirals(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    labels, radius = rng.integers(0, 2, count), rng.uniform(0.2, 1.5, count)
    angle = 6 * radius + np.pi * labels + 0.15 * rng.normal(size=count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return jnp.asarray(points), jnp.asarray(labels)


def loss(network: Network, points: Array, labels: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(network(points), labels).mean()


def main() -> None:
    rng, network = np.random.default_rng(0), Network(depth=8, width=16, key=jax.random.key(0))
    schedule = optax.cosine_decay_schedule(2e-2, 1500)
    tx = rbo.riemannian(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule)))

    @jax.jit
    def step(network: Network, state: optax.OptState, *batch: Array) -> tuple:
        updates, state = tx.update(jax.grad(loss)(network, *batch), state, network)
        return optax.apply_updates(network, updates), state

    state = tx.init(network)
    for _ in range(1500):
        network, state = step(network, state, *two_spirals(128, rng))
    points, labels = two_spirals(2000, rng)
    print(f"weights orthogonal: {rbo.Stiefel().contains(network.hidden).all()}")
    print(f"test accuracy: {jnp.mean((network(points) > 0) == labels):.3f}")


if __name__ == "__main__":
    main()
