"""Four of the examples and the Brockett cost, each as we state it and as Pymanopt and GeoJAX do.

Pymanopt gets hand-written NumPy derivatives that share their work with the cost at the same point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import geojax
import numpy as np
import pymanopt
import scipy.sparse
from numpy.typing import NDArray

import jaxopt_rbo as rbo
from examples import karcher_layer, matrix_completion, pca, rotation_sync


class Case(NamedTuple):
    fn: Callable[..., Any]
    start: NDArray
    args: tuple[NDArray, ...]
    manifold: rbo.Manifold
    geojax_manifold: Any
    pymanopt_problems: list[pymanopt.Problem]
    pymanopt_start: Any


def principal_components(features: int, components: int, seed: int) -> Case:
    start, covariance = pca.make_problem(features, components, seed)
    image = _once_per_point(lambda x: covariance @ x)
    problem = _problem(
        pymanopt.manifolds.Grassmann(features, components),
        cost=lambda x: -np.vdot(x, image(x)),
        euclidean_gradient=lambda x: -2 * image(x),
        euclidean_hessian=lambda x, u: -2 * (covariance @ u),
    )
    peer = geojax.Grassmann(start.shape)
    return Case(pca.lost_variance, start, (covariance,), rbo.Grassmann(), peer, [problem], start)


def ordered_components(features: int, components: int, seed: int) -> Case:
    """The Brockett cost for the covariance of 300 rows, which is never formed."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(300, features)) * np.arange(1, features + 1) ** -0.5
    weights = np.arange(components, 0.0, -1)[None]
    start = np.linalg.qr(rng.normal(size=(features, components)))[0]
    scores = _once_per_point(lambda x: rows @ x)
    problem = _problem(
        pymanopt.manifolds.Stiefel(features, components),
        cost=lambda x: -np.sum(weights * scores(x) ** 2),
        euclidean_gradient=lambda x: rows.T @ (-2 * weights * scores(x)),
        euclidean_hessian=lambda x, u: rows.T @ (-2 * weights * (rows @ u)),
    )

    def cost(x: Any, rows: Any) -> Any:
        return -(weights * (rows @ x) ** 2).sum()

    return Case(cost, start, (rows,), rbo.Stiefel(), None, [problem], start)


def karcher_mean(size: int, count: int, seed: int) -> Case:
    matrices = karcher_layer.make_matrices(count, size, seed)

    @_once_per_point
    def whitened(x: NDArray) -> tuple[NDArray, ...]:
        factor = np.linalg.cholesky(x)
        inverse = np.linalg.inv(factor)
        values, vectors = np.linalg.eigh(inverse @ matrices @ inverse.T)
        return factor, inverse, np.log(values), vectors

    def gradient(x: NDArray) -> NDArray:
        factor, _, logs, vectors = whitened(x)
        return -factor @ np.mean(vectors * logs[:, None] @ vectors.mT, 0) @ factor.T

    def hessian(x: NDArray, u: NDArray) -> NDArray:
        factor, inverse, logs, vectors = whitened(x)
        gaps = np.maximum(np.abs(logs[:, :, None] - logs[:, None]) / 2, 1e-9)
        stretched = gaps / np.tanh(gaps) * (vectors.mT @ (inverse @ u @ inverse.T) @ vectors)
        return factor @ np.mean(vectors @ stretched @ vectors.mT, 0) @ factor.T

    problem = _problem(
        pymanopt.manifolds.SymmetricPositiveDefinite(size),
        cost=lambda x: np.sum(whitened(x)[2] ** 2) / (2 * count),
        riemannian_gradient=gradient,
        riemannian_hessian=hessian,
    )
    start, args = matrices.mean(0), (matrices, np.full(count, 1 / count))
    peer = geojax.SPDAffineInvariant((size, size))
    return Case(karcher_layer.spread, start, args, rbo.SPD(), peer, [problem], start)


def completion(size: int, rank: int, seed: int) -> Case:
    start, truth, mask = matrix_completion.make_problem(size, rank, seed)
    residual = _once_per_point(lambda u, s, vt: mask * ((u * s) @ vt - truth))

    def gradient(u: NDArray, s: NDArray, vt: NDArray) -> tuple[NDArray, ...]:
        right, left = residual(u, s, vt) @ vt.T, u.T @ residual(u, s, vt)
        return right * s, np.sum(u * right, 0), s[:, None] * left

    # Pymanopt's manifold has no conversion of Hessians, so no trust region.
    problem = _problem(
        pymanopt.manifolds.FixedRankEmbedded(size, size, rank),
        cost=lambda u, s, vt: np.vdot(residual(u, s, vt), residual(u, s, vt)) / 2,
        euclidean_gradient=gradient,
    )
    left, values, right = np.linalg.svd(start)
    return Case(
        matrix_completion.misfit,
        start,
        (mask * truth, mask),
        rbo.FixedRank(rank),
        geojax.FixedRank((size, size), rank=rank),
        [problem],
        (left[:, :rank], values[:rank], right[:rank]),
    )


def synchronisation(count: int, seed: int) -> Case:
    start, _, (first, second, ratios) = rotation_sync.make_problem(count, seed)

    def blocks(values: NDArray, columns: NDArray) -> Any:
        layout = (values, columns, np.arange(len(columns) + 1))
        return scipy.sparse.bsr_array(layout, shape=(3 * len(columns), 3 * count))

    incidence = blocks(np.broadcast_to(np.eye(3), ratios.shape).copy(), first)
    incidence = (incidence - blocks(ratios, second)).tocsr()
    laplacian = (incidence.T @ incidence).tocsr()

    def apply(x: NDArray) -> NDArray:
        return (laplacian @ x.reshape(-1, 3)).reshape(x.shape)

    image = _once_per_point(apply)
    problems = [
        _problem(
            pymanopt.manifolds.SpecialOrthogonalGroup(3, k=count, retraction=retraction),
            cost=lambda x: np.vdot(x, image(x)) / 2,
            euclidean_gradient=lambda x: image(x),
            euclidean_hessian=lambda x, u: apply(u),
        )
        for retraction in ("polar", "qr")
    ]
    # GeoJAX has no stack of rotations, and a product of hundreds of them steps each in Python.
    manifold, edges = rbo.SpecialOrthogonal(), (first, second, ratios)
    return Case(rotation_sync.disagreement, start, edges, manifold, None, problems, start)


def _problem(manifold: Any, **functions: Callable[..., Any]) -> pymanopt.Problem:
    wrap = pymanopt.function.numpy(manifold)
    return pymanopt.Problem(manifold, **{name: wrap(fn) for name, fn in functions.items()})


def _once_per_point(fn: Callable[..., Any]) -> Callable[..., Any]:
    last: list[Any] = [None, None]

    def cached(*point: NDArray) -> Any:
        if last[0] is None or not all(map(np.array_equal, point, last[0], strict=True)):
            last[:] = point, fn(*point)
        return last[1]

    return cached
