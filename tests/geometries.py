"""One small instance of every manifold, with the shape of its points."""

import jax
import numpy as np

import jaxopt_rbo as rbo

METRIC = np.eye(5) + 0.4 * np.minimum.outer(np.arange(5), np.arange(5))

MANIFOLDS = {
    "euclidean": (rbo.Euclidean(axes=1), (4,)),
    "sphere": (rbo.Sphere(), (4,)),
    "stiefel": (rbo.Stiefel(), (5, 3)),
    "grassmann": (rbo.Grassmann(), (5, 2)),
    "rotations": (rbo.SpecialOrthogonal(), (4, 4)),
    "generalized stiefel": (rbo.GeneralizedStiefel(METRIC), (5, 3)),
    "generalized grassmann": (rbo.GeneralizedGrassmann(METRIC), (5, 2)),
    "spd": (rbo.SPD(), (3, 3)),
    "log-euclidean": (rbo.SPDLogEuclidean(), (3, 3)),
    "bures-wasserstein": (rbo.SPDBuresWasserstein(), (3, 3)),
    "correlation": (rbo.Correlation(), (3, 3)),
    "positive": (rbo.Positive(axes=1), (4,)),
    "simplex": (rbo.Simplex(), (4,)),
    "couplings": (rbo.Couplings([1, 2, 3], [2, 1, 1, 2]), (3, 4)),
    "poincare": (rbo.PoincareBall(curvature=-0.7), (3,)),
    "lorentz": (rbo.Lorentz(curvature=-1.6), (4,)),
    "fixed rank": (rbo.FixedRank(2), (5, 4)),
    "poses": (rbo.SpecialEuclidean(), (4, 4)),
    # As solvers see them: a pair of factors in one array, and complex entries in two parts.
    "low rank": (rbo.LowRank(rows=4), (7, 2)),
    "one factor": (rbo.LowRank(), (5, 2)),
    "complex stiefel": (rbo.Stiefel().in_parts(), (4, 2, 2)),
    "hermitian": (rbo.SPD().in_parts(), (3, 3, 2)),
}


def sample(manifold, shape, dtype=float, seed=0):
    """Two points, each with two tangent vectors of length 0.2."""

    def draw(keys):
        x = manifold.random_point(keys[0], (2, *shape), dtype)
        tangents = [manifold.random_tangent(key, x) for key in keys[1:]]
        return x, *(0.2 * u / manifold.norm(x, u).reshape(2, *[1] * len(shape)) for u in tangents)

    return jax.jit(draw)(jax.random.split(jax.random.key(seed), 3))


def invariant(manifold, x):
    """What an objective may depend on: on a Grassmannian, the subspace alone."""
    if isinstance(manifold, rbo.LowRank):
        factors = manifold.factors(x)
        return factors[0] @ factors[-1].mT
    is_subspace = isinstance(manifold, rbo.Grassmann | rbo.GeneralizedGrassmann)
    return x @ x.swapaxes(-1, -2) if is_subspace else x
