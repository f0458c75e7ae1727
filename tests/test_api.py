"""Input as users bring it: the same result as clean input, or an error that names the cause."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo


def follow(x, y, *_):
    return jnp.sum((y - x) ** 2)


TARGET = rbo.Bilevel(lambda x, y, target: jnp.sum((y - target) ** 2), follow)
ZEROS = np.zeros(2)


@pytest.mark.parametrize(
    ("x0", "args"),
    [
        ([0, 0], ([1, 2],)),
        (np.zeros(2, int), np.array([1.0, 2.0])),
        (jnp.zeros(2), [[1.0, 2.0]]),
        (np.zeros(2, np.float32), (np.array([1.0, 2.0]),)),
    ],
)
def test_lists_integers_and_mixed_dtypes(x0, args):
    sol = rbo.solve(TARGET, x0, [0, 0], args, max_steps=1e3)
    assert sol.status is rbo.Status.CONVERGED
    assert sol.x.dtype == (np.float32 if np.asarray(x0).dtype == np.float32 else np.float64)
    assert_allclose(sol.x, [1, 2], rtol=1e-5)


def test_pytrees_keep_their_structure_and_static_parts():
    problem = rbo.Bilevel(
        lambda x, y, n, mode: jnp.sum((y[0][:n] - 1) ** 2) + (y[1] - {"two": 2}[mode]) ** 2,
        lambda x, y, n, mode: follow(x["a"], y[0]) + follow(x["b"][0], y[1]),
        x_manifold={"a": rbo.Sphere()},
    )
    x0 = {"a": [1, 0], "b": (0,), "name": "run", "flag": True, "none": None}
    sol = rbo.solve(problem, x0, (ZEROS, 0), (2, "two"))
    assert sol.converged
    assert (sol.x["name"], sol.x["flag"], sol.x["none"]) == ("run", True, None)
    assert_allclose([*sol.x["a"], *sol.x["b"]], [0.5**0.5, 0.5**0.5, 2], rtol=1e-6)


def test_an_equinox_model_with_activations_is_a_variable():
    inputs = np.linspace(-1, 1, 20)[:, None]
    body = eqx.nn.MLP(1, 4, 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    head = eqx.nn.Linear(4, "scalar", key=jax.random.key(1))

    def loss(body, head, inputs):
        return jnp.mean((jax.vmap(head)(jax.vmap(body)(inputs)) - inputs[:, 0] ** 2) ** 2)

    def lower(body, head, inputs):
        return loss(body, head, inputs) + 1e-3 * jnp.sum(head.weight**2)

    sol = rbo.solve(rbo.Bilevel(loss, lower), body, head, (inputs,), tol=1e-4)
    assert sol.converged
    assert_allclose(loss(sol.x, sol.y, inputs), sol.value, rtol=1e-4)
    assert sol.value < 1e-4


def test_works_without_64_bit_mode_and_with_strict_promotion():
    with jax.enable_x64(False), jax.numpy_rank_promotion("raise"):
        sol = rbo.solve(TARGET, ZEROS, ZEROS, (np.array([1.0, 2.0]),))
    assert sol.converged
    assert sol.x.dtype == np.float32


@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[1, 1], [1, 1]]])
def test_a_start_off_its_manifold_raises_or_under_jit_is_a_status(bad):
    problem = rbo.Bilevel(follow, follow, y_manifold=rbo.SPD())
    with pytest.raises(ValueError, match="y0 is not on SPD"):
        rbo.solve(problem, np.eye(2), bad)
    with pytest.raises(ValueError, match="y0 is not on SPD"):
        rbo.hypergradient(problem, np.eye(2), bad)
    with pytest.raises(ValueError, match="x0 holds NaN"):
        rbo.solve(problem, np.nan * np.eye(2), np.eye(2))
    sol = jax.jit(lambda y0: rbo.solve(problem, np.eye(2), y0))(np.array(bad, float))
    assert sol.status == rbo.Status.INVALID_START
    assert_allclose(sol.y, bad)


def call(problem=TARGET, x0=ZEROS, args=(ZEROS,), **keywords):
    return lambda: rbo.solve(problem, x0, ZEROS, args, **keywords)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (call(follow), TypeError, "problem must be an rbo.Bilevel"),
        (call(args=()), TypeError, "upper is called as .* with 0 args"),
        (call(rbo.Bilevel(lambda x, y, _: y, follow)), ValueError, r"upper .* shape \(2,\)"),
        (call(rbo.Bilevel(follow, lambda x, y, _: None)), TypeError, "lower must return a scalar"),
        (call(rbo.Bilevel(lambda x, y, _: (0.0, y), follow)), TypeError, "Pass has_aux=True"),
        (call(has_aux=True), TypeError, "must return a pair"),
        (call(x0=ZEROS.astype(np.float16)), TypeError, "x0 has dtype float16"),
        (call(x0={"w": jnp.zeros(2, jnp.bfloat16)}), TypeError, "x0.w has dtype bfloat16"),
        (call(x0=None), ValueError, "holds no numbers"),
        (call(rbo.Bilevel(follow, follow, rbo.Stiefel())), ValueError, "has 2 axes"),
        (lambda: rbo.Stiefel(5, 2), TypeError, "takes no dimensions"),
        (lambda: rbo.Euclidean(3), TypeError, "takes no dimensions"),
        (lambda: rbo.adarhd().init((np.zeros(2, int), ZEROS)), TypeError, "must hold float arrays"),
        (call(tol=-1), ValueError, "tol must be"),
        (call(max_steps=2.5), TypeError, "max_steps must be a whole number"),
        (call(max_steps=10**10), ValueError, "max_steps must be between"),
        (call(solver=rbo.adarhd), TypeError, "solver must be the result of calling"),
        (call(solver=optax.adam(0.1)), TypeError, "solver must be"),
        (lambda: rbo.Bilevel(follow, 1.0), TypeError, "lower must be a function"),
        (lambda: rbo.adarhd(0), ValueError, "learning_rate must be finite and positive"),
        (lambda: rbo.adarhd([1, 2]), TypeError, "use jax.vmap"),
        (lambda: rbo.adarhd(linear_solver="lu"), ValueError, "linear_solver must be one of"),
        (lambda: rbo.rhgd(lower_steps=0), ValueError, "lower_steps"),
        (lambda: rbo.adarhd().init(ZEROS), TypeError, r"pair \(x, y\)"),
        (lambda: rbo.adarhd().update(None, None, (ZEROS, ZEROS)), TypeError, "problem="),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_differentiating_an_update_or_a_hypergradient_is_refused_not_wrong():
    def through_closure(target):
        problem, tx = rbo.Bilevel(lambda x, y: follow(y, target), follow), rbo.adarhd()
        return tx.update(None, tx.init((ZEROS, ZEROS)), (ZEROS, ZEROS), problem=problem)[0]

    def through_x(x):
        return rbo.hypergradient(TARGET, x, ZEROS, (ZEROS,))

    for fn in (through_closure, through_x):
        with pytest.raises(NotImplementedError, match="cannot be differentiated"):
            jax.jacfwd(fn)(np.ones(2))


STAMPS = 1_700_000_000_000 + np.arange(2)


@pytest.mark.parametrize(
    "options",
    [
        {"args": (STAMPS,)},
        {"args": (STAMPS.tolist(),)},
        {"args": (STAMPS[0],)},
        {"batches": STAMPS},
    ],
    ids=["array", "list", "scalar", "batches"],
)
def test_an_integer_that_does_not_fit_is_refused(options):
    with (
        jax.enable_x64(False),
        pytest.raises(OverflowError, match="1700000000000, which overflows"),
    ):
        rbo.minimize(follow, ZEROS, **options)


def test_a_large_integer_in_a_start_becomes_its_float():
    with jax.enable_x64(False):
        assert_allclose(rbo.minimize(jnp.sum, STAMPS, tol=2).x, STAMPS, rtol=1e-7)


def test_a_numpy_stack_under_vmap_in_an_objective():
    stack = np.array([np.diag([1.0, 4]), np.diag([9.0, 1])])

    def spread(x):
        return jax.vmap(lambda a: rbo.SPD().squared_dist(x, a))(stack).sum()

    with jax.enable_x64(False):
        sol = rbo.minimize(spread, np.eye(2), manifold=rbo.SPD(), tol=1e-4)
    assert_allclose(sol.x, np.diag([3, 2]), atol=1e-3)


def test_every_status_has_advice_of_its_own():
    assert len({status.message for status in rbo.Status} - {""}) == len(rbo.Status)


def test_an_objective_may_have_annotations_that_only_a_type_checker_knows():
    def fn(x: Unknown) -> Unknown:  # noqa: F821
        return (x - 1) ** 2

    assert abs(rbo.minimize(fn, 0.0, tol=1e-6).x - 1) < 1e-6
