"""The Gaussian with a structured precision factor."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.loop.inputs import as_draws, as_setting, check_choice
from jaxopt_rbo.manifolds.layout import as_point
from jaxopt_rbo.natural.groups.base import Factor
from jaxopt_rbo.natural.structures import Structure, automatic, check_structure
from jaxopt_rbo.natural.vectors import real_leaves, to_tree, to_variances, to_vector, to_vector_like

_DENSE_UP_TO, _RANK = 256, 8


def identity_factor(structure: Structure | None, size: int, dtype: jnp.dtype) -> Factor:
    """That of this structure, or of the default one for optimisation and inference."""
    return (structure or automatic(size, _DENSE_UP_TO, _RANK)).identity(size, dtype)


class Gaussian(eqx.Module):
    """A normal distribution over pytrees, with covariance `K^T K` for a structured K.

    Args:
        mean: any pytree.
        structure: the pattern of K; by default `Full()` for up to 256 unknowns.
        scale: the standard deviation of every entry.
    """

    mean: PyTree
    factor: Factor

    def __init__(
        self, mean: PyTree, structure: Structure | Factor | None = None, scale: ArrayLike = 1.0
    ):
        self.mean = as_point(mean, "mean")
        if isinstance(structure, Factor):
            self.factor = structure
            return
        check_structure(structure, optional=True)
        leaves = real_leaves(self.mean)
        if not (size := sum(leaf.size for leaf in leaves)):
            raise ValueError(f"mean holds no numbers: got {mean!r}.")
        identity = identity_factor(structure, size, jnp.result_type(*leaves))
        self.factor = identity.scaled(as_setting(scale, "scale"))

    @property
    def _one(self) -> Factor:
        require_one(sum(leaf.size for leaf in real_leaves(self.mean)) == self.factor.size)
        return self.factor

    def sample(self, key: Array, n: int | None = None) -> PyTree:
        """n points, along a new first axis of every leaf; without n, one point."""
        key, lead = as_draws(key, n)
        noise = jax.random.normal(key, (*lead, self.factor.size), self.factor.dtype)
        return to_tree(self.mean, self._one.colour(to_vector(self.mean), noise))

    def log_prob(self, x: PyTree) -> Array:
        """The log density at one point."""
        root = self._one.inverse()
        offset = to_vector_like(self.mean, x, "x") - to_vector(self.mean)
        return log_density(self.factor, root.apply_transposed(offset))

    def entropy(self) -> Array:
        return self.factor.log_det() + self.factor.size * math.log(2 * math.pi * math.e) / 2

    @property
    def variance(self) -> PyTree:
        """The marginal variances, in the structure of the mean."""
        return to_variances(self.mean, self._one.variances())

    def covariance_product(self, v: PyTree) -> PyTree:
        return to_tree(self.mean, self.factor.covariance_times(to_vector_like(self.mean, v, "v")))

    def precision_product(self, v: PyTree) -> PyTree:
        root, vector = self.factor.inverse(), to_vector_like(self.mean, v, "v")
        return to_tree(self.mean, root.apply(root.apply_transposed(vector)))

    def step(
        self,
        gradient: PyTree,
        hessian: Callable[[PyTree], PyTree],
        learning_rate: ArrayLike,
        *,
        gamma: ArrayLike = 1.0,
        form: str = "precision",
        map: str = "polynomial",
        probes: int | None = None,
        seed: ArrayLike = 0,
    ) -> Gaussian:
        """One unclipped natural-gradient step on `E[loss] - gamma * entropy`.

        Args:
            gradient: the loss's expected gradient.
            hessian: a function that multiplies a pytree by its expected Hessian.
            learning_rate: the step size of both the mean and the factor.
            gamma: 1 for optimisation and inference, 0 for search.
            form: "precision" for `B <- B h(M)`, or "covariance" for `K <- h(-M) K`.
            map: "polynomial" for `h(M) = I + M + M^2 / 2`, or "expm".
            probes: the random products that estimate the entries outside dense rows and columns.
                By default there is one for each unknown, which is exact but not of linear cost.
            seed: an integer that chooses their signs. Change it at each step.
        """
        if not callable(hessian):
            raise TypeError("hessian must be a function, such as lambda v: matrix @ v.")
        check_choice(form, "form", ("precision", "covariance"))
        check_choice(map, "map", ("polynomial", "expm"))
        move, step = natural_step(
            self._one,
            to_vector_like(self.mean, gradient, "gradient"),
            lambda v: to_vector_like(self.mean, hessian(to_tree(self.mean, v)), "hessian(v)"),
            (as_setting(learning_rate, "learning_rate"), gamma),
            (probes or self.factor.size, seed),
        )
        mean = to_tree(self.mean, to_vector(self.mean) + move)
        return Gaussian(mean, self.factor.moved(step, form, map))


def require_one(is_one: bool) -> None:
    if not is_one:
        raise ValueError(
            "This is a batch of distributions, from jax.vmap or rbo.sweep. Use it under jax.vmap "
            "too, as in jax.vmap(lambda q: q.variance)(batch)."
        )


def natural_step(
    factor: Factor,
    gradient: Array,
    hessian: Operator,
    rates: tuple[Array, ArrayLike],
    probing: tuple[int, ArrayLike],
) -> tuple[Array, Factor]:
    """The move of the mean and the factor's step M, given (beta, gamma) and (probes, seed)."""
    rate, gamma = rates
    step = (factor.curvature(hessian, *probing) - factor.unit() * gamma) * rate
    return -rate.astype(gradient.dtype) * factor.covariance_times(gradient), step


def log_density(factor: Factor, noise: Array) -> Array:
    """The log density at `mean + K^T noise`."""
    return -(jnp.sum(noise**2, -1) + factor.size * math.log(2 * math.pi)) / 2 - factor.log_det()
