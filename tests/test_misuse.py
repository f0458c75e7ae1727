"""Each call as a hurried user makes it: a message that names the argument, or an honest status."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_rbo as rbo
from jaxopt_rbo import Status

X, TARGET, KEY = np.float32([1, 0, 0]), np.float32([1, 2, 3]), jax.random.key(0)
SPHERE, PARAMS = rbo.Sphere(), jnp.asarray(X)


def gap(x, target):
    return jnp.sum((x - target) ** 2)


def follow(x, y, *_):
    return gap(y, x)


def upper_of(fn):
    return lambda x, y, *args: fn(y, *args)


def solve(fn, x0, args=(), manifold=None, **options):
    return rbo.solve(rbo.Bilevel(upper_of(fn), follow, manifold), x0, x0, args, **options)


def minimax(fn, x0, args=(), manifold=None, **options):
    def saddle(x, y, *args):
        return fn(x, *args) - y @ y

    return rbo.minimax(saddle, x0, X, args, x_manifold=manifold, **options)


def infer(fn, x0, args=(), **options):
    return rbo.infer(lambda *inputs: -fn(*inputs), x0, args, **options)


CALLS = {
    "minimize": rbo.minimize,
    "solve": solve,
    "minimax": minimax,
    "search": rbo.search,
    "infer": infer,
}


def each_call(*without):
    names = [name for name in CALLS if name not in without]
    return pytest.mark.parametrize("call", [CALLS[name] for name in names], ids=names)


@each_call()
def test_a_loss_that_is_not_a_scalar(call):
    with pytest.raises(ValueError, match=r"must return a scalar, got shape \(3,\). Sum"):
        call(lambda x, target: x - target, X, (TARGET,))


@each_call("infer")
@pytest.mark.parametrize(
    ("start", "manifold", "words"),
    [
        (TARGET, SPHERE, "x0 is not on Sphere.*nearest"),
        (np.eye(2, 3), rbo.SPD(), r"x0 has shape \(2, 3\).*square"),
        ({"a": X}, {"b": SPHERE}, r"manifold tree does not match x0.*\['b'\].*\['a'\]"),
    ],
    ids=["off", "misshapen", "another tree"],
)
def test_a_start_that_does_not_suit_its_manifold(call, start, manifold, words):
    with pytest.raises(ValueError, match=words):
        call(gap, start, (TARGET,), manifold=manifold)


@each_call("minimax")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batches": lambda key: jax.random.normal(key, (3,))}, "pass key="),
        ({"key": 7}, r"jax.random.key\(7\)"),
        ({"batches": np.zeros((0, 3))}, "batches must hold arrays that are not empty"),
        ({"batches": lambda key: jax.random.normal(key, (0, 3)), "key": KEY}, "an empty batch"),
        ({"batches": lambda: TARGET, "key": KEY}, r"batches is called as batches\(key"),
    ],
    ids=["no key", "a seed", "no batches", "empty draws", "a sampler without a key"],
)
def test_keys_and_batches(call, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(gap, X, **options)


@each_call()
def test_bad_data_budgets_and_tolerances_never_converge(call):
    def fn(x, target, weight):
        return weight * jnp.sum(jnp.cosh(x - target / 7) + 0.3 * x**2) + x.sum()

    def run(target, weight, limit):
        options = (
            {"budget": limit + 1, "target": -1e30}
            if call is rbo.search
            else {"max_steps": limit, "tol": 1e-12}
        )
        return call(fn, np.zeros(30, np.float32), (target, weight), **options)

    run, target = jax.jit(run), np.linspace(1, 9, 30, dtype=np.float32)
    assert run(np.nan * target, np.float32(1), 500).status == Status.NON_FINITE
    assert run(target, np.float32(1), 0).status in (Status.MAX_STEPS, Status.BUDGET_SPENT)
    unreachable = run(target, np.float32(1), 2000)
    assert unreachable.status in (Status.PRECISION_LIMIT, Status.MAX_STEPS, Status.BUDGET_SPENT)
    assert not run(target, np.float32(0), 2000).converged


@each_call("search", "infer")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, rows: jnp.sum(TARGET**2),
        lambda x, rows: jnp.mean(x > 0),
        lambda x, rows: gap(jnp.round(x), TARGET),
        lambda x, rows: jnp.sum(rows @ x),
    ],
    ids=["ignores x", "an accuracy", "rounds", "no rows"],
)
def test_an_objective_without_a_gradient_is_refused(call, fn):
    with pytest.raises(ValueError, match=r"has no gradient in x.*rbo.search"):
        call(fn, X, (np.zeros((0, 3)),))


def test_separable_logistic_regression_has_no_minimum(dtype):
    rows = np.array([[1, 0.2], [0.5, -1], [2, 1]], dtype)
    sol = rbo.minimize(lambda w: jax.nn.softplus(-rows @ w).sum(), np.zeros(2, dtype))
    assert sol.status is Status.DIVERGED


@pytest.mark.parametrize(
    "fn", [lambda x: jnp.log(x**2), lambda x: 1e5 - jnp.log(x)], ids=["a pole", "an offset"]
)
def test_a_logarithm_has_no_minimum(fn, dtype):
    assert not any(rbo.minimize(fn, dtype(start)).converged for start in (0.7, 1.3, 2))


def test_a_product_stands_for_its_manifolds():
    sol = rbo.minimize(
        lambda x: x["w"][1], {"w": X}, manifold=rbo.Product({"w": rbo.Product(SPHERE)})
    )
    np.testing.assert_allclose(sol.x["w"], [0, -1, 0], atol=1e-3)


@pytest.mark.parametrize("solver", [None, rbo.adarhd()], ids=["default", "adarhd"])
def test_a_lower_problem_that_ignores_y(solver):
    problem = rbo.Bilevel(upper_of(gap), lambda x, y, target: gap(x, target))
    sol = rbo.solve(problem, X, X, (TARGET,), solver=solver)
    assert sol.status is Status.SINGULAR_HESSIAN
    assert "does not determine y" in sol.message


def swapped_state(tx):
    return lambda: tx.update(PARAMS, PARAMS, tx.init(PARAMS), value_fn=jnp.sum)


def off_the_sphere(tx):
    return lambda: rbo.riemannian(tx, SPHERE).init(2 * PARAMS)


GAUSSIAN = rbo.natural.Gaussian(X)
MISTAKES = [
    (lambda: rbo.minimize(X, gap), r"fn must be a function, as in rbo.minimize\(fn, x0"),
    (lambda: rbo.search(X, gap), r"fn must be a function, as in rbo.search\(fn, x0"),
    (lambda: rbo.infer(X, gap), "log_density must be a function"),
    (lambda: rbo.minimax(X, X, gap), "fn must be a function"),
    (lambda: rbo.solve(X, X, rbo.Bilevel(gap, gap)), "problem must be.*comes first"),
    (lambda: rbo.homotopy.smooth(X, gap, 0.5), "fn must be a function"),
    (lambda: rbo.minimize(lambda x: x @ x, X, SPHERE), "manifold= and solver= by keyword"),
    (lambda: rbo.minimize(gap, (TARGET,), X), r"called as fn\(\(f32\[3\],\), f32\[3\]\)"),
    (lambda: rbo.minimize(lambda x: np.sin(x).sum(), X), "Write fn with jax.numpy"),
    (
        lambda: rbo.solve(rbo.Bilevel(*[upper_of(gap)] * 2), X, X, (TARGET,)),
        "lower.*no gradient in x",
    ),
    (lambda: rbo.search(gap, X, (TARGET,), budget=0), "budget must be between 1"),
    (lambda: rbo.riemannian(SPHERE, optax.adam(0.1)), "tx must be"),
    (lambda: rbo.dog().update(None, rbo.dog().init(PARAMS), PARAMS), "takes gradients"),
    *(
        (swapped_state(tx), "state and params are swapped")
        for tx in (rbo.lbfgs(), rbo.kronecker_ngd(0.1), rbo.riemannian(optax.adam(0.1), SPHERE))
    ),
    *(
        (off_the_sphere(tx), "params is not on Sphere")
        for tx in (rbo.lbfgs(), rbo.slgh(), rbo.structured_nes(), optax.sgd(0.1))
    ),
    (lambda: rbo.natural.wishart_descent(0.1).init(-jnp.eye(2)), "params is not on SPD"),
    (lambda: rbo.kronecker_ngd(0.1, momentum=2), "momentum must be below 1"),
    (lambda: rbo.homotopy.double_loop(gap, 0.1), "smoothed must be a function"),
    (lambda: rbo.implicit_lbfgs(preconditioner=np.eye(3)), "preconditioner must be a function"),
    (lambda: rbo.structured_nes(key=0), "key must be a JAX key"),
    (lambda: GAUSSIAN.sample(10, KEY), "key must be a JAX key"),
    (lambda: GAUSSIAN.sample(None, 10), "key must be a JAX key"),
    (lambda: GAUSSIAN.sample(KEY, (10,)), "n must be a whole number"),
    (lambda: SPHERE.random_point((3,), KEY), "key must be a JAX key"),
    (lambda: SPHERE.random_tangent(X, KEY), "key must be a JAX key"),
    (lambda: rbo.nn.SPDNet((4, 2), key=0), "key must be a JAX key"),
    (lambda: jax.vmap(rbo.natural.Gaussian)(X).sample(KEY, 3), "a batch of distributions"),
    (lambda: rbo.minimize(jnp.sum, X, manifold=lambda path: SPHERE), r"rule\(path, leaf\)"),
    (lambda: rbo.SPD().dist(np.eye(2), np.eye(3)), r"'x': \(2, 2\), 'y': \(3, 3\)"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_mistakes_are_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
