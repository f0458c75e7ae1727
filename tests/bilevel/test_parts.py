"""Estimators against their theory, the link, minibatches and min-max problems."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from jaxopt_rbo import parts

# y* = x / CURVATURES, and at x = CURVATURES the hypergradient is 1 / CURVATURES.
CURVATURES = np.array([1.0, 2, 5])
DIAGONAL = rbo.Bilevel(lambda x, y: y @ y / 2, lambda x, y: CURVATURES @ y**2 / 2 - x @ y)
STILL = parts.descent(optax.sgd(0.2), tol=1.0, min_steps=0)


def estimate(estimator, lower=STILL):
    link = rbo.hypergradient_link(DIAGONAL, np.ones(3), lower=lower, estimator=estimator)
    return link.update(None, link.init(CURVATURES), CURVATURES)[0]


def test_errors_fall_as_the_theory_says():
    for k in (1, 4, 16):
        truncated = (1 - (1 - 0.2 * CURVATURES) ** k) / CURVATURES
        assert_allclose(estimate(parts.neumann(0.2, k)), truncated)
        assert_allclose(estimate(parts.gd(optax.sgd(0.2), k)), truncated)
        assert_allclose(estimate(parts.unrolled(k)), truncated)
    for k in (1, 2, 3):
        error = estimate(parts.cg(k, tol=0)) - 1 / CURVATURES
        bound = 2 * ((5**0.5 - 1) / (5**0.5 + 1)) ** k * np.sum(1 / CURVATURES) ** 0.5
        assert (CURVATURES @ error**2) ** 0.5 <= (bound if k < 3 else 1e-14)
    for weight in (10.0, 1000.0):
        solved = parts.descent(rbo.trust_region(), tol=1e-13)
        assert_allclose(estimate(parts.penalty(weight), solved), 1 / (CURVATURES + 1 / weight))
    assert_allclose(estimate(parts.zero()), 0)


def test_exact_estimators_and_lower_solvers():
    closed = parts.closed_form(lambda x: x / CURVATURES)
    inverse = parts.exact(lambda x, y, u: u / CURVATURES)
    for estimator, lower in [(parts.exact(), STILL), (inverse, closed), (None, None)]:
        assert_allclose(
            estimate(estimator, lower), 1 / CURVATURES, rtol=1e-2 if lower is None else 1e-12
        )


def test_the_random_estimators_mean_is_the_neumann_sum():
    def emitted(key):
        solver = rbo.double_loop(STILL, parts.random_neumann(0.2, 6), optax.sgd(1.0))
        params = (jnp.asarray(CURVATURES), jnp.ones(3))
        return -solver.update(None, solver.init(params), params, problem=DIAGONAL, key=key)[0][0]

    draws = jax.vmap(emitted)(jax.random.split(jax.random.key(0), 20_000))
    assert len(np.unique(draws[:, 0].round(9))) == 6
    error = draws.mean(0) - estimate(parts.neumann(0.2, 6))
    assert (np.abs(error) < 4 * draws.std(0) / 20_000**0.5).all()


@pytest.mark.parametrize(
    "solver",
    [
        rbo.double_loop(
            optax.lbfgs(), parts.cg(), optax.adam(optax.cosine_decay_schedule(0.3, 400))
        ),
        rbo.double_loop(rbo.lbfgs(), parts.exact(), optax.sgd(0.5, momentum=0.8)),
        rbo.double_loop(outer=rbo.dog()),
    ],
)
def test_any_optimiser_at_either_level(solver):
    problem = rbo.Bilevel(
        lambda x, y: jnp.sum((y["w"] - 1) ** 2), lambda x, y: DIAGONAL.lower(x[0], y["w"])
    )
    sol = rbo.solve(problem, (np.zeros(3),), {"w": np.zeros(3)}, solver=solver, tol=1e-4)
    assert sol.converged, sol.message
    assert_allclose(sol.x[0], CURVATURES, atol=5e-3)


def test_the_link_emits_the_euclidean_gradient_without_its_normal_part():
    def upper(x, y):
        return jnp.sum(y * jnp.arange(4.0).reshape(2, 2)) + x[1][0]

    problem = rbo.Bilevel(
        upper, lambda x, y: jnp.sum((y - 3 * x[0]) ** 2), (rbo.SPD(), rbo.Sphere())
    )
    x = (np.array([[2.0, 1], [1, 3]]), np.array([0.6, 0.8]))
    link = rbo.hypergradient_link(problem, np.zeros((2, 2)))
    (in_matrix, in_vector), state = link.update(None, link.init(x), x)
    assert_allclose(in_matrix, [[0, 4.5], [4.5, 9]], atol=1e-9)
    assert_allclose(in_vector, [0.64, -0.48])
    assert_allclose(state.y, 3 * x[0])


def test_a_failed_link_emits_nan_and_keeps_y():
    link = rbo.hypergradient_link(rbo.Bilevel(lambda x, y: y, lambda x, y: x * y - y**2), 0.5)
    h, state = link.update(None, link.init(1.0), 1.0)
    assert np.isnan(h)
    assert (state.y, state.status) == (0.5, rbo.Status.LOWER_NOT_MINIMUM)


def test_a_chain_trains_an_equinox_model_on_streamed_data():
    class Body(eqx.Module):
        activation: object
        basis: jax.Array = rbo.manifold_field(rbo.Stiefel())

    def error(body, head, inputs):
        predictions = jax.vmap(head)(body.activation(inputs @ body.basis))
        return jnp.mean((predictions - jnp.tanh(inputs[:, :2]) @ np.float32([1, -2])) ** 2)

    problem = rbo.Bilevel(
        lambda body, head, batch: error(body, head, batch[1]),
        lambda body, head, batch: error(body, head, batch[0]) + 1e-4 * jnp.sum(head.weight**2),
    )
    head = eqx.nn.Linear(2, "scalar", key=jax.random.key(0), dtype=jnp.float32)
    tx = optax.chain(
        rbo.hypergradient_link(problem, head),
        optax.clip_by_global_norm(1.0),
        rbo.riemannian(optax.adam(optax.cosine_decay_schedule(0.05, 300))),
    )

    @eqx.filter_jit
    def step(body, state, batch):
        updates, state = tx.update(None, state, body, args=(batch,))
        return eqx.apply_updates(body, updates), state

    body = Body(jnp.tanh, rbo.Stiefel().random_point(jax.random.key(1), (6, 2), jnp.float32))
    state, rng = tx.init(eqx.filter(body, eqx.is_array)), np.random.default_rng(0)
    for batch in (rng.normal(size=(2, 64, 6)).astype(np.float32) for _ in range(300)):
        body, state = step(body, state, batch)
    assert rbo.Stiefel().contains(body.basis)
    assert error(body, eqx.combine(state[0].y, head), batch[1]) < 1e-3


RNG = np.random.default_rng(0)
TRUTH = RNG.normal(size=10)


def regression(batches, rows):
    inputs = RNG.normal(size=(batches, rows, 10))
    return inputs, inputs @ TRUTH + 3 * RNG.normal(size=(batches, rows))


DATA = rbo.LevelBatches(upper=regression(20, 50), lower=regression(5, 8))
RIDGE = rbo.Bilevel(
    lambda x, y, batch, a, b: a * jnp.mean((batch[0] @ y - batch[1]) ** 2),
    lambda x, y, batch, a, b: b * (jnp.mean((batch[0] @ y - batch[1]) ** 2) + jnp.exp(x) * y @ y),
)


def test_the_stochastic_default_needs_no_tuning_at_any_scale():
    start = RIDGE, 3.0, np.zeros(10)
    best = rbo.solve(*start, (1.0, 1.0), batches=DATA, solver=rbo.implicit_lbfgs())
    assert best.converged
    for scales in [(1.0, 1.0), (1e6, 1e-6), (1e-6, 1e6)]:
        sol = rbo.solve(*start, scales, batches=DATA)
        assert sol.status == rbo.Status.SETTLED
        assert_allclose(sol.value / scales[0], best.value, rtol=5e-3)
        inputs, targets = (a.reshape(40, -1) for a in DATA.lower)
        exact = np.linalg.solve(
            inputs.T @ inputs + 40 * np.exp(sol.x) * np.eye(10), inputs.T @ targets
        )
        assert_allclose(sol.y, exact[:, 0], atol=1e-3)
    early = rbo.solve(*start, (1.0, 1.0), batches=DATA, tol=0.2)
    assert early.converged
    assert early.steps < 10_000


def test_fresh_tasks_share_a_batch_and_start_cold():
    # One step from y0 = 0 gives y = task / 2 only if nothing is carried and both see the same task.
    problem = rbo.Bilevel(
        lambda x, y, task: (x**2, y - task / 2), lambda x, y, task: (y - task) ** 2
    )
    solver = rbo.double_loop(parts.descent(optax.sgd(0.25), 1), warm_start=False)
    keywords = {"key": jax.random.key(0), "has_aux": True, "history": True, "max_steps": 5}
    sol = rbo.solve(problem, 1.0, 0.0, solver=solver, batches=jax.random.normal, **keywords)
    assert sol.status == rbo.Status.MAX_STEPS
    assert_allclose(sol.history.aux, 0, atol=1e-15)


def test_minimax_needs_no_second_derivatives(dtype):
    @jax.custom_vjp
    def square(y):
        return y @ y

    def opaque(y, cotangent):
        return (cotangent * jax.pure_callback(lambda y: 2 * y, y, y),)

    square.defvjp(lambda y: (y @ y, y), opaque)
    matrix = np.diag([3, 1, 2]).astype(dtype)
    fn = lambda x, y: y @ matrix @ x - square(y) / 2  # noqa: E731
    sol = rbo.minimax(fn, np.full(3, 3**-0.5, dtype), np.zeros(3, dtype), x_manifold=rbo.Sphere())
    assert sol.converged
    assert_allclose([*sol.x, *sol.y, sol.value], [0, 1, 0, 0, 1, 0, 0.5], atol=1e-3)
    assert sol.counts.hessian_products == sol.counts.cross_products == 0


def test_minimax_is_differentiable_and_names_a_missing_maximum():
    def solve(a, sign):
        return rbo.minimax(lambda x, y: (x - a) ** 2 + 2 * x * y - sign * y**2, 0.3, 0.0)

    assert_allclose(jax.grad(lambda a: solve(a, 1.0).x)(2.0), 0.5, rtol=1e-6)
    assert solve(2.0, -1.0).status == rbo.Status.LOWER_NOT_CONVERGED


def test_minimax_leaves_a_start_on_the_worst_y():
    def fn(x, y):
        return (x - 1) ** 2 + jnp.arange(1, 4) @ y**2

    sol = rbo.minimax(fn, 0.0, np.eye(3)[0], y_manifold=rbo.Sphere())
    assert sol.converged
    assert_allclose(sol.value, 3)


def test_the_stochastic_default_travels_far_from_a_small_start():
    problem = rbo.Bilevel(lambda x, y, d: jnp.mean((y - d) ** 2), lambda x, y, d: (y - x) ** 2)
    for start, target in [(1e-3, 3.0), (0.0, 300.0)]:
        assert_allclose(
            rbo.solve(problem, start, 0.0, batches=np.full((2, 2), target)).x, target, rtol=1e-2
        )


def test_a_biased_estimator_is_not_blamed_on_the_lower_solver():
    problem = rbo.Bilevel(lambda x, y: x**2 + y, lambda x, y: (y - x) ** 2)
    solver = rbo.double_loop(parts.descent(optax.sgd(0.3), 10), parts.zero(), optax.sgd(0.1))
    assert rbo.solve(problem, 1.0, 0.0, solver=solver).status == rbo.Status.STALLED


def solving(solver, y0=(0.0, 0, 0), **keywords):
    problem = rbo.Bilevel(lambda x, y, *_: y @ y, lambda x, y, *_: jnp.sum((y - x) ** 2))
    return lambda: rbo.solve(problem, 1.0, np.array(y0), solver=solver, **keywords)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: rbo.double_loop(estimator="cg"), TypeError, "estimator must be"),
        (lambda: rbo.double_loop(outer=rbo.lbfgs()), TypeError, "outer must be a step rule"),
        (lambda: rbo.double_loop(optax.sgd(0.1), parts.newton()), TypeError, "leave out lower"),
        (lambda: rbo.rhgd(estimator="hinv"), ValueError, "estimator must be one of"),
        (lambda: parts.descent(optax.sgd(0.1), 3, tol=1.0), TypeError, "either steps"),
        (solving(rbo.double_loop(None, parts.unrolled())), TypeError, "needs a lower step rule"),
        (solving(rbo.double_loop(outer=optax.lbfgs())), TypeError, "cannot have a line search"),
        (solving(rbo.rshgd(), np.zeros(5000)), ValueError, "at most 4096"),
        (solving(rbo.double_loop(parts.closed_form(lambda x: x))), ValueError, "shaped like y"),
        (
            solving(rbo.implicit_lbfgs(), batches=jax.random.normal, key=jax.random.key(0)),
            TypeError,
            "sampled batches",
        ),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()
