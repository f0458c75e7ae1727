"""What every solver promises, in one call and in a user's own loop.

The data is float32 while float64 is on, so a stray wide constant shows as a promotion.
"""

import contextlib
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from tests.geometries import MANIFOLDS
from tests.solvers import SOLVERS, kind_of, loss
from tests.structures import CASES

START, TARGET = {"w": np.float32([0.5, -1, 2])}, np.float32([1, 2, 3])
KEY, OTHER_KEY = jax.random.split(jax.random.key(0))
PROBLEM = rbo.Bilevel(
    lambda x, y, target, *_: loss(y, target), lambda x, y, *_: loss(y, x["w"]) / 2
)


def traced_strictly(fn, *args):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        return jax.jit(fn).trace(*args)


def run_strictly(fn, *args):
    # The check searches the whole heap many times. A leaked tracer is new, so hide what is old.
    gc.freeze()
    try:
        with jax.checking_leaks():
            traced = traced_strictly(fn, *args)
    finally:
        gc.unfreeze()
    return traced.lower().compile()(*args)


def test_a_strict_run_sees_a_tracer_that_leaks_into_an_older_object():
    kept = []
    with pytest.raises(Exception, match="Leaked trace"):
        run_strictly(lambda x: kept.append(2 * x), TARGET)


def density(x, target):
    return -loss(x, target)


def saddle(x, y, target):
    return loss(x, target) - loss(y, x["w"])


def in_one_call(solver, target, **options):
    if (kind := kind_of(solver)) == "solve":
        return rbo.solve(PROBLEM, START, START, (target,), solver=solver, **options)
    call = rbo.search if kind == "search" else rbo.minimize
    return call(loss, START, (target,), solver=solver, **options)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.usefixtures("lanes_together")
def test_in_a_chain_under_jit_vmap_and_scan(name):
    kind, tx = kind_of(SOLVERS[name]()), optax.chain(SOLVERS[name](), optax.identity())
    start = jax.device_put((START, START) if kind == "solve" else START)

    def run(target):
        def step(carry, _):
            params, state = carry
            given = jax.grad(loss)(params, target) if kind == "rule" else None
            updates, new = tx.update(
                given, state, params, value_fn=loss, problem=PROBLEM, args=(target,)
            )
            chex.assert_trees_all_equal_shapes_and_dtypes((updates, new), (params, state))
            return (optax.apply_updates(params, updates), new), None

        end = jax.lax.scan(step, (start, tx.init(start)), length=40)[0][0]
        return loss(end[0] if kind == "solve" else end, target)

    targets = np.stack([TARGET, np.nan * TARGET, TARGET])
    ends = run_strictly(jax.vmap(run), targets)
    assert ends[0] == ends[2] < 0.8 * loss(START, TARGET)


@pytest.mark.parametrize("name", SOLVERS)
def test_one_call_traces_strictly(name):
    solver = SOLVERS[name]()
    traced = traced_strictly(lambda target: in_one_call(solver, target, history=True), TARGET)
    assert traced.out_info.x["w"].dtype == traced.out_info.value.dtype == np.float32


def on_batch(fn):
    return lambda *inputs: fn(*inputs[:-2], inputs[-2] + inputs[-1])


def noise(key):
    return 0.1 * jax.random.normal(key, (3,), np.float32)


NOISY = rbo.Bilevel(on_batch(PROBLEM.upper), PROBLEM.lower)
CERTAIN = {
    "minimize": lambda t, key: rbo.minimize(loss, START, (t,)),
    "solve": lambda t, key: rbo.solve(PROBLEM, START, START, (t,)),
    "minimax": lambda t, key: rbo.minimax(saddle, START, START, (t,)),
}
RANDOM = {
    "search": lambda t, key: rbo.search(
        loss, START, (t,), bounds=(-5, 5), key=key, budget=500, solver=rbo.structured_nes()
    ),
    "infer": lambda t, key: rbo.infer(
        density, START, (t,), key=key, structure=rbo.natural.Probed(1, 1)
    ),
    "a mixture": lambda t, key: rbo.infer(density, START, (t,), key=key, components=2),
    "sampled minimize": lambda t, key: rbo.minimize(
        on_batch(loss), START, (t,), batches=noise, key=key
    ),
    "sampled solve": lambda t, key: rbo.solve(NOISY, START, START, (t,), batches=noise, key=key),
}
CALLS = CERTAIN | RANDOM
CALLS["default search"] = lambda t, key: rbo.search(loss, START, (t,), bounds=(-5, 5), key=key)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("lanes_together")
def test_a_lane_depends_only_on_its_own_data_and_key(name):
    inputs = np.stack([TARGET, np.nan * TARGET, TARGET, TARGET]), jnp.stack([KEY] * 3 + [OTHER_KEY])
    lanes = run_strictly(jax.vmap(CALLS[name]), *inputs)
    points = lanes.x["w"]
    assert lanes.status[1] == rbo.Status.NON_FINITE
    assert points.dtype == lanes.value.dtype == np.float32
    assert np.isfinite(points).all()
    assert_array_equal(points[0], points[2])
    assert_allclose(points[0], TARGET, atol=0.1)
    if name in RANDOM and name != "infer":  # A Laplace fit of a Gaussian leaves nothing to chance.
        assert np.any(points[0] != points[3])


