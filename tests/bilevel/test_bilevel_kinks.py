"""Bilevel problems with bounds at either level, and with a penalty below."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxopt_rbo as rbo
from tests.regressions import assert_same_sparse, elastic_net, halves, on_support, squares


def validation(x, w, *data):
    return squares(w, *data[2:])


def training(x, w, *data):
    return squares(w, *data[:2]) + jnp.exp(x[1]) * (w @ w) / 2


NET = rbo.Bilevel(validation, training, y_penalty=lambda x, *data: rbo.L1(jnp.exp(x[0])))


def true_value(x, data):
    return float(squares(elastic_net(*data[:2], *np.exp(x)), *data[2:]))


def true_gradient(x, data):
    (l1, l2), (inputs, targets, held_inputs, held_targets) = np.exp(x), data
    w = elastic_net(inputs, targets, l1, l2)
    v = on_support(inputs, w, held_inputs.T @ (held_inputs @ w - held_targets) / len(inputs), l2)
    return -np.array([l1 * v @ np.sign(w), l2 * v @ w])


@pytest.mark.parametrize("x", [(-2.0, -2.0), (-4.0, -9.0), (5.0, 0.0)])
@pytest.mark.parametrize("start", [0, 1])
def test_hypergradients_equal_the_closed_form_on_the_support(x, start, dtype):
    data = halves(40, 150)
    x0, y0, *args = (np.asarray(a, dtype) for a in (x, np.full(150, start), *data))
    found = rbo.hypergradient(NET, x0, y0, args)
    np.testing.assert_allclose(
        found, true_gradient(x, data), atol=1e-9 if dtype == np.float64 else 1e-4
    )


def test_raw_and_duplicate_columns_change_no_hypergradient():
    data, units = halves(40, 75), 10 ** np.random.default_rng(0).uniform(-3, 3, 150)
    problem = rbo.Bilevel(
        validation,
        lambda x, w, *data: squares(w, *data[:2]),
        y_penalty=lambda x, *data: rbo.L1(jnp.exp(x) * units),
    )
    raw = [np.tile(a, 2) * units if a.ndim == 2 else a for a in data]
    found = rbo.hypergradient(problem, -2.0, np.zeros(150), raw)
    assert found == pytest.approx(true_gradient([-2, -np.inf], data)[0], rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_tuning_an_elastic_net_ends_at_a_local_minimum(seed):
    data = halves(40, 150, seed)
    sol = rbo.solve(NET, [-1, -1], np.zeros(150), data)
    assert sol.converged
    assert sol.value == pytest.approx(true_value(sol.x, data), rel=1e-8)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    nearby = np.asarray(sol.x) + 1e-3 * np.stack([np.cos(angles), np.sin(angles)], 1)
    assert min(true_value(x, data) for x in nearby) >= sol.value * (1 - 1e-7)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_minimum_on_a_kink_of_the_outer_function(tol):
    # y = max(|x0 + x1| - 1, 0) in size. F falls along x0 + x1 until y leaves zero.
    def upper(x, y, pull):
        return 3 * jnp.sum(y) - x.sum() + (x[0] - x[1] - pull) ** 2

    problem = rbo.Bilevel(upper, lambda x, y, pull: (y - x.sum()) ** 2 / 2, y_penalty=rbo.L1(1))
    sol, slopes = jax.jvp(
        lambda pull: rbo.solve(
            problem, [0.1, 0.2], 0, (pull,), solver=rbo.implicit_lbfgs(), tol=tol
        ),
        (0.4,),
        (1.0,),
    )
    assert sol.converged
    np.testing.assert_allclose(sol.x, [0.7, 0.3], atol=1e-3 if tol is None else 1e-5)
    assert sol.grad_norm <= (tol or 1e-2)
    assert np.isnan(slopes.x).all()


PULLS = np.array([3.0, -2.0, 0.1, 1.0])


def boxed(high=10.0, **options):
    """y is the pulls, shrunk by 0.5 and cut off at x[0]; x[1] wants to be 3."""

    def upper(x, y, *args):
        return (y[0] - 2) ** 2 / 2 + (y[3] - x[1] / 4) ** 2 + (x[1] - 3) ** 2 / 2

    def lower(x, y, *args):
        return jnp.sum((y - PULLS) ** 2) / 2 + 0.1 * y[0] * y[3]

    sides = {"x_bounds": (0.6, [10, high]), "y_bounds": lambda x, *args: (None, x[0])}
    return rbo.Bilevel(upper, lower, y_penalty=rbo.L1(0.5), **sides | options)


def boxed_solution(high):
    first = (2 + 0.2 * (0.5 - high / 4)) / 1.02
    return jnp.array([first, high]), jnp.array([first, -1.5, 0, 0.5 - 0.1 * first])


def test_solutions_follow_the_bounds_of_both_levels():
    def solved(high):
        sol = rbo.solve(boxed(high), [1, 1], np.zeros(4), solver=rbo.implicit_lbfgs(), tol=1e-10)
        return sol.x, sol.y

    found, expected = (jax.jvp(fn, (2.0,), (1.0,)) for fn in (solved, boxed_solution))
    np.testing.assert_allclose(
        *(np.concatenate(jax.tree.leaves(a)) for a in (found, expected)), atol=1e-8
    )


@pytest.mark.parametrize(
    "solver",
    [
        None,
        rbo.adarhd(),
        rbo.adarhd_s(),
        rbo.double_loop(rbo.lbfgs(), outer=optax.sgd(0.3)),
        rbo.double_loop(optax.sgd(0.5), rbo.parts.unrolled(40), optax.sgd(0.3), warm_start=False),
    ],
    ids=["default", "adarhd", "adarhd_s", "lbfgs", "unrolled"],
)
def test_each_kind_of_solver_keeps_to_bounds_and_zeros(solver):
    sol = rbo.solve(boxed(2.0), [1, 1], np.zeros(4), solver=solver, tol=solver and 1e-6)
    x, y = boxed_solution(2.0)
    assert sol.converged
    assert sol.x[1] == 2
    np.testing.assert_allclose(sol.x, x, atol=1e-5)
    assert_same_sparse(sol.y, np.asarray(y), 1e-5)


def test_the_link_and_an_optax_loop():
    problem, (best, _) = boxed(2.0), boxed_solution(2.0)
    link = rbo.hypergradient_link(problem, np.zeros(4))
    tx = optax.chain(link, rbo.riemannian(optax.sgd(0.3), bounds=problem.x_bounds))
    x = jnp.ones(2)
    state, update = tx.init(x), jax.jit(tx.update)
    for _ in range(60):
        moves, state = update(None, state, x)
        x = optax.apply_updates(x, moves)
    np.testing.assert_allclose(x, best, atol=1e-6)
    assert update(None, state, x + 1)[1][0].status == rbo.Status.INVALID_START

    solver, pair = rbo.adarhd(), (jnp.ones(2), jnp.zeros(4))
    state = solver.init(pair)
    for _ in range(100):
        moves, state = solver.update(None, state, pair, problem=problem)
        pair = optax.apply_updates(pair, moves)
    np.testing.assert_allclose(pair[0], best, atol=1e-4)


def test_the_outer_objective_solves_the_lower_problem_with_its_kinks():
    x, y = boxed_solution(2.0)
    assert rbo.outer_objective(boxed(), np.full(4, 9))(x) == pytest.approx(boxed().upper(x, y))


def test_tuning_a_lasso_on_batches():
    data = halves(128, 60)
    problem = rbo.Bilevel(
        lambda x, w, batch: squares(w, *batch),
        lambda x, w, batch: squares(w, *batch),
        y_penalty=lambda x: rbo.L1(jnp.exp(x)),
    )
    inputs, targets, *held = (a.reshape(4, 32, *a.shape[1:]) for a in data)
    batches = rbo.LevelBatches(tuple(held), (inputs, targets))
    sol = rbo.solve(problem, -1.0, np.zeros(60), batches=batches, key=jax.random.key(0))
    best = scipy.optimize.minimize_scalar(lambda x: true_value([x, -np.inf], data), bounds=(-6, 0))
    assert_same_sparse(sol.y, elastic_net(*data[:2], float(np.exp(sol.x))), 1e-3)
    assert sol.value <= 1.05 * best.fun


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"x_bounds": (1, 0)}, "x_bounds is .low, high."),
        ({"y_bounds": (1, 0)}, "y_bounds is .low, high."),
        ({"y_bounds": (1, 2)}, "y0 = .* lies outside the bounds"),
        ({"y_bounds": lambda: (0, 1)}, "y_bounds"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rbo.solve(boxed(**options), [1, 1], np.zeros(4))


def test_the_penalty_estimator_refuses_kinks_below():
    with pytest.raises(TypeError, match="neither y_bounds nor y_penalty"):
        rbo.solve(boxed(), [1, 1], np.zeros(4), solver=rbo.rf2sa())


@pytest.mark.parametrize("x", [(-1.0, -2.0), (-7.0, 0.0)], ids=["few free", "many free"])
def test_large_data_gives_the_same_hypergradient_on_its_free_columns(x):
    data = halves(300, 600)
    found = rbo.hypergradient(NET, list(x), np.zeros(600), data)
    np.testing.assert_allclose(found, true_gradient(x, data), rtol=1e-7)


@pytest.mark.slow
def test_strict_promotion_and_no_leaked_tracers():
    def upper(x, y):
        return jnp.sum((y["rows"] - 1) ** 2) + jnp.sum(y["basis"])

    problem = rbo.Bilevel(
        upper,
        lambda x, y: upper(x, y),
        y_manifold={"basis": rbo.Stiefel()},
        x_bounds=(0, 1),
        y_bounds=lambda x: (None, {"rows": x, "basis": None}),
        y_penalty=lambda x: {"rows": rbo.GroupL1(x), "basis": rbo.L1(x[0])},
    )
    x, y = np.full(2, 0.5, "f"), {"rows": np.zeros((2, 2), "f"), "basis": np.eye(3, 2, dtype="f")}
    tx = rbo.riemannian(optax.sgd(0.1), bounds=(0, [1, 2]), penalty=rbo.L1(0.1))

    def run(x):
        moves, _ = tx.update(x, tx.init(x), x)
        return rbo.solve(problem, x + moves, y, solver=rbo.implicit_lbfgs()).x

    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        assert jax.eval_shape(run, x).dtype == np.float32


@pytest.mark.slow
def test_an_ill_conditioned_svm_dual_follows_its_bound():
    table, labels = load_breast_cancer(return_X_y=True)
    table, signs = scale(table)[:200], 2.0 * labels[:200] - 1
    gram = (np.exp(-3e-4 * ((table[:, None] - table) ** 2).sum(-1)) + 1) * np.outer(signs, signs)
    problem = rbo.Bilevel(
        lambda c, a: a.sum(), lambda c, a: a @ gram @ a / 2 - a.sum(), y_bounds=lambda c: (0, c)
    )
    root = np.linalg.cholesky(gram)
    a = scipy.optimize.lsq_linear(
        root.T, np.linalg.solve(root, np.ones(200)), (0, 1000), "bvls", tol=1e-14, max_iter=10**4
    )
    free, high = a.active_mask == 0, a.active_mask == 1
    moves = np.linalg.solve(gram[np.ix_(free, free)], -gram[np.ix_(free, high)].sum(1))
    assert rbo.hypergradient(problem, 1000, np.zeros(200)) == pytest.approx(
        high.sum() + moves.sum()
    )
