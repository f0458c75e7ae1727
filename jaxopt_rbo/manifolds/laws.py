"""What a manifold must satisfy, measured by finite differences in float64."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.dense import divide, dot, norm
from jaxopt_rbo.manifolds.base import Manifold, Shape

_STEP = 2e-4


def violations(manifold: Manifold, shape: Shape, key: Array) -> dict[str, Array]:
    """For each law, by how much a random point and short random vectors break it."""
    keys = jax.random.split(key, 3)
    x = manifold.random_point(keys[0], shape, jnp.float64)
    frame = manifold.frame(x)
    a, b = (jax.random.normal(k, shape, x.dtype) for k in keys[1:])
    m, n = (0.3 * divide(frame.project(c), norm(frame.project(c))) for c in (a, b))
    u, v, y = frame.tangent(m), frame.tangent(n), frame.retract(m)
    carried, bend = manifold.transport(x, y, v), frame.bend(m)
    velocity, turn = _taylor(lambda t: manifold.retract(x, t * u))
    trace = jnp.trace(jax.jacfwd(frame.project)(a).reshape(x.size, x.size))

    def apart(p: Array, q: Array) -> Array:
        return norm(p - q) / norm(u)

    laws = {
        "random_point must be on the manifold": 1.0 - jnp.all(manifold.contains(x)),
        "retract must end on the manifold": 1.0 - jnp.all(manifold.contains(y)),
        "retract(x, 0) must be x": apart(manifold.retract(x, 0 * u), x),
        "retract must start along its vector": apart(velocity, u),
        "the frame must retract as the manifold does": apart(manifold.retract(x, u), y),
        "project must keep tangent vectors": apart(manifold.project(x, u), u),
        "project must be orthogonal": jnp.abs(dot(a - frame.project(a), n)),
        "dimension must be the rank of project": jnp.abs(trace - manifold.dimension(shape)),
        "coordinates must invert tangent": norm(frame.coordinates(u) - m),
        "pull must be the transpose of tangent": apart(dot(frame.pull(a), m), dot(a, u)),
        "transport must end in the tangent space": apart(manifold.project(y, carried), carried),
        "bend must be that of a geodesic": _geodesic_defect(manifold, x, u, bend - turn, v),
    }
    with contextlib.suppress(NotImplementedError):
        velocity, turn = _taylor(lambda t: manifold.exp(x, t * u))
        laws["exp must start as u + bend"] = apart(velocity, u) + apart(turn, bend)
        end = manifold.exp(x, u)
        laws["log must invert exp"] = apart(manifold.log(x, end), u)
    # Against `exp` where there is one: on a quotient, a retraction may also change representative.
    laws["bend must follow the manifold"] = apart(manifold.project(x, bend - turn), bend - turn)
    with contextlib.suppress(NotImplementedError):
        squared = manifold.squared_dist(x, manifold.exp(x, u)).sum()
        laws["dist must be the length of exp's path"] = jnp.abs(squared - dot(m, m))
    return laws


def _around_zero(curve: Callable[[Array], Array]) -> Array:
    return jax.lax.map(curve, jnp.array([-_STEP, 0, _STEP]))


def _taylor(curve: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The linear and the quadratic coefficient at zero."""
    before, here, after = _around_zero(curve)
    return (after - before) / (2 * _STEP), (after - 2 * here + before) / (2 * _STEP**2)


def _geodesic_defect(manifold: Manifold, x: Array, u: Array, correction: Array, v: Array) -> Array:
    """The Euler-Lagrange equation, along v, for the curve with `bend` as its quadratic term."""

    def path(t: Array) -> Array:
        y = manifold.retract(x, t * u + t**2 * manifold.project(x, correction))
        return _around_zero(lambda s: manifold.retract(y, s * manifold.project(y, v)))

    def inner(at: Array, p: Array, q: Array) -> Array:
        return manifold.inner(at, manifold.project(at, p), manifold.project(at, q)).sum()

    points = jax.lax.map(path, _STEP * jnp.arange(-2.0, 3.0))
    along = (points[2:] - points[:-2]) / (2 * _STEP)
    across = (points[1:-1, 2] - points[1:-1, 0]) / (2 * _STEP)
    momentum = jax.vmap(inner)(points[1:-1, 1], along[:, 1], across)
    energy = jax.vmap(inner)(points[2], along[1], along[1]) / 2
    return jnp.abs((momentum[2] - momentum[0]) - (energy[2] - energy[0])) / (2 * _STEP)
