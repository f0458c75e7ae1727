"""A pytree of many leaves gives the results of a few, from a program of about the same size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from jaxopt_rbo.manifolds import packing
from jaxopt_rbo.manifolds.layout import Layout

KINDS = [
    (rbo.Stiefel(), (3, 2)),
    (rbo.Euclidean(), ()),
    (rbo.Euclidean(), (2,)),
    (rbo.SPD(), (2, 2)),
]


def model(kinds, seed):
    keys = jax.random.split(jax.random.key(seed), len(kinds))
    return [
        manifold.random_point(key, shape)
        for (manifold, shape), key in zip(kinds, keys, strict=True)
    ]


MANIFOLDS, START, TARGET = (
    [manifold for manifold, _ in KINDS * 3],
    model(KINDS * 3, 0),
    model(KINDS * 3, 1),
)


def gap(x, target):
    return sum(
        (1 + k / 4) * jnp.sum((a - b) ** 2) for k, (a, b) in enumerate(zip(x, target, strict=True))
    )


@pytest.mark.parametrize("seed", range(10))
def test_packs_keep_every_entry_and_its_place(seed):
    rng = np.random.default_rng(seed)
    kinds = [KINDS[k] for k in rng.integers(0, 4, rng.integers(9, 30))]
    leaves = [rng.normal(size=shape).astype(rng.choice(["f", "d", "d"])) for _, shape in kinds]
    plan = packing.Packing.of([manifold for manifold, _ in kinds], leaves)

    @jax.jit
    def round_trip(leaves):
        vector = plan.to_vector(packs := plan.pack(leaves))
        return vector, plan.unpack(packs), plan.unpack([a[None] for a in plan.from_vector(vector)])

    vector, unpacked, from_vector = round_trip(leaves)
    assert len(plan.packs) < len(leaves)
    assert_array_equal(vector, np.concatenate([leaf.ravel() for leaf in leaves]))
    for leaf, same, led in zip(leaves, unpacked, from_vector, strict=True):
        assert_array_equal(same, leaf, strict=True)
        assert_array_equal(led, leaf[None])


PROBLEM = rbo.Bilevel(
    lambda x, y, target: gap(y, target), lambda x, y, _: gap(y, x), MANIFOLDS, MANIFOLDS
)


def stepped(tx, params, **extra):
    return tx.update(jax.grad(gap)(START, TARGET), tx.init(params), params, **extra)


def in_a_loop(solver):
    return lambda: stepped(solver, (START, START), problem=PROBLEM, args=(TARGET,))


RUNS = {
    "derivative": lambda: jax.grad(
        lambda t: gap(rbo.minimize(gap, START, (t,), manifold=MANIFOLDS, tol=1e-10).x, START)
    )(TARGET),
    "rule": lambda: (
        rbo.minimize(
            gap, START, (TARGET,), manifold=MANIFOLDS, solver=optax.adamw(0.1), max_steps=3
        ).x
    ),
    "bridge": lambda: stepped(rbo.riemannian(optax.adamw(0.1), MANIFOLDS), START),
    "structure": lambda: stepped(
        rbo.riemannian(rbo.structured_nes(rbo.natural.Heisenberg([7], [9])), MANIFOLDS),
        START,
        value_fn=gap,
        args=(TARGET,),
    ),
    "penalty": in_a_loop(rbo.rf2sa(0.01, 2)),
    "cold start": in_a_loop(
        rbo.double_loop(
            rbo.parts.descent(optax.sgd(0.01), 2), rbo.parts.neumann(0.01, 2), warm_start=False
        )
    ),
    "bounds": lambda: (
        rbo.search(gap, START, (TARGET,), bounds=(-9, 20), solver=rbo.xnes(), budget=50).x
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_packing_changes_no_result_and_no_state(name, without):
    packed = jax.jit(lambda: RUNS[name]())()
    with without("packing"):
        apart = jax.jit(lambda: RUNS[name]())()
    jax.tree.map(
        lambda a, b: (
            assert_allclose(a, b, atol=1e-7, equal_nan=False)
            if np.isfinite(b).all()
            else assert_array_equal(a, b)
        ),
        packed,
        apart,
    )


def test_factorisations_do_not_multiply_with_the_leaves(without):
    def count(layers):
        calls = []

        class Watched(rbo.SPD):
            def frame(self, x):
                calls.append(x.shape)
                return super().frame(x)

        manifolds = [Watched() if isinstance(m, rbo.SPD) else m for m, _ in KINDS] * layers
        jax.eval_shape(
            lambda x: rbo.minimize(gap, x, (x,), manifold=manifolds).x, START[:4] * layers
        )
        return len(calls)

    packed = count(3)
    assert count(9) == packed
    with without("packing"):
        assert count(3) > packed


def test_euclidean_leaves_that_name_their_axes_keep_them():
    start, target = [np.zeros((2, 2))] * 9, [np.eye(2)] * 9
    sol = rbo.minimize(gap, start, (target,), manifold=rbo.Euclidean(axes=2))
    assert_allclose(sol.x, target, atol=1e-6)


def test_a_manifold_that_does_not_broadcast_is_not_stacked():
    class Careless(rbo.Sphere):
        def contains(self, x):
            return jnp.abs(jnp.linalg.norm(x) - 1) < 1e-4

    leaves = [jnp.eye(3)[0]] * 10
    packs = [
        len(Layout.of(leaves, m, "x", packed=True).packing.packs)
        for m in (rbo.Sphere(), Careless())
    ]
    assert packs == [1, 10]
