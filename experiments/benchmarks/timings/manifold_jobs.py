"""For each manifold, a job that people use it for. Euclidean space and Grassmann have theirs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

import jaxopt_rbo as rbo
from examples import karcher_layer, matrix_completion, rotation_sync
from experiments.benchmarks import parametrisations as free
from experiments.benchmarks.timings import data
from experiments.benchmarks.timings.problems import Instance, Problem

Made = tuple[Any, tuple[Any, ...]]
"""A start in free variables, and the data."""


def _job(
    manifold: rbo.Manifold, point: Callable[[Any], Any], fn: Any, make: Callable[[Generator], Made]
) -> Problem:
    def instance(large: bool, rng: Generator) -> Instance:
        start, given = make(rng)
        return Instance(point(start), start, given)

    return Problem("minimize", fn, instance, manifold, point)


def _deblurring(images: Array, counts: Array, blur: Array) -> Array:
    """Poisson counts of blurred images, with a gamma prior."""
    rates = blur @ images @ blur.T
    return jnp.mean(rates - counts * jnp.log(rates) + 0.01 * (images - 10 * jnp.log(images)))


def _make_deblurring(rng: Generator) -> Made:
    blur = np.exp(-(np.subtract.outer(*[np.arange(28)] * 2) ** 2) / 4) / 3.5
    truth = 1 + 100 * data.images(28, 30, rng)[0].reshape(-1, 28, 28)
    return np.full(truth.shape, 2.0), (1.0 * rng.poisson(blur @ truth @ blur.T), blur)


def _make_max_cut(rng: Generator) -> Made:
    edges = np.triu(rng.random((600, 600)) < 0.05, 1)
    return rng.normal(size=(600, 35)), (1.0 * (edges | edges.T),)


def _topic_mixtures(shares: Array, counts: Array, topics: Array) -> Array:
    return -jnp.sum(counts * jnp.log(shares @ topics)) - 0.1 * jnp.sum(jnp.log(shares))


def _make_topic_mixtures(rng: Generator) -> Made:
    """Each image's ink as a mixture of 30 other images'."""
    topics, counts = np.split(data.images(14, 530, rng)[0], [30])
    topics = (topics + 1e-3) / (topics + 1e-3).sum(1, keepdims=True)
    return np.zeros((500, 30)), (counts, topics)


def _centroids(manifold: rbo.Manifold, point: Callable[[Any], Any]) -> Problem:
    def make(rng: Generator) -> Made:
        members = 2 * rng.normal(size=(300, 10)) + rng.normal(size=(20, 300, 10))
        return members[0], (jax.vmap(point)(members),)

    return _job(
        manifold, point, lambda x, members: manifold.squared_dist(x[None], members).mean(), make
    )


def _brockett(basis: Array, matrix: Array) -> Array:
    weights = jnp.arange(basis.shape[1], 0, -1, dtype=basis.dtype)
    return -jnp.sum(basis * (matrix @ basis), 0) @ weights


def _make_brockett(rng: Generator) -> Made:
    start = free.orthonormal(rng.normal(size=(784, 10)))
    return start, (np.cov(data.images(28, 4000, rng)[0].T),)


def _discriminant(kind: Any, fn: Any, directions: int) -> Problem:
    """Fisher's directions: the scatter between MNIST's classes, beside that within them."""
    pixels, labels = data.images(14, 4000, np.random.default_rng(0))
    means = np.stack([pixels[labels == k].mean(0) for k in range(10)])
    within = np.cov((pixels - means[labels]).T) + 1e-3 * np.eye(196)
    unmix = np.linalg.inv(np.linalg.cholesky(within)).T

    def make(rng: Generator) -> Made:
        return free.orthonormal(rng.normal(size=(196, directions))), (np.cov(means.T),)

    return _job(kind(within), lambda a: jnp.asarray(unmix) @ free.orthonormal(a), fn, make)


def _make_synchronisation(rng: Generator) -> Made:
    start, _, edges = rotation_sync.make_problem(2000, int(rng.integers(1000)))
    return start, edges


def _make_mean(rng: Generator) -> Made:
    matrices = data.class_covariances(8, rng)
    factor = np.linalg.cholesky(matrices.mean(0))
    start = np.tril(factor, -1) + np.diag(np.log(np.diag(factor)))
    return start, (matrices, np.full(10, 0.1))


def _median(mean: Array, matrices: Array, weights: Array) -> Array:
    return weights @ rbo.SPDLogEuclidean().dist(mean, matrices)


def _barycentre(mean: Array, matrices: Array, weights: Array) -> Array:
    return weights @ rbo.SPDBuresWasserstein().squared_dist(mean, matrices)


def _student_copula(correlation: Array, scores: Array) -> Array:
    """With five degrees of freedom."""
    factor = jnp.linalg.cholesky(correlation)
    radii = jnp.sum(jax.scipy.linalg.solve_triangular(factor, scores.T, lower=True) ** 2, 0)
    return jnp.log(jnp.diagonal(factor)).sum() + (5 + len(factor)) / 2 * jnp.log1p(radii / 5).mean()


def _make_copula(rng: Generator) -> Made:
    table = data.raw_table("breast_cancer", 2000, rng)[0][:, :-1]
    return np.zeros((30, 30)), ((table - table.mean(0)) / table.std(0),)


def _transport(plan: Array, costs: Array) -> Array:
    """Entropic transport, with a quadratic term that Sinkhorn's method could not take."""
    return jnp.sum(plan * (costs + 0.3 * jnp.log(plan) + plan))


