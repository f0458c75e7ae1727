"""Shardings that must be kept. `sweeps/test_devices.py` runs these on four devices."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from tests.solvers import SOLVERS, kind_of, loss
from tests.test_contract import CALLS, KEY, OTHERS, PROBLEM, START, TARGET, in_one_call

RNG = np.random.default_rng(0)
AUTO, EXPLICIT = (jax.make_mesh((4,), ("d",), (k,)) for k in (AxisType.Auto, AxisType.Explicit))
STIEFEL = rbo.Stiefel()


@pytest.fixture(params=["automatic", "explicit"])
def put(request):
    mesh = AUTO if request.param == "automatic" else EXPLICIT
    with jax.set_mesh(mesh) if mesh is EXPLICIT else contextlib.nullcontext():
        yield lambda tree, *spec: jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def orthonormal(rows, columns):
    return np.linalg.qr(normal(rows, columns))[0]


def largest_transfer(program):
    """The most entries that a device gets from one collective."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", program.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return max((math.prod(map(int, filter(None, s.split(",")))) for s in shapes), default=0)


def assert_sharded_alike(new, old):
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim) or a.size < 10_000


def stepper(tx):
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


RULES = {
    "adamw": lambda: rbo.riemannian(optax.adamw(0.01), STIEFEL),
    "long steps": lambda: rbo.riemannian(optax.sgd(100.0), STIEFEL),
    "dog": lambda: rbo.dog(0.1),
    "curved dog": lambda: rbo.riemannian(rbo.dog(0.1), STIEFEL),
    "kronecker": lambda: rbo.kronecker_ngd(0.01),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("by_rows", [True, False], ids=["rows", "columns"])
def test_a_rule_keeps_nine_weights_and_its_state_sharded(name, by_rows, put):
    turn, spec = (np.asarray, ("d",)) if by_rows else (np.transpose, (None, "d"))
    weights = [turn(orthonormal(2048, 8)) for _ in range(9)]
    slopes, tx = [turn(normal(2048, 8)) for _ in range(9)], RULES[name]()
    with jax.set_mesh(jax.make_mesh((1,), ("d",), (AxisType.Auto,))):
        expected = jax.device_get(tx.update(slopes, tx.init(weights), weights)[0])
    params, gradients = put((weights, slopes), *spec)
    program = stepper(tx).lower(params, state := tx.init(params), gradients).compile()
    assert "all-gather" not in program.as_text()
    assert largest_transfer(program) <= 2048 * 8 / 4 or name == "kronecker"
    moved, state = program(params, state, gradients)
    assert_sharded_alike(moved, gradients)
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.shape == weights[0].shape]
    assert_sharded_alike(large, gradients[:1] * len(large))
    assert_allclose(np.subtract(jax.device_get(moved), weights), expected, atol=1e-5)


def test_a_rule_takes_sharded_weights_of_half_precision(put):
    params = put(jnp.bfloat16(orthonormal(2048, 8)), "d")
    tx, gradients = RULES["adamw"](), put(jnp.bfloat16(normal(2048, 8)), "d")
    program = stepper(tx).lower(params, state := tx.init(params), gradients).compile()
    assert "all-gather" not in program.as_text()
    moved, state = program(params, state, gradients)
    assert_sharded_alike([moved, *state.residuals], [gradients] * 2)
    assert STIEFEL.contains(jax.device_get(moved))


def ridge(w, inputs, targets, penalty=0.01):
    return jnp.mean((inputs @ w - targets) ** 2) + penalty * jnp.sum(w**2)


