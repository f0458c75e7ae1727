"""`rbo.minimize` with bounds and penalties, against other solvers and optimality conditions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import jaxopt_rbo as rbo
from tests.regressions import assert_same_sparse, elastic_net, regression, squares

TALL, WIDE = (60, 24), (40, 150)
SHAPES = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])


def fit(inputs, targets, start=0.0, **options):
    x0 = np.full(inputs.shape[1], start, inputs.dtype)
    sol = rbo.minimize(squares, x0, (inputs, targets), **options)
    assert sol.converged, sol
    return sol


@SHAPES
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("weight", [0.01, 0.1, 1.0, 100.0])
def test_the_lasso(shape, weight, start):
    data = regression(*shape, seed=int(weight * 100))
    sol, expected = fit(*data, start, penalty=rbo.L1(weight)), elastic_net(*data, weight)
    assert_same_sparse(sol.x, expected)
    assert sol.value == pytest.approx(squares(expected, *data) + weight * np.abs(expected).sum())
    assert expected.any() == (weight < np.abs(data[1] @ data[0]).max() / shape[0])


@SHAPES
def test_raw_columns(shape, dtype):
    inputs, targets = regression(*shape)
    units = 10 ** np.random.default_rng(1).uniform(-3, 3, shape[1])
    sol = fit((inputs * units).astype(dtype), targets.astype(dtype), penalty=rbo.L1(0.1 * units))
    assert sol.x.dtype == dtype
    accuracy = 1e-8 if dtype == np.float64 else 2e-3
    assert_same_sparse(sol.x * units, elastic_net(inputs, targets, 0.1), accuracy)


@SHAPES
def test_duplicate_columns_share_their_weight(shape):
    inputs, targets = regression(shape[0], shape[1] // 2)
    sol = fit(np.tile(inputs, 2), targets, penalty=rbo.L1(0.1))
    assert_same_sparse(sol.x.reshape(2, -1).sum(0), elastic_net(inputs, targets, 0.1))


@SHAPES
def test_non_negative_least_squares_and_lasso(shape):
    data = regression(*shape, seed=3)
    sol = fit(*data, bounds=(0, None), penalty=rbo.L1(0.05))
    assert_same_sparse(sol.x, elastic_net(*data, 0.05, positive=True))
    data = np.abs(data[0]), data[1]
    sol = fit(*data, bounds=(0, None), penalty=rbo.L1(0.0))
    assert_same_sparse(sol.x, scipy.optimize.nnls(*data)[0])


@pytest.mark.parametrize(
    "solver",
    [
        None,
        rbo.trust_region(),
        rbo.conjugate_gradient(),
        rbo.barzilai_borwein(),
        rbo.structured_newton(),
    ],
)
def test_active_and_equal_bounds_are_exact(solver):
    inputs, targets = regression(*TALL)
    low, high = np.full(24, -0.1), np.full(24, 0.3)
    low[0] = high[0] = 0.1
    sol = fit(inputs, targets, 0.1, bounds=(low, high), solver=solver, tol=1e-10)
    rest = inputs[:, 1:], targets - 0.1 * inputs[:, 0]
    expected = scipy.optimize.lsq_linear(*rest, (-0.1, 0.3), "bvls", tol=1e-14)
    np.testing.assert_allclose(sol.x[1:], expected.x, atol=1e-8)
    np.testing.assert_array_equal(
        1 * (sol.x == 0.3)[1:] - (sol.x == -0.1)[1:], expected.active_mask
    )
    assert sol.x[0] == 0.1


class ElasticNet(rbo.Penalty):
    l1: float
    l2: float

    def value(self, x):
        return jnp.sum(self.l1 * jnp.abs(x) + self.l2 * x**2 / 2)


class Hinge(rbo.Penalty):
    def value(self, x):
        return jnp.sum(jnp.maximum(x, 0))


class Length(rbo.Penalty):
    def value(self, x):
        return jnp.linalg.norm(x)


def test_a_users_own_penalties():
    data = regression(*WIDE)
    assert_same_sparse(fit(*data, penalty=ElasticNet(0.1, 0.3)).x, elastic_net(*data, 0.1, 0.3))
    targets = np.array([-2.0, 0.5, 3.0])
    sol = rbo.minimize(
        lambda x: jnp.sum((x - targets) ** 2) / 2, np.ones(3), penalty=Hinge(), tol=1e-9
    )
    assert_same_sparse(sol.x, np.array([-2, 0, 2]))


@SHAPES
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_the_group_lasso_meets_its_optimality_conditions(shape, start):
    data, weights = regression(*shape), np.linspace(0.1, 0.3, shape[1] // 3)
    sol = rbo.minimize(
        squares, np.full((len(weights), 3), start), data, penalty=rbo.GroupL1(weights)
    )
    slopes, sizes = jax.grad(squares)(sol.x, *data), np.linalg.norm(sol.x, axis=1)
    used = sizes > 0
    assert sol.converged
    assert 0 < used.sum() < len(used)
    pulls = (weights[used] / sizes[used])[:, None] * sol.x[used]
    np.testing.assert_allclose(slopes[used], -pulls, atol=1e-8)
    assert np.all(np.linalg.norm(slopes[~used], axis=1) < weights[~used])


def test_sparse_logistic_regression_with_a_free_intercept():
    inputs, targets = regression(200, 24)
    signs = np.where(targets > 0.5, 1, -1)

    def loss(model):
        return jnp.sum(jax.nn.softplus(-signs * (inputs @ model["w"] + model["b"])))

    peer = LogisticRegression(C=0.2, l1_ratio=1, solver="saga", tol=1e-14, max_iter=10**5)
    peer.fit(inputs, signs)
    forms = [{"w": rbo.L1(5)}, rbo.L1({"w": 5}), rbo.L1({"w": [5] * 24, "b": 0})]
    forms.append(lambda path, leaf: rbo.L1(5) if path == "w" else None)
    for penalty in forms:
        sol = rbo.minimize(loss, {"w": [0] * 24, "b": 0}, penalty=penalty)
        assert_same_sparse(sol.x["w"], peer.coef_[0])
        assert sol.x["b"] == pytest.approx(peer.intercept_[0], abs=1e-8)


def test_the_dual_of_a_support_vector_machine():
    inputs, targets = regression(150, 6)
    signs, kernel = np.sign(targets), np.exp(-0.2 * ((inputs[:, None] - inputs) ** 2).sum(-1))
    kernel = kernel.astype(np.float32).astype(float)  # libsvm keeps its kernel in float32.
    peer = SVC(C=2, kernel="precomputed", tol=1e-12).fit(kernel, signs)
    expected = np.zeros(150)
    expected[peer.support_] = np.abs(peer.dual_coef_[0])

    def dual(a):  # With the intercept given, its equality constraint is gone.
        return (a * signs) @ kernel @ (a * signs) / 2 - jnp.sum(a * (1 - peer.intercept_ * signs))

    sol = rbo.minimize(dual, np.zeros(150), bounds=(0, 2))
    assert_same_sparse(sol.x, expected)
    np.testing.assert_array_equal(sol.x == 2, expected == 2)


def test_a_maximum_on_a_bound_and_an_infinite_slope_are_no_obstacle():
    def fn(x):
        assert_inside = jnp.where(jnp.all((x >= 0) & (x <= 2)), 0, jnp.nan)
        return -(x[0] ** 2) + jnp.sqrt(x[1]) + (x[2] - 1) ** 2 + assert_inside

    sol = rbo.minimize(fn, [0, 1, 0], bounds=([0, 0, 0], [2, None, 2]))
    assert sol.converged
    np.testing.assert_allclose(sol.x, [2, 0, 1], rtol=1e-9)


@pytest.mark.parametrize("bounds", [None, np.transpose([(None, 1), (-1, None)])])
@pytest.mark.parametrize(("start", "scale"), [(0, 1), (0, 1e16), (1e-17, 1)])
def test_a_start_on_a_maximum_of_value_zero_does_not_diverge(bounds, start, scale):
    x0, scale = np.full(2, start, np.float32), np.float32(scale)
    sol = rbo.minimize(lambda x: scale * jnp.sum(x**4 - x**2), x0, bounds=bounds)
    assert sol.converged
    assert sol.value == pytest.approx(-scale / 2)


def explained(x, covariance):
    return -jnp.sum(x * (covariance @ x))


def leading(count):
    covariance = np.cov(regression(100, 16)[0].T)
    return np.linalg.eigh(covariance)[1][:, -count:], covariance


@pytest.mark.parametrize("weight", [0.3, 1.0, 3.0])
def test_sparse_components_on_stiefel_are_stationary(weight, dtype):
    start, covariance = (a.astype(dtype) for a in leading(3))
    sol = rbo.minimize(
        explained, start, (covariance,), manifold=rbo.Stiefel(), penalty=rbo.L1(weight)
    )
    x, accuracy = np.asarray(sol.x, float), 1e-7 if dtype == np.float64 else 5e-3
    assert sol.converged
    assert (x == 0).sum() >= 10
    np.testing.assert_allclose(x.T @ x, np.eye(3), atol=100 * np.finfo(dtype).eps)
    # Some symmetric multiplier, and some subgradient on the zeros, must cancel the gradient.
    units = [np.outer(a, b) + np.outer(b, a) for a in np.eye(3) for b in np.eye(3)]
    system = np.column_stack([*((x @ s).ravel() for s in units), np.eye(48)[:, x.ravel() == 0]])
    limits = np.where(np.arange(system.shape[1]) < 9, 1e3, weight)
    slopes = (weight * np.sign(x) - 2 * covariance @ x).ravel()
    assert (
        np.abs(scipy.optimize.lsq_linear(system, -slopes, (-limits, limits), "bvls").fun).max()
        < accuracy
    )


@pytest.mark.parametrize(
    ("options", "shrink"),
    [
        ({"penalty": rbo.L1(0.5)}, lambda c: np.sign(c) * np.maximum(np.abs(c) - 0.5, 0)),
        ({"bounds": (0, None)}, lambda c: np.maximum(c, 0)),
    ],
)
def test_sparse_and_non_negative_points_on_spheres(options, shrink):
    pull, start = np.random.default_rng(0).normal(size=(2, 9)), np.full((2, 9), 1 / 3)
    sol = rbo.minimize(lambda x: -jnp.sum(pull * x), start, manifold=rbo.Sphere(), **options)
    assert sol.converged
    assert_same_sparse(sol.x, shrink(pull) / np.linalg.norm(shrink(pull), axis=1, keepdims=True))


def test_many_leaves_on_several_manifolds():
    pulls = np.random.default_rng(0).normal(size=(10, 3))

    def fn(x):
        flat = jnp.sum((jnp.stack(x["flat"]) - pulls) ** 2) / 2
        return flat + jnp.sum(rbo.SPD().squared_dist(x["spd"], 2 * jnp.eye(2)))

    start = {"flat": list(np.zeros((10, 3))), "spd": np.eye(2)}
    bounds = None, {"flat": 0.25, "spd": None}
    options = {"manifold": {"spd": rbo.SPD()}, "penalty": {"flat": rbo.L1(0.5)}, "bounds": bounds}
    sol = rbo.minimize(fn, start, tol=1e-10, **options)
    expected = np.minimum(np.sign(pulls) * np.maximum(np.abs(pulls) - 0.5, 0), 0.25)
    assert_same_sparse(np.stack(sol.x["flat"]), expected)
    np.testing.assert_allclose(sol.x["spd"], 2 * np.eye(2), atol=1e-8)


@SHAPES
def test_a_kink_written_by_hand_points_to_the_arguments(shape):
    data = regression(*shape)
    sol = rbo.minimize(lambda w: squares(w, *data) + 0.1 * jnp.abs(w).sum(), np.ones(shape[1]))
    assert not sol.converged
    assert all(word in sol.message for word in ("kink", "penalty=", "bounds="))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"bounds": (1, 0)}, "bounds is .low, high., but for x0"),
        (lambda: {"bounds": [(0, 1)] * 3}, "bounds must be one pair"),
        (lambda: {"bounds": (np.zeros(4), None)}, r"bounds\[0\] must be a number"),
        (lambda: {"bounds": (2, 3), "tol": 1.0}, "x0 = .* lies outside the bounds"),
        (lambda: {"bounds": (0, 1), "manifold": rbo.Sphere()}, "bounds can only be 0"),
        (lambda: {"bounds": (0, 1), "manifold": rbo.Positive()}, "cannot have bounds"),
        (lambda: {"penalty": rbo.L1([1, -1, 1])}, "weight of L1 must be finite and at least 0"),
        (lambda: {"penalty": rbo.L1(np.ones(4))}, "weight of L1 has shape"),
        (lambda: {"penalty": rbo.GroupL1(1, axis=1)}, "axis=1"),
        (lambda: {"penalty": Length()}, "Length.value must be a sum over the entries"),
        (lambda: {"penalty": 0.1}, "penalty must hold penalties"),
        (lambda: {"penalty": jnp.abs}, "penalty"),
        (lambda: {"penalty": {"w": rbo.L1(1)}}, "penalty tree does not match"),
        (lambda: {"penalty": rbo.L1(1), "manifold": rbo.Simplex()}, "cannot have a penalty"),
        (lambda: {"penalty": rbo.L1(1), "solver": rbo.slgh()}, "neither bounds"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rbo.minimize(jnp.sum, np.eye(3)[0], **options())


def test_traced_mistakes_are_a_status():
    def status(low, weight):
        options = {"bounds": (low, 1.0), "penalty": rbo.L1(weight), "tol": 1e-6}
        return rbo.minimize(jnp.sum, np.zeros(3), **options).status

    statuses = jax.vmap(status)(jnp.array([-1.0, 0.5, 2, -1]), jnp.array([0.5, 0.5, 0.5, -0.5]))
    assert statuses.tolist() == [rbo.Status.CONVERGED] + [rbo.Status.INVALID_START] * 3


def test_a_traced_bound_on_a_sphere_must_be_zero():
    def status(low):
        options = {"bounds": (low, None), "manifold": rbo.Sphere(), "tol": 1e-6}
        return rbo.minimize(jnp.sum, np.array([0.6, 0.8]), **options).status

    statuses = jax.vmap(status)(jnp.array([0, 0.1]))
    assert statuses.tolist() == [rbo.Status.CONVERGED, rbo.Status.INVALID_START]