def _make_transport(rng: Generator) -> Made:
    first, second = np.split(data.images(8, 200, rng)[0], 2)
    return np.zeros((100, 100)), (np.linalg.norm(first[:, None] - second[None], axis=-1),)


def _make_completion(rng: Generator) -> Made:
    start, truth, mask = matrix_completion.make_problem(300, 8, int(rng.integers(1000)))
    left, values, right = np.linalg.svd(start)
    factors = np.concatenate([left[:, :8], right[:8].T]) * np.sqrt(values[:8])
    return factors, (mask * (truth + 0.1 * rng.normal(size=truth.shape)), mask)


def _quadratic(basis: Array, matrix: Array) -> Array:
    return jnp.sum(basis * (matrix @ basis))


@functools.cache
def manifold_jobs() -> dict[str, Problem]:
    """By the job's name."""
    return {
        "Poisson deblurring": _job(rbo.Positive(), jnp.exp, _deblurring, _make_deblurring),
        "max-cut relaxation": _job(rbo.Sphere(), free.unit_rows, _quadratic, _make_max_cut),
        "topic mixtures": _job(
            rbo.Simplex(), jax.nn.softmax, _topic_mixtures, _make_topic_mixtures
        ),
        "centroids in the ball": _centroids(rbo.PoincareBall(), free.ball),
        "centroids on the hyperboloid": _centroids(rbo.Lorentz(), free.hyperboloid),
        "ordered components": _job(rbo.Stiefel(), free.orthonormal, _brockett, _make_brockett),
        "ordered discriminants": _discriminant(rbo.GeneralizedStiefel, _brockett, 6),
        "discriminant subspace": _discriminant(
            rbo.GeneralizedGrassmann, lambda *a: -_quadratic(*a), 6
        ),
        "synchronisation": _job(
            rbo.SpecialOrthogonal(),
            jax.vmap(free.orthonormal),
            rotation_sync.disagreement,
            _make_synchronisation,
        ),
        "Karcher mean": _job(rbo.SPD(), free.definite, karcher_layer.spread, _make_mean),
        "geometric median": _job(rbo.SPDLogEuclidean(), free.definite, _median, _make_mean),
        "barycentre": _job(rbo.SPDBuresWasserstein(), free.definite, _barycentre, _make_mean),
        "Student copula": _job(rbo.Correlation(), free.correlation, _student_copula, _make_copula),
        "regularised transport": _job(
            rbo.Couplings(rows=1), free.coupling, _transport, _make_transport
        ),
        "completion": _job(
            rbo.FixedRank(8), free.low_rank, matrix_completion.misfit, _make_completion
        ),
    }
