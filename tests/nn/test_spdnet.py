import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

KEY = jax.random.key(0)
ROOTS = np.random.default_rng(0).normal(size=(4, 7, 2))
SINGULAR = ROOTS @ ROOTS.mT


def reference(weights, x, threshold):
    """The network as published, with a ReEig after every BiMap."""
    for weight in weights:
        values, vectors = np.linalg.eigh(weight.T @ x @ weight)
        x = (vectors * np.maximum(values, threshold)) @ vectors.T
    return scipy.linalg.logm(x)[np.triu_indices(len(x))]


def weights_of(net):
    return [np.asarray(leaf, float) for leaf in jax.tree.leaves(net)]


def test_features_match_numpy_where_reeig_acts(dtype):
    net = rbo.nn.SPDNet((7, 6, 5, 4), key=KEY, threshold=0.01, dtype=dtype)
    features = net(SINGULAR.astype(dtype))
    assert (features.shape, features.dtype) == ((4, net.out_features), dtype)
    expected = [reference(weights_of(net), x, 0.01) for x in SINGULAR]
    assert_allclose(features, expected, atol=1e4 * np.finfo(dtype).eps)


def test_gradient_matches_differences_where_eigenvalues_are_clipped_together():
    net, product = rbo.nn.SPDNet((7, 6, 5, 4), key=KEY, threshold=0.01), rbo.Product()
    gradient = product.gradient(net, eqx.filter_grad(lambda n: jnp.sum(n(SINGULAR) ** 2))(net))
    u = product.random_tangent(jax.random.key(1), net)

    def along(t):
        weights = weights_of(product.retract(net, jax.tree.map(lambda a: t * a, u)))
        return sum(np.sum(reference(weights, x, 0.01) ** 2) for x in SINGULAR)

    assert_allclose(product.inner(net, gradient, u), (along(1e-6) - along(-1e-6)) / 2e-6, rtol=1e-6)


def test_layers_work_in_sequential_and_declare_their_manifold():
    net = eqx.nn.Sequential([rbo.nn.BiMap(7, 3, key=KEY), rbo.nn.ReEig(0.5), rbo.nn.LogEig()])
    assert rbo.Product().manifolds(net).layers[0].weight == rbo.Stiefel()
    assert_allclose(np.linalg.eigvalsh(net(SINGULAR[0]))[0], np.log(0.5))


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="cannot widen"):
        rbo.nn.SPDNet((3, 5), key=KEY)
    with pytest.raises(ValueError, match="takes 5 x 5"):
        rbo.nn.SPDNet((5, 3), key=KEY)(SINGULAR)


@pytest.mark.parametrize("shift", [0.0, 1.0], ids=["clipped", "above the floor"])
def test_second_derivatives_in_weights_and_inputs_match_differences(shift):
    net, x = rbo.nn.SPDNet((7, 6, 4), key=KEY, threshold=0.01), SINGULAR + shift * np.eye(7)
    u = rbo.Product().random_tangent(jax.random.key(1), net)

    def along(t):
        return jax.tree.map(lambda a, b: a + t * b, net, u), (1 + t) * x

    def ours(t):
        moved, inputs = along(t)
        return jnp.sum(moved(inputs) ** 2)

    def truth(t):
        moved, inputs = along(t)
        return sum(np.sum(reference(weights_of(moved), a, 0.01) ** 2) for a in inputs)

    slope, bend = jax.jit(lambda t: jax.jvp(jax.grad(ours), (t,), (1.0,)))(0.0)
    assert_allclose(slope, (truth(1e-5) - truth(-1e-5)) / 2e-5, rtol=1e-3)
    assert_allclose(bend, (truth(1e-4) - 2 * truth(0.0) + truth(-1e-4)) / 1e-8, rtol=1e-2)
