"""Correct a robot's drifting path by the places that it has seen twice."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo

POSES = rbo.SpecialEuclidean()
NOISE = np.array([0.02, 0.02, 0.005])
"""Of a measurement: ahead and sideways in metres, and its angle."""


def errors(poses: Array, first: Array, second: Array, measured: Array) -> tuple[Array, Array]:
    """Those of the edges, and that of the first pose, which is held at the origin."""
    seen = POSES.relative(poses[first], poses[second])
    return POSES.to_vector(POSES.relative(measured, seen)) / NOISE, POSES.to_vector(
        poses[0]
    ) / NOISE


def make_problem(count: int, seed: int = 0) -> tuple[NDArray, NDArray, tuple[NDArray, ...]]:
    """The path by odometry alone, the true walk through a grid of streets, and the edges."""
    rng, side = np.random.default_rng(seed), int(count**0.5 / 3)
    places, headings = [0j], [1 + 0j]
    while len(places) < count:
        heading = headings[-1] * rng.choice([1, 1j, -1j], p=[0.7, 0.15, 0.15])
        if max(abs((place := places[-1] + heading).real), abs(place.imag)) <= side:
            places, headings = [*places, place], [*headings, heading]
    truth = POSES.from_vector(np.stack([np.real(places), np.imag(places), np.angle(headings)], 1))
    edges, last_seen = [(k, k + 1) for k in range(count - 1)], dict[complex, int]()
    for k, place in enumerate(places):
        edges += [(last_seen[place], k)] if place in last_seen else []
        last_seen[place] = k
    first, second = np.transpose(edges)
    noise = POSES.from_vector(NOISE * rng.normal(size=(len(edges), 3)))
    measured, start = np.asarray(POSES.relative(truth[first], truth[second]) @ noise), [np.eye(3)]
    for step in measured[: count - 1]:
        start.append(start[-1] @ step)
    return (
        np.asarray(POSES.nearest(jnp.asarray(np.array(start)))),
        np.asarray(truth),
        (first, second, measured),
    )


def main() -> None:
    start, truth, edges = make_problem(count=1000)
    sol = rbo.least_squares(errors, start, edges, manifold=POSES)
    before, after = (jnp.linalg.norm((x - truth)[:, :2, 2], axis=1).mean() for x in (start, sol.x))
    print(f"{sol.status} in {sol.steps} steps")
    print(f"mean error in metres: {before:.2f} by odometry, and now {after:.2f}")


if __name__ == "__main__":
    main()
