"""Agreement with GeoJAX and Pymanopt, to 1e-10."""

import geojax
import jax
import numpy as np
import pymanopt.manifolds as pm
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import METRIC, invariant, sample

GEOJAX = {
    "sphere": (rbo.Sphere(), geojax.Sphere(4), (4,), "exp log dist transport"),
    "stiefel": (rbo.Stiefel(), geojax.StiefelEuclidean((5, 3)), (5, 3), "exp"),
    "grassmann": (rbo.Grassmann(), geojax.Grassmann((5, 2)), (5, 2), "exp log dist"),
    "rotations": (rbo.SpecialOrthogonal(), geojax.SpecialOrthogonal(4), (4, 4), "exp log dist"),
    "generalized stiefel": (
        rbo.GeneralizedStiefel(METRIC),
        geojax.GeneralizedStiefel((5, 3), metric=METRIC),
        (5, 3),
        "exp",
    ),
    "generalized grassmann": (
        rbo.GeneralizedGrassmann(METRIC),
        geojax.GeneralizedGrassmann((5, 2), metric=METRIC),
        (5, 2),
        "exp log dist",
    ),
    "spd": (rbo.SPD(), geojax.SPDAffineInvariant((3, 3)), (3, 3), "exp log dist transport"),
    "log-euclidean": (
        rbo.SPDLogEuclidean(),
        geojax.SPDLogEuclidean((3, 3)),
        (3, 3),
        "exp log dist transport",
    ),
    "bures-wasserstein": (
        rbo.SPDBuresWasserstein(),
        geojax.SPDBuresWasserstein((3, 3)),
        (3, 3),
        "exp log dist",
    ),
    "correlation": (
        rbo.Correlation(),
        geojax.CorrelationECM((3, 3)),
        (3, 3),
        "exp log dist transport",
    ),
    "simplex": (rbo.Simplex(), geojax.ProbabilitySimplex(4), (4,), "exp log dist transport"),
    "poincare": (rbo.PoincareBall(), geojax.PoincareBall(3), (3,), "exp log dist transport"),
    "lorentz": (rbo.Lorentz(), geojax.Hyperboloid(4), (4,), "exp log dist transport"),
    "fixed rank": (rbo.FixedRank(2), geojax.FixedRank((5, 4), rank=2), (5, 4), ""),
}

PYMANOPT = {
    "sphere": (rbo.Sphere(), pm.Sphere(4), (4,), "retract"),
    "stiefel": (rbo.Stiefel(), pm.Stiefel(5, 3), (5, 3), "retract transport"),
    "grassmann": (rbo.Grassmann(), pm.Grassmann(5, 2), (5, 2), "retract transport log dist"),
    "spd": (rbo.SPD(), pm.SymmetricPositiveDefinite(3), (3, 3), "retract exp log dist"),
    "positive": (
        rbo.Positive(),
        pm.Positive(3, 2, use_parallel_transport=True),
        (3, 2),
        "retract exp log dist transport",
    ),
}


def compare(ours, peer, shape, operations, names):
    (x, y), (u, _), (v, _) = (
        map(np.asarray, sample(ours, shape, seed=1)) if ours.ndim else positive(shape)
    )
    ambient = np.random.default_rng(0).normal(size=shape)
    inputs = {"inner": (x, u, v), "gradient": (x, ambient), "project": (x, ambient)}
    inputs |= {
        "exp": (x, u),
        "retract": (x, u),
        "log": (x, y),
        "dist": (x, y),
        "transport": (x, y, v),
    }
    for operation in ["inner", "gradient", "project", *operations.split()]:
        if (operation, type(ours)) == ("project", rbo.Simplex):
            continue  # The peer's is not orthogonal in the metric.
        expected = names(peer, operation)(*inputs[operation])
        actual = getattr(ours, operation)(*inputs[operation])
        if operation in ("exp", "retract"):
            actual, expected = invariant(ours, actual), invariant(ours, expected)
        assert_allclose(actual, np.squeeze(expected), atol=1e-10, rtol=1e-10, err_msg=operation)


def positive(shape):
    return np.exp(np.random.default_rng(1).normal(size=(3, 2, *shape)))


@pytest.mark.parametrize("name", GEOJAX)
def test_geojax(name):
    renamed = {"gradient": "egrad_to_rgrad", "project": "tangent_project"}
    compare(*GEOJAX[name], lambda peer, op: jax.jit(getattr(peer, renamed.get(op, op))))


@pytest.mark.parametrize("name", PYMANOPT)
def test_pymanopt(name):
    renamed = {"gradient": "euclidean_to_riemannian_gradient", "project": "projection"}
    renamed |= {"inner": "inner_product", "retract": "retraction"}
    compare(*PYMANOPT[name], lambda peer, op: getattr(peer, renamed.get(op, op)))


COMPLEX = {
    "circle": (
        rbo.ComplexCircle(),
        pm.ComplexCircle(4),
        (4,),
        "retraction log",
    ),  # Its exp is real.
    "grassmann": (rbo.Grassmann(), pm.ComplexGrassmann(5, 2), (5, 2), "transport log dist"),
    "hermitian": (rbo.SPD(), pm.HermitianPositiveDefinite(3), (3, 3), "retraction exp log dist"),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_pymanopt_at_complex_points(name):
    ours, peer, shape, operations = COMPLEX[name]
    keys = jax.random.split(jax.random.key(0))
    x, y = np.asarray(ours.random_point(keys[0], (2, *shape), complex))
    ambient = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    u = np.asarray(ours.random_tangent(keys[1], x)) / 3
    pairs = {
        "inner_product": (ours.inner(x, u, 2 * u).sum(), (x, u, 2 * u)),
        "projection": (ours.project(x, ambient), (x, ambient)),
        "euclidean_to_riemannian_gradient": (ours.gradient(x, ambient.conj()), (x, ambient)),
    }
    inputs = {"retraction": (x, u), "exp": (x, u), "transport": (x, y, u)}
    for operation in operations.split():
        given = inputs.get(operation, (x, y))
        pairs[operation] = getattr(ours, operation.removesuffix("ion"))(*given), given
    for operation, (actual, given) in pairs.items():
        assert_allclose(actual, getattr(peer, operation)(*given), atol=1e-10, err_msg=operation)


def test_pymanopt_on_unitary_matrices_and_poses():
    """Its groups hold the skew factor of a tangent vector."""
    key, unitary, poses = jax.random.key(0), rbo.Stiefel(), rbo.SpecialEuclidean()
    x = np.asarray(unitary.random_point(key, (3, 3), complex))
    spin = x.conj().T @ np.asarray(unitary.random_tangent(jax.random.key(1), x))
    for ours, theirs in (("exp", "exp"), ("retract", "retraction")):
        expected = getattr(pm.UnitaryGroup(3), theirs)(x, spin)
        assert_allclose(getattr(unitary, ours)(x, x @ spin), expected, atol=1e-10)
    x, y = np.asarray(poses.random_point(key, (2, 4, 4)))
    peer = pm.Product([pm.SpecialOrthogonalGroup(3), pm.Euclidean(3)])
    parts = [[pose[:3, :3], pose[:3, 3]] for pose in (x, y)]
    (spin, shift), found = peer.log(*parts), poses.log(x, y)
    assert_allclose(found[:3], np.column_stack([x[:3, :3] @ spin, shift]), atol=1e-10)
    assert_allclose(poses.dist(x, y), peer.dist(*parts), atol=1e-10)
