"""The nearest point, half precision, and orthonormal rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS, METRIC, sample

RNG, STIEFEL = np.random.default_rng(0), rbo.Stiefel()


@pytest.mark.parametrize("name", MANIFOLDS)
def test_nearest_keeps_a_point_and_takes_any_array_to_one(name, dtype):
    manifold, shape = MANIFOLDS[name]
    x = sample(manifold, shape, dtype)[0]
    assert_allclose(manifold.nearest(x), x, atol=200 * np.finfo(dtype).eps)
    for scale in (0, 1e-3, 1, 100):
        point = manifold.nearest((scale * RNG.normal(size=x.shape)).astype(dtype))
        assert point.dtype == dtype
        assert manifold.contains(point).all(), scale


@pytest.mark.parametrize("name", MANIFOLDS)
def test_no_point_around_the_nearest_is_nearer(name):
    manifold, shape = MANIFOLDS[name]
    given = RNG.normal(size=shape)
    weights = np.linalg.cholesky(METRIC).T if "generalized" in name else np.eye(len(given))
    point, others = manifold.nearest(given), manifold.random_point(jax.random.key(0), (300, *shape))
    steps = np.geomspace(1e-4, 1, 300).reshape(-1, *[1] * len(shape))
    # Chords stay inside a convex set, and their nearest points cover the surroundings in any other.
    rivals = manifold.nearest(point + steps * (others - point))
    assert manifold.contains(rivals).all()
    least, *rest = (
        np.linalg.norm(np.tensordot(weights, a - given, 1)) for a in (point, *np.asarray(rivals))
    )
    assert least <= min(rest) + 1e-7


def test_nearest_agrees_with_published_values():
    # The example of Higham (2002), "Computing the nearest correlation matrix".
    found = rbo.Correlation().nearest([[1, 1, 0], [1, 1, 1], [0, 1, 1]])
    assert_allclose(found[0], [1, 0.7607, 0.1573], atol=1e-4)
    wide = RNG.normal(size=(3, 7))
    assert_allclose(STIEFEL.nearest(wide), scipy.linalg.polar(wide)[0], atol=1e-12)
    both = rbo.Product({"a": rbo.Sphere()}).nearest({"a": [3, 4], "b": jnp.bfloat16([3, 4])})
    assert both["b"].dtype == jnp.bfloat16
    assert_allclose([both["a"], np.float32(both["b"])], [[0.6, 0.8], [3, 4]])


@pytest.mark.parametrize("manifold", [STIEFEL, rbo.Grassmann()], ids=["stiefel", "grassmann"])
def test_a_wide_point_has_orthonormal_rows(manifold):
    assert rbo.check_manifold(manifold, (2, 2, 5)) < 1e-5
    x = manifold.random_point(jax.random.key(0), (2, 5))
    assert_allclose(x @ x.T, np.eye(2), atol=1e-12)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_an_adapter_saved_in_half_precision_is_accepted_and_mended_in_place(half):
    exact = STIEFEL.random_point(jax.random.key(0), (8, 64), np.float32)
    saved, tx = exact.astype(half), rbo.riemannian(optax.sgd(0.0), STIEFEL)
    assert STIEFEL.contains(saved)
    mended = STIEFEL.nearest(saved)
    assert STIEFEL.contains(mended)
    assert mended.dtype == np.float32
    assert_allclose(mended, exact, atol=2e-3)
    for x in (saved, saved.astype(np.float32)):
        assert_allclose(np.float32(x + tx.update(x, tx.init(x), x)[0]), exact, atol=4e-3)
    with pytest.raises(ValueError, match=r"not on Stiefel.*nearest\(x\)"):
        tx.init(2 * saved)
    with pytest.raises(TypeError, match=r"nearest\(x\)"):
        rbo.minimize(jnp.sum, saved, manifold=STIEFEL)


def train(tx, x, loss, steps, apply=optax.apply_updates):
    def step(carry, _):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (apply(carry[0], updates), state), None

    return jax.lax.scan(step, (x, tx.init(x)), length=steps)[0][0]


@pytest.mark.parametrize("rate", [1e-4, 1e-2])
def test_ten_thousand_bfloat16_steps_end_where_float32_does(rate):
    inputs = np.random.default_rng(1).normal(size=(256, 64)).astype(np.float32)
    targets = inputs @ np.linalg.qr(inputs[:64, :8])[0] + 0.3 * inputs[::-1, :8]

    def loss(w):
        return jnp.mean((inputs.astype(w.dtype) @ w - targets) ** 2)

    tx = rbo.riemannian(optax.adam(rate), STIEFEL)
    starts = (STIEFEL.random_point(jax.random.key(0), (64, 8), t) for t in ("bfloat16", "float32"))
    half, full = (np.float32(train(tx, x, loss, 10_000)) for x in starts)
    assert np.linalg.norm(half.T @ half - np.eye(8)) < 2e-2
    assert loss(full) < 0.1
    assert_allclose(loss(half), loss(full), rtol=0.02)


@pytest.mark.parametrize("name", [name for name in MANIFOLDS if name != "euclidean"])
def test_bfloat16_weights_follow_float32_on_every_manifold(name):
    manifold, shape = MANIFOLDS[name]
    x, u, _ = sample(manifold, shape, np.float32)
    tx, target = rbo.riemannian(optax.sgd(1e-3), manifold), manifold.retract(x, u)

    def loss(y):
        return -jnp.sum(y.astype(np.float32) * (target - x))

    half, full = (train(tx, a, loss, 300, jnp.add) for a in (x.astype(jnp.bfloat16), x))
    assert half.dtype == jnp.bfloat16
    assert_allclose(np.float32(half), full, atol=2e-2 * abs(x).max())
    assert loss(half) < loss(x) + (loss(full) - loss(x)) / 2


def test_bfloat16_gradients_step_float32_weights():
    tx, x = rbo.riemannian(optax.sgd(1.0), rbo.Sphere()), jnp.float32([1, 0])
    move = tx.update(jnp.bfloat16([5, -0.75]), tx.init(x), x)[0]
    assert_allclose(x + move, np.float32([0.8, 0.6]), rtol=1e-6, strict=True)
