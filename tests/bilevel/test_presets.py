"""Each preset's first steps against a NumPy transcription, and its runs against a prototype's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import method_comparison
from experiments.similarity_problem import PROBLEM, make_instance, true_grad_norm
from jaxopt_rbo.bilevel import step_context
from jaxopt_rbo.linalg.dense import scramble

RNG = np.random.default_rng(0)
ROOTS = RNG.normal(size=(7, 2, 6))
H, B, T = ROOTS @ ROOTS.mT / 6, RNG.normal(size=(7, 2, 3)), RNG.normal(size=(7, 2))
X0, Y0, STEPS = np.array([0.6, 0, 0.8]), np.array([0.5, -1]), 4


def upper(x, y, k=0):
    return jnp.sum((y - jnp.asarray(T)[k]) ** 2) / 2 + x[0] * y[1]


def lower(x, y, k=0):
    return y @ jnp.asarray(H)[k] @ y / 2 + jnp.sum(y**4) / 4 - y @ jnp.asarray(B)[k] @ x


class Transcription:
    """The same problem, with x on the sphere, and the methods as their sources state them."""

    def __init__(self, noisy):
        self.noisy, self.t = noisy, 0
        self.x, self.y, self.z, self.v, self.sums = X0, Y0, Y0, np.zeros(2), np.full(3, 4.0)

    def batch(self, purpose, index=0, upper=False):
        number = step_context.draw_seed(self.t, purpose, index)
        return int(scramble(~number if upper else number)) % 7 if self.noisy else 0

    def gy(self, y, k):
        return H[k] @ y + y**3 - B[k] @ self.x

    def u(self, y, k):
        return y - T[k] + [0, self.x[0]]

    def hessian(self, k, y=None):
        return H[k] + np.diag(3 * (self.y if y is None else y) ** 2)

    def move(self, euclidean, rate):
        moved = self.x - rate * (euclidean - self.x * (self.x @ euclidean))
        self.x = moved / np.linalg.norm(moved)

    def double_loop(self, solve, fading=False):
        scale = (1 + self.t / 100) ** -0.5 if fading else 1
        for i in range(3):
            self.y = self.y - 0.2 * scale * self.gy(self.y, self.batch(step_context.LOWER_STEP, i))
        u = self.u(self.y, self.batch(step_context.CROSS, upper=True))
        self.v = solve(self, self.hessian(self.batch(step_context.LOWER_STEP, 3)), u)
        self.move([self.y[1], 0, 0] + B[self.batch(step_context.CROSS)].T @ self.v, 0.1 * scale)

    def exact(self, hessian, u):
        return np.linalg.solve(hessian, u)

    def neumann(self, hessian, u):
        return 0.2 * sum(np.linalg.matrix_power(np.eye(2) - 0.2 * hessian, i) for i in range(5)) @ u

    def random(self, _, u):
        for i in range(int(scramble(step_context.draw_seed(self.t, step_context.LENGTH))) % 5):
            u = u - 0.2 * self.hessian(self.batch(step_context.HESSIAN, i)) @ u
        return 0.2 * 5 * u

    def warm_cg(self, hessian, u):
        r = u - hessian @ self.v
        return self.v + (r @ r) / (r @ hessian @ r) * r

    def unroll(self):
        jacobian = np.zeros((2, 3))
        for _ in range(3):
            jacobian = jacobian - 0.2 * (self.hessian(0) @ jacobian - B[0])
            self.y = self.y - 0.2 * self.gy(self.y, 0)
        self.move([self.y[1], 0, 0] + jacobian.T @ self.u(self.y, 0), 0.1)

    def penalty(self, a, c):
        w = 1 + self.t / 100
        gamma, weight = 0.2 * w**-c, 10 * w ** (a - c)
        alpha = 0.5 * gamma / weight
        for i in range(3):
            f, g = (
                self.batch(step_context.LOWER_STEP, i, upper=True),
                self.batch(step_context.LOWER_STEP, i),
            )
            self.y = self.y - gamma * self.gy(self.y, g)
            self.z = self.z - alpha * (self.u(self.z, f) + weight * self.gy(self.z, g))
        g = self.batch(step_context.LOWER_STEP, 3)
        self.move([self.z[1], 0, 0] - weight * B[g].T @ (self.z - self.y), 10 * alpha)

    def single_loop(self):
        g, r = self.gy(self.y, 0), self.hessian(0) @ self.v - self.u(self.y, 0)
        h = [self.y[1], 0, 0] + B[0].T @ self.v
        self.sums = self.sums + np.array([h @ h - (h @ self.x) ** 2, g @ g, r @ r])
        a, b, c = np.sqrt(self.sums)
        self.y, self.v = self.y - g / b, self.v - r / max(b, c)
        self.move(h, 1 / (a * max(b, c)))

    def adaptive(self):
        def descend(z, gradient):
            total = 4.0
            for _ in range(3):
                total += gradient(z) @ gradient(z)
                z = z - gradient(z) / np.sqrt(total)
            return z

        self.y = descend(self.y, lambda y: self.gy(y, 0))
        self.v = descend(self.v, lambda v: self.hessian(0) @ v - self.u(self.y, 0))
        h = [self.y[1], 0, 0] + B[0].T @ self.v
        self.sums = self.sums + h @ h - (h @ self.x) ** 2
        self.move(h, self.sums[0] ** -0.5)


M, RATES = Transcription, {"lower_steps": 3, "lower_learning_rate": 0.2}
PENALTY = RATES | {"penalty": 10.0, "ratio": 0.5}
CAPS = {"lower_tol": 0, "linear_tol": 0, "max_lower_steps": 3, "max_linear_steps": 3}
TRANSCRIBED = {
    "rhgd exact": (rbo.rhgd(estimator="exact", **RATES), False, lambda m: m.double_loop(M.exact)),
    "rhgd cg": (rbo.rhgd(linear_tol=1e-14, **RATES), False, lambda m: m.double_loop(M.exact)),
    "rhgd neumann": (
        rbo.rhgd(estimator="neumann", max_linear_steps=5, **RATES),
        False,
        lambda m: m.double_loop(M.neumann),
    ),
    "rhgd unroll": (rbo.rhgd(estimator="unroll", **RATES), False, M.unroll),
    "riebo": (rbo.riebo(max_linear_steps=1, **RATES), False, lambda m: m.double_loop(M.warm_cg)),
    "rshgd": (rbo.rshgd(**RATES), True, lambda m: m.double_loop(M.exact, True)),
    "riesbo": (
        rbo.riesbo(max_linear_steps=5, **RATES),
        True,
        lambda m: m.double_loop(M.random, True),
    ),
    "rf2sa": (rbo.rf2sa(**PENALTY), False, lambda m: m.penalty(1 / 3, 0)),
    "noisy rf2sa": (rbo.rf2sa(noise="both", **PENALTY), True, lambda m: m.penalty(5 / 7, 4 / 7)),
    "adarhd_s": (rbo.adarhd_s(0.5), False, M.single_loop),
    "s_tfbo": (rbo.s_tfbo(0.5), False, M.single_loop),
    "d_tfbo": (rbo.d_tfbo(0.5, **CAPS), False, M.adaptive),
}
TOY = rbo.Bilevel(upper, lower, rbo.Sphere())


@pytest.mark.parametrize("name", TRANSCRIBED)
def test_first_steps_equal_a_transcription(name):
    tx, noisy, step = TRANSCRIBED[name]
    model, params = Transcription(noisy), (jnp.asarray(X0), jnp.asarray(Y0))
    state, batches = tx.init(params), np.arange(7) if noisy else None
    for model.t in range(STEPS):
        updates, state = tx.update(None, state, params, problem=TOY, batches=batches)
        params = optax.apply_updates(params, updates)
        step(model)
        assert_allclose(np.concatenate(params), np.concatenate([model.x, model.y]), atol=1e-10)


INSTANCE = make_instance(100, 10, 4, seed=0)
METHODS = method_comparison.methods()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "steps"),
    [
        (METHODS["AdaRHD-S"], 780),
        (method_comparison.Method(rbo.adarhd_s(5.0), 1000), 222),
        (METHODS["RHGD-HINV"], 680),
        (METHODS["RieBO"], 680),
        (METHODS["RHGD-NS"], 682),
        (METHODS["RHGD-AD"], 678),
        (METHODS["RF2SA"], 500),
    ],
)
def test_exact_methods_take_as_many_steps_as_an_independent_prototype(method, steps):
    points = np.asarray(method_comparison.run(method, INSTANCE).history.aux)
    first = next(t for t, w in enumerate(points) if true_grad_norm(w, INSTANCE) <= 1e-4)
    assert abs(first - steps) <= 0.03 * steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "squared"),
    [("RSHGD-HINV", 2e-5), ("RieSBO", 9e-5), ("RF2SA, batches", 1e-5)],
)
def test_stochastic_methods_end_as_close_as_the_prototype(name, squared):
    sol = method_comparison.run(METHODS[name], INSTANCE)
    assert sol.status == rbo.Status.MAX_STEPS
    assert true_grad_norm(sol.x, INSTANCE) ** 2 <= 5 * squared


@pytest.mark.parametrize(
    ("make", "statuses"),
    [
        (
            lambda s: rbo.rhgd(0.5, lower_learning_rate=s, estimator=rbo.parts.neumann(1.0)),
            ["LOWER_DIVERGED"],
        ),
        (lambda s: rbo.rhgd(0.5, estimator=rbo.parts.neumann(s)), ["LINEAR_DIVERGED"]),
        (lambda s: rbo.rhgd(0.5, lower_learning_rate=s, estimator="unroll"), ["LOWER_DIVERGED"]),
        (lambda s: rbo.rf2sa(1.0, lower_learning_rate=s), ["LOWER_DIVERGED"]),
        (lambda s: rbo.riebo(10 * s, lower_learning_rate=2.0), ["STALLED", "DIVERGED"]),
    ],
)
def test_a_step_size_that_breaks_a_method_names_its_level(make, statuses):
    sol = rbo.solve(PROBLEM, *INSTANCE[:2], INSTANCE[2:], solver=make(30.0))
    assert sol.status.name in statuses
    assert rbo.Stiefel().contains(sol.x)


@pytest.mark.parametrize(
    "name", ["rhgd exact", "rhgd neumann", "riebo", "riesbo", "noisy rf2sa", "adarhd_s", "default"]
)
def test_counts_equal_the_calls_really_made(name):
    solver, noisy, _ = TRANSCRIBED.get(name, (rbo.damped_soba(), True, None))
    calls = dict.fromkeys(["upper", "lower", "second"], 0)

    def tally(name, anchor):
        # The anchor makes the callback run once for each lane of a batch of products.
        jax.debug.callback(lambda _: calls.update({name: calls[name] + 1}), anchor)

    watched = jax.custom_vjp(lambda y: y)
    watched.defvjp(lambda y: (y, None), lambda _, c: (tally("second", c), (c,))[1])
    square = jax.custom_jvp(lambda y: y @ y / 2)
    square.defjvp(lambda y, dy: (y[0] @ y[0] / 2, watched(y[0]) @ dy[0]))
    problem = rbo.Bilevel(
        lambda x, y, *k: (tally("upper", y), upper(x, y, *k))[1],
        lambda x, y, *k: (tally("lower", y), lower(x, y, *k) + square(y))[1],
        rbo.Sphere(),
    )
    batches = (lambda key: jax.random.randint(key, (), 0, 7)) if noisy else None
    sol = rbo.solve(
        problem,
        X0,
        Y0,
        solver=solver,
        batches=batches,
        key=jax.random.key(0),
        max_steps=9,
        tol=1e-9,
    )
    jax.effects_barrier()
    f, g, hessian, cross = sol.counts
    assert [f, g, hessian + cross] == list(calls.values())
