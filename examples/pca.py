"""Principal components, as the subspace that holds the most variance."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import jaxopt_rbo as rbo


def lost_variance(basis: Array, covariance: Array) -> Array:
    return jnp.trace(covariance) - jnp.sum(basis * (covariance @ basis))


def make_problem(features: int, components: int, seed: int = 0) -> tuple[NDArray, NDArray]:
    """A random start, and the covariance of data with a slowly falling spectrum."""
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(3 * features, features)) * np.arange(1, features + 1) ** -0.25
    return np.linalg.qr(rng.normal(size=(features, components)))[0], np.cov(data.T)


def main() -> None:
    start, covariance = make_problem(features=100, components=10)
    sol = rbo.minimize(lost_variance, start, (covariance,), manifold=rbo.Grassmann())
    exact = jnp.linalg.eigh(covariance)[1][:, -10:]
    print(f"{sol.status} in {sol.steps} steps")
    print(f"distance to the top eigenvectors: {rbo.Grassmann().dist(sol.x, exact):.1e}")


if __name__ == "__main__":
    main()
