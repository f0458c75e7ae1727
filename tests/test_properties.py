"""Laws of manifolds and groups, at many seeded random inputs in one batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.geometries import MANIFOLDS, invariant
from tests.structures import CASES, P, in_alternate_dtypes

KEYS = jax.random.split(jax.random.key(2027), 64)
NO_DISTANCE = {"couplings", "fixed rank", "stiefel", "generalized stiefel"}
NO_DISTANCE |= {"complex stiefel", "low rank", "one factor"}


def hold(laws, dtype):
    """Each law is a pair of sides, which must agree to two thirds of the digits."""
    for name, (left, right) in jax.jit(jax.vmap(laws))(KEYS).items():
        assert left.dtype == dtype, name
        tol = np.finfo(dtype).eps ** (2 / 3) * 4
        assert_allclose(left, right, rtol=tol, atol=tol, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("name", MANIFOLDS)
def test_manifolds(name, dtype):
    manifold, shape = MANIFOLDS[name]

    def laws(key):
        keys = jax.random.split(key, 3)
        x, ambient = (
            manifold.random_point(keys[0], shape, dtype),
            jax.random.normal(keys[1], (2, *shape), dtype),
        )
        tangents = manifold.project(x, ambient)
        lengths = 0.6 * 10 ** jax.random.uniform(keys[2], (2,), dtype, -3, 0)
        u, v = tangents * (lengths / manifold.norm(x, tangents)).reshape(2, *[1] * len(shape))
        y, z = ends = manifold.retract(x, jnp.stack([u, v]))
        carried = manifold.transport(x, y, v)
        pairs = {
            "steps stay on it": (manifold.contains(ends).astype(dtype), jnp.ones(2)),
            "a projection projects": (manifold.project(x, u), u),
            "the gradient gives slopes": (
                manifold.inner(x, manifold.gradient(x, ambient[1]), u),
                jnp.vdot(ambient[1], u),
            ),
            "transport ends in the tangent space": (manifold.project(y, carried), carried),
        }
        if name not in NO_DISTANCE:
            xy, yx, xz, zy = manifold.dist(jnp.stack([x, y, x, z]), jnp.stack([y, x, z, y]))
            way = manifold.log(x, y)
            pairs |= {
                "distance is symmetric": (xy, yx),
                "the triangle inequality": (jnp.minimum(xy, xz + zy), xy),
                "log is as long as the distance": (manifold.norm(x, way), xy),
                "exp inverts log": (
                    invariant(manifold, manifold.exp(x, way)),
                    invariant(manifold, y),
                ),
            }
        return pairs

    hold(laws, dtype)


@in_alternate_dtypes(np.float32)
def test_groups(name, dtype):
    def laws(key):
        one = CASES[name][0].identity(P, dtype)
        draws = jax.random.normal(key, (3, 2, 2, P), dtype)
        steps = [one.outer(u, v).clipped() for u, v in draws]
        a, b, c = (one.moved(step) for step in steps)
        product = a.compose(b)
        return {
            "closure": (product.matrix(), a.matrix() @ b.matrix()),
            "associativity": (product.compose(c).matrix(), a.compose(b.compose(c)).matrix()),
            "inverse": (product.inverse().compose(product).matrix(), jnp.eye(P)),
            "determinants multiply": (product.log_det(), a.log_det() + b.log_det()),
            "expm undoes its negative": (
                steps[0].exponential().compose((steps[0] * -1).exponential()).matrix(),
                jnp.eye(P),
            ),
        }

    hold(laws, dtype)