OTHERS = {
    "derivative of minimize": jax.grad(lambda t: CERTAIN["minimize"](t, KEY).x["w"].sum()),
    "derivative of solve": jax.grad(lambda t: CERTAIN["solve"](t, KEY).x["w"].sum()),
    "unrolled": jax.grad(
        lambda t: in_one_call(rbo.dog(), t, max_steps=3, unroll=True).value,
    ),
    "tolerance": lambda t: [in_one_call(s, t, tol=0.1).value for s in (rbo.lbfgs(), rbo.adarhd())],
    "stacked": lambda t: (
        rbo.solve(
            NOISY, START, START, (t,), batches=np.ones((2, 3), np.float32), key=KEY, tol=0.1
        ).value
    ),
    "hypergradient": lambda t: rbo.hypergradient(PROBLEM, START, START, (t,)),
    "link": lambda t: (link := rbo.hypergradient_link(PROBLEM, START)).update(
        None, link.init(START), START, args=(t,)
    )[0],
    "smooth": lambda t: [
        rbo.homotopy.smooth(loss, START, 0.5, (t,), estimator=name)
        for name in ("forward", "antithetic", "gradients")
    ],
    "wishart": lambda t: (
        rbo.natural.wishart_descent(0.1).update(jnp.diag(t), (), jnp.diag(t))[0],
        rbo.natural.Wishart.of(jnp.diag(t), 5).step(jnp.diag(t), 1, 0.1).sample(KEY, 2),
    ),
    "posterior": lambda t: [
        (q.sample(KEY, 2), q.log_prob(START), q.variance)
        for q in (CALLS[name](t, KEY).distribution for name in ("infer", "a mixture"))
    ],
    "spd network": lambda t: jax.grad(lambda net: net(jnp.diag(t)[None]).sum())(
        rbo.nn.SPDNet((3, 3, 2), key=KEY, dtype=np.float32)
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_interfaces_trace_strictly(name):
    leaves = jax.tree.leaves(traced_strictly(OTHERS[name], TARGET).out_info)
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", MANIFOLDS)
def test_every_manifold_traces_strictly(name):
    manifold, shape = MANIFOLDS[name]

    def run(key):
        x = manifold.random_point(key, (2, *shape), np.float32)
        options = {"manifold": manifold, "solver": rbo.trust_region()}
        u = manifold.project(x[0], manifold.random_tangent(key, x))
        results = [rbo.minimize(lambda x: jnp.sum(x**3), x, **options).x, manifold.norm(x[0], u)]
        results.append(manifold.transport(x[0], manifold.retract(x[0], u), u))
        with contextlib.suppress(NotImplementedError):
            results += [manifold.exp(x[0], u)]
            results += [manifold.log(x[0], x), manifold.dist(x[0], x)]
        return results

    assert {a.dtype for a in traced_strictly(run, KEY).out_info} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", CASES)
def test_every_structure_traces_strictly(name):
    structure = CASES[name][0]

    def run(x):
        fitted = rbo.infer(lambda x: -x @ x, x, structure=structure).distribution
        found = rbo.search(jnp.sum, x, solver=rbo.structured_nes(structure))
        return fitted.step(x, jnp.negative, 0.1, map="expm").log_prob(x), found.x

    results = traced_strictly(run, np.ones(6, np.float32)).out_info
    assert {a.dtype for a in results} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", [*CERTAIN, "default search", "infer"])
def test_a_plain_call_with_new_data_does_not_compile_again(name, compilations):
    CALLS[name](TARGET, KEY)
    compilations.clear()
    assert_allclose(CALLS[name](TARGET / 2, OTHER_KEY).x["w"], TARGET / 2, atol=0.1)
    assert not compilations
