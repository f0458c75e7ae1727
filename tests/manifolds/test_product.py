import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo

POINT = {"basis": np.eye(3, 2), "rest": (2 * np.eye(2), np.ones(2)), "name": "mine"}


class Model(eqx.Module):
    encoder: rbo.nn.BiMap
    mlp: eqx.nn.MLP
    indices: jax.Array
    rate: float


def model():
    key = jax.random.key(0)
    return Model(rbo.nn.BiMap(3, 2, key=key), eqx.nn.MLP(2, 1, 2, 1, key=key), np.arange(2), 0.5)


def kinds(spec, point):
    tree = rbo.Product(spec).manifolds(point)
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, rbo.Manifold))
    return [type(manifold).__name__ for manifold in leaves]


@pytest.mark.parametrize(
    "spec",
    [
        {"basis": rbo.Stiefel(), "rest": (rbo.SPD(), None)},
        {"basis": rbo.Stiefel(), "rest": {"0": rbo.SPD()}, "name": None},
        lambda path, leaf: {"basis": rbo.Stiefel(), "rest.0": rbo.SPD()}.get(path),
    ],
)
def test_prefixes_and_path_rules_name_the_same_manifolds(spec):
    assert kinds(spec, POINT) == ["Stiefel", "SPD", "Euclidean"]


def test_modules_declare_their_manifolds_and_can_be_overridden():
    flat = ["Euclidean"] * 4
    assert kinds(None, model()) == ["Stiefel", *flat]
    assert kinds({"encoder": rbo.Euclidean()}, model()) == ["Euclidean", *flat]
    edited = eqx.tree_at(lambda m: m.mlp.layers[0].weight, model(), rbo.Sphere())
    assert kinds(edited, model()) == ["Stiefel", "Sphere", *flat[1:]]


def test_scalars_sum_over_leaves_and_other_leaves_pass_through():
    product = rbo.Product({"basis": rbo.Stiefel(), "rest": (rbo.SPD(), None)})
    u = {"basis": np.array([[0, 0], [0, 0], [3, 0]]), "rest": (4 * np.eye(2), [2, 2]), "name": None}
    assert_allclose(product.norm(POINT, u), np.sqrt(9 + 8 + 8))
    moved = product.retract(POINT, u)
    assert moved["name"] == "mine"
    assert product.contains(moved)
    assert_allclose(moved["rest"][1], 3)


def test_a_model_moves_with_its_settings_intact():
    product, start = rbo.Product(), model()
    moved = product.retract(start, product.random_tangent(jax.random.key(1), start))
    assert product.contains(moved)
    assert not np.allclose(moved.encoder.weight, start.encoder.weight)
    assert (moved.rate, moved.indices.tolist()) == (0.5, [0, 1])


@pytest.mark.parametrize(
    ("spec", "error", "words"),
    [
        ({"bassis": rbo.Stiefel()}, ValueError, "does not match x.*bassis"),
        ({"rest": (rbo.SPD(),)}, ValueError, "does not match x.rest"),
        ({"basis": (rbo.SPD(), rbo.SPD())}, ValueError, "one array"),
        ({"basis": rbo.Stiefel}, TypeError, "x.basis must be an instance"),
        (rbo.Stiefel, TypeError, "must be an instance"),
        ("stiefel", TypeError, "must be an instance"),
        ({"basis": rbo.SPD()}, ValueError, r"x.basis has shape \(3, 2\)"),
    ],
)
def test_bad_manifold_trees_are_named(spec, error, words):
    with pytest.raises(error, match=words):
        rbo.Product(spec).contains(POINT)
