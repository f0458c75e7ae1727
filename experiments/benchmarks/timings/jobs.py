"""The jobs that are timed through every interface, small and large, and two tiny ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.random import Generator

import jaxopt_rbo as rbo
from examples.pca import lost_variance
from experiments.benchmarks.parametrisations import orthonormal, unit_rows
from experiments.benchmarks.timings import data
from experiments.benchmarks.timings.problems import Instance, Problem

RIDGE = 1e-4


def flat(start: Any, *given: Any, lower_start: Any = None) -> Instance:
    return Instance(start, start, given, lower_start)


def logistic(weights: Array, table: Array, labels: Array) -> Array:
    losses = optax.sigmoid_binary_cross_entropy(table @ weights, labels)
    return losses.mean() + RIDGE / 2 * weights @ weights


def _make_logistic(large: bool, rng: Generator) -> Instance:
    rows = data.raw_table(*(("digits", 20_000) if large else ("breast_cancer", 600)), rng)
    return flat(np.zeros(rows[0].shape[1]), *rows)


def _losses(weights: Array, pixels: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(pixels @ weights, labels)


def softmax(weights: Array, pixels: Array, labels: Array) -> Array:
    return _losses(weights, pixels, labels).mean() + RIDGE / 2 * jnp.sum(weights**2)


def _images(large: bool, rng: Generator) -> data.Rows:
    return data.images(*((28, 4000) if large else (8, 1500)), rng)


def _make_softmax(large: bool, rng: Generator) -> Instance:
    pixels, labels = _images(large, rng)
    return flat(np.zeros((pixels.shape[1], 10)), pixels, labels)


def _make_pca(large: bool, rng: Generator) -> Instance:
    covariance = np.cov(_images(large, rng)[0].T)
    free = rng.normal(size=(len(covariance), 30 if large else 8))
    return Instance(orthonormal(free), orthonormal(free), (covariance,))


def _held_out(logs: Array, weights: Array, pixels: Array, labels: Array) -> Array:
    """With a weak prior, so that no best penalty is infinite."""
    return _losses(weights, pixels[1], labels[1]).mean() + 1e-3 * jnp.mean((logs + 6) ** 2)


def _penalised(logs: Array, weights: Array, pixels: Array, labels: Array) -> Array:
    by_image_row = jnp.sum(weights.reshape(len(logs), -1) ** 2, 1)
    return _losses(weights, pixels[0], labels[0]).mean() + jnp.exp(logs) @ by_image_row


def _make_tuning(large: bool, rng: Generator) -> Instance:
    side, rows = (14, 1500) if large else (8, 300)
    pixels, labels = data.images(side, 2 * rows, rng)
    halves = pixels.reshape(2, rows, -1), labels.reshape(2, rows)
    return flat(np.full(side, -4.0), *halves, lower_start=np.zeros((side**2, 10)))


def _reweighted(weights: Array, shifts: Array, pixels: Array, labels: Array) -> Array:
    """An adversary shifts each image's weight, and pays its square."""
    losses = (1 + shifts) * _losses(weights, pixels, labels) - shifts**2
    return losses.mean() + 5e-3 * jnp.sum(weights**2)


def _make_robust(large: bool, rng: Generator) -> Instance:
    pixels, labels = data.images(*((14, 3000) if large else (8, 300)), rng)
    return flat(np.zeros((pixels.shape[1], 10)), pixels, labels, lower_start=np.zeros(len(labels)))


def _rosenbrock(x: Array, steepness: Array) -> Array:
    return steepness * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def _make_rayleigh(large: bool, rng: Generator) -> Instance:
    free = rng.normal(size=5)
    return Instance(unit_rows(free), free, (np.cov(rng.normal(size=(5, 20))),))


JOBS = {
    "raw logistic": Problem("minimize", logistic, _make_logistic),
    "softmax": Problem("minimize", softmax, _make_softmax),
    "PCA": Problem(
        "minimize", lost_variance, _make_pca, rbo.Grassmann(), orthonormal, lambda x: x @ x.T
    ),
    "tuning": Problem(
        "solve", rbo.Bilevel(_held_out, _penalised), _make_tuning, accuracy=(1e-3, 1e-5)
    ),
    "robust fit": Problem("minimax", _reweighted, _make_robust, accuracy=(1e-3, 1e-5)),
}
TINY = {
    "Rosenbrock": Problem("minimize", _rosenbrock, lambda *_: flat(np.array([-1.2, 1]), 100.0)),
    "Rayleigh": Problem(
        "minimize", lambda x, a: x @ a @ x, _make_rayleigh, rbo.Sphere(), unit_rows
    ),
}