INPUTS = normal(8, 400, 6)
TARGETS = INPUTS @ normal(6, 2) + normal(8, 400, 2)
ROWS = INPUTS.reshape(-1, 6)
FIT = np.linalg.solve(
    ROWS.T @ ROWS / 6400 + 0.01 * np.eye(6), ROWS.T @ TARGETS.reshape(-1, 2) / 6400
)
ZEROS = np.zeros((6, 2), np.float32)
TUNING = rbo.Bilevel(
    lambda x, w, *data: ridge(w, *data, 0) + (x - math.log(0.01)) ** 2 * 1e3,
    lambda x, w, *data: ridge(w, *data, jnp.exp(x)),
)
FITS = {
    "minimize": lambda data: rbo.minimize(ridge, ZEROS, data).x,
    "batches": lambda data: (
        rbo.minimize(lambda w, b: ridge(w, *b), ZEROS, batches=data, tol=1e-4).x
    ),
    "solve": lambda data: rbo.solve(TUNING, np.float32(-4), ZEROS, data, tol=1e-2).y,
    "derivative": lambda data: (
        jax.grad(
            lambda s: (
                jnp.sum(s * rbo.minimize(ridge, ZEROS, (data[0], data[1] * s), tol=1e-4).x) / 2
            )
        )(jnp.float32(1))
        * (FIT / FIT.sum())
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_solve_keeps_a_stack_of_data_sharded(name, put):
    data = put((INPUTS, TARGETS), None, "d")
    program = jax.jit(FITS[name]).lower(data).compile()
    assert "all-gather" not in program.as_text()
    assert 0 < largest_transfer(program) < 400
    assert_allclose(program(data), FIT, atol=1e-3)


def nearest_pair(x, targets):
    return sum(jnp.sum(jnp.cosh(x[key] - targets[key])) for key in "uv") + (x["bias"] - 1) ** 2


PAIRS = {
    "minimize": lambda x, t: rbo.minimize(nearest_pair, x, (t,)).x,
    "solve": lambda x, t: (
        rbo.solve(
            rbo.Bilevel(
                lambda x, y, t: (x - 1) ** 2 + (y["bias"] - 1) ** 2,
                lambda x, y, t: nearest_pair(y, t) + (y["bias"] - x) ** 2,
            ),
            np.float32(0),
            x,
            (t,),
            tol=1e-3,
        ).y
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_solve_keeps_two_large_leaves_sharded(name, put):
    targets = put({"u": normal(1024, 32), "v": normal(20_000)}, "d")
    start = jax.tree.map(lambda a: 0 * a, targets) | {"bias": np.float32(0)}
    program = jax.jit(PAIRS[name]).lower(start, targets).compile()
    assert largest_transfer(program) < 400
    end = program(start, targets)
    assert_allclose(end.pop("bias"), 1, atol=1e-2)
    assert_sharded_alike(end, targets)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-2), end, targets)


def test_a_plain_call_keeps_sharded_columns(put):
    target = put(normal(8, 4096), None, "d")
    sol = rbo.minimize(
        lambda x: -jnp.sum(x * target),
        put(np.eye(8, 4096, dtype="f"), None, "d"),
        manifold=STIEFEL,
        tol=1e-2,
    )
    assert_sharded_alike(sol.x, target)
    left, _, right = np.linalg.svd(target, full_matrices=False)
    assert_allclose(sol.x, left @ right, atol=1e-3)


def test_a_manifolds_methods_keep_a_sharded_point(put):
    given = normal(4096, 4)
    x = STIEFEL.nearest(u := put(given, "d"))
    assert STIEFEL.contains(x)
    assert_sharded_alike([x, STIEFEL.retract(x, STIEFEL.project(x, u))], [u, u])
    assert_allclose(x, STIEFEL.nearest(given), atol=1e-6)


def test_a_sweep_runs_under_a_mesh(put):
    data = put(TARGETS, "d")
    if data.sharding.mesh.explicit_axes:
        with pytest.raises(ValueError, match="Take it off the mesh"):
            rbo.sweep(lambda a: a * data, a=[1.0])
        data = jax.device_get(data)
    grid = rbo.sweep(
        lambda a: rbo.minimize(ridge, ZEROS, (INPUTS, a * data), tol=1e-4).x, a=[1.0, 2]
    )
    assert_allclose(grid.results, [FIT, 2 * FIT], atol=1e-3)


def test_an_objective_may_name_its_explicit_shardings():
    def fn(w, inputs):
        return jnp.mean((jnp.dot(inputs, w, out_sharding=P()) - 1) ** 2)

    inputs = normal(50, 8)
    with jax.set_mesh(EXPLICIT):
        w, data = jax.device_put((np.zeros(8, "f"), inputs), (P("d"), P(None, "d")))
        sol = rbo.minimize(fn, w, (data,), tol=1e-5)
    assert sol.x.sharding.spec == P("d")
    assert_allclose(sol.x, np.linalg.lstsq(inputs, np.ones(50))[0], atol=1e-4)


def on_each_device(fn, **specs):
    specs = {"in_specs": P("d"), "out_specs": P("d")} | specs
    return jax.jit(jax.shard_map(fn, mesh=AUTO, **specs))


FOUR_TARGETS = TARGET * np.float32([[1], [2], [-1], [0.5]])


@pytest.mark.parametrize("name", ["minimize", "solve"])
def test_in_shard_map_each_device_solves_its_own_problem(name):
    run = on_each_device(lambda t: CALLS[name](t[0], KEY).x["w"][None])
    assert_allclose(run(FOUR_TARGETS), FOUR_TARGETS, atol=1e-3)


def test_in_shard_map_devices_solve_one_problem_together_and_differentiate_it():
    def fit(scale, inputs, targets):
        def mean(w):
            return jax.lax.pmean(ridge(w, inputs, scale * targets), "d")

        return rbo.minimize(mean, ZEROS).x

    run = on_each_device(fit, in_specs=(P(), P("d"), P("d")), out_specs=P())
    x, slope = jax.jvp(lambda s: run(s, INPUTS, TARGETS), (np.float32(1),), (np.float32(1),))
    assert_allclose([x, slope], [FIT, FIT], atol=1e-3)


def test_in_shard_map_each_device_differentiates_its_own_solution_on_shared_data():
    def fit(scale):
        return rbo.minimize(ridge, ZEROS, (INPUTS, scale[0] * TARGETS), tol=1e-4).x.sum()

    assert_allclose(on_each_device(jax.grad(fit))(np.float32([1, 2, 3, 4])), FIT.sum(), rtol=1e-3)


def test_in_shard_map_a_point_that_is_split_is_refused():
    def run(x):
        return rbo.minimize(lambda x: jax.lax.psum(jnp.sum(x**2), "d"), x).x

    with pytest.raises(ValueError, match=r"x0 differs along the axes .'d'.*outside shard_map"):
        on_each_device(run)(np.ones(8))


def test_in_shard_map_a_piece_of_a_stiefel_weight_is_no_point():
    tx, x = rbo.riemannian(optax.sgd(0.1), STIEFEL), orthonormal(64, 2)
    assert np.isnan(on_each_device(lambda x: tx.update(x, tx.init(x), x)[0])(x)).all()


INTERFACES = OTHERS | {
    name: lambda t, call=call: call(t, KEY).value for name, call in CALLS.items()
}


@pytest.mark.parametrize("name", INTERFACES)
def test_in_shard_map_every_interface_traces(name):
    def run(t):
        return sum(leaf.sum() for leaf in jax.tree.leaves(INTERFACES[name](t[0])))[None]

    assert on_each_device(run).eval_shape(FOUR_TARGETS).shape == (4,)


@pytest.mark.parametrize("name", SOLVERS)
def test_in_shard_map_every_solver_traces_in_a_call_and_in_a_scan(name):
    tx, kind = SOLVERS[name](), kind_of(SOLVERS[name]())

    def run(t):
        def step(carry, _):
            params, state = carry
            given = jax.grad(loss)(params, t[0]) if kind == "rule" else None
            updates, state = tx.update(
                given, state, params, value_fn=loss, problem=PROBLEM, args=(t[0],)
            )
            return (optax.apply_updates(params, updates), state), None

        start = jax.lax.pcast((START, START) if kind == "solve" else START, "d", to="varying")
        jax.lax.scan(step, (start, tx.init(start)), length=2)
        return in_one_call(tx, t[0], **({} if kind == "search" else {"tol": 0.1})).value[None]

    assert on_each_device(run).eval_shape(FOUR_TARGETS).shape == (4,)


def test_a_callback_of_a_padded_sweep_fires_once_for_each_lane():
    seen = []

    def run(a):
        jax.debug.callback(lambda a: seen.append(int(a)), a)
        return a

    assert rbo.sweep(run, a=range(5)).results.tolist() == list(range(5))
    assert sorted(seen) == list(range(5))
