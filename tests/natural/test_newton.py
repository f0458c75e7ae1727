import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo
from experiments import landscapes
from jaxopt_rbo import natural
from jaxopt_rbo.natural import probing

RNG = np.random.default_rng(0)
ROOT, CENTRE = RNG.normal(size=(6, 6)) + 3 * np.eye(6), RNG.normal(size=6)


def bowl(w, root):
    residual = root @ (w - CENTRE.astype(w.dtype))
    return jnp.sum(jnp.log(jnp.cosh(residual)) + residual**2)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [landscapes.rosenbrock, landscapes.dixon_price])
def test_the_papers_problems_take_under_150_steps(fn):
    start = np.random.default_rng(1).uniform(1, 20, 200)
    assert rbo.minimize(fn, start, solver=rbo.structured_newton(), max_steps=150).value < 1e-10


@pytest.mark.parametrize(
    "structure",
    [
        None,
        natural.Heisenberg(1, 2),
        natural.BlockDiagonal(4),
        natural.Toeplitz(),
        natural.Kronecker(natural.Triangular(), natural.Diagonal(), (2, 3)),
    ],
    ids=lambda structure: type(structure).__name__,
)
def test_every_structure_converges_in_float32(structure):
    solver, root = rbo.structured_newton(structure), ROOT.astype(np.float32)
    sol = rbo.minimize(bowl, np.zeros(6, np.float32), (root,), solver=solver)
    assert (sol.status, sol.x.dtype) == (rbo.Status.CONVERGED, np.float32)
    assert_allclose(sol.x, CENTRE, atol=1e-4)


def test_a_dense_step_is_newtons_and_works_in_an_optax_loop():
    tx, w = rbo.structured_newton(), jnp.zeros(6)
    move, state = tx.update(
        None, tx.init(w), w, value_fn=lambda w: jnp.sum((ROOT @ (w - CENTRE)) ** 2)
    )
    assert_allclose(optax.apply_updates(w, move), CENTRE, atol=1e-4)
    assert (state.status, state.counts.hessian_products) == (rbo.Status.RUNNING, 7)


@pytest.mark.slow
def test_the_default_beats_lbfgs_on_a_large_stiff_problem():
    start, args = RNG.normal(size=600), landscapes.stiff_quadratic(600, 5)
    ours = rbo.minimize(
        landscapes.spiked, start, args, solver=rbo.structured_newton(), max_steps=500
    )
    assert ours.value < 1e-10
    # With a tol there is no verdict, whose curvature model would help L-BFGS too.
    assert rbo.minimize(landscapes.spiked, start, args, tol=0, max_steps=3000).value > 1e-3


def test_probes_put_the_tail_where_it_is_stiff_and_the_head_where_it_is_flat():
    stiff, flat = np.zeros((2, 300))
    stiff[100:120], flat[200:220] = 20**-0.5, 20**-0.5

    def hessian(v):
        return v + 100 * stiff * (stiff @ v) - 0.999 * flat * (flat @ v)

    like = natural.Probed(1, 1).identity(300, float)
    k, _ = jax.jit(lambda: probing.first_factor(hessian, like, True, jnp.ones(300)))()
    assert stiff[k.tail[0]] > 0
    assert flat[k.head[0]] > 0


def test_the_papers_form_matches_a_transcription_and_names_divergence():
    def run(rate, steps):
        solver = rbo.structured_newton(natural.Lower(1), learning_rate=rate, probes=6)
        return rbo.minimize(bowl, np.zeros(6), (ROOT / 3,), solver=solver, max_steps=steps)

    mean, b, mask = np.zeros(6), np.eye(6), np.eye(6) / 2
    mask[1:, 0], derivatives = (
        1,
        jax.jit(lambda w: [d(bowl)(w, ROOT / 3) for d in (jax.grad, jax.hessian)]),
    )
    gradient, hessian = derivatives(mean)
    b *= np.sqrt(gradient @ hessian @ gradient / (gradient @ gradient))
    for _ in range(5):
        (gradient, hessian), k = derivatives(mean), np.linalg.inv(b)
        m = 0.1 * mask * (k @ hessian @ k.T - np.eye(6))
        mean, b = mean - 0.1 * k.T @ k @ gradient, b @ (np.eye(6) + m + m @ m / 2)
    assert_allclose(run(0.1, 5).x, mean, rtol=1e-10)
    assert run(0.1, 10_000).converged
    wild = run(1e4, 10_000)
    assert wild.status == rbo.Status.DIVERGED
    assert np.isfinite(wild.x).all()


@pytest.mark.usefixtures("lanes_together")
def test_manifolds_unused_entries_scales_and_derivatives():
    matrix = ROOT @ ROOT.T

    def least(scale):
        def fn(x):
            return scale * x["u"] @ matrix @ x["u"]

        start, manifold = {"u": np.eye(6)[0], "unused": 1.0}, {"u": rbo.Sphere()}
        sol = rbo.minimize(fn, start, manifold=manifold, solver=rbo.structured_newton())
        return sol.value, sol

    slopes, lanes = jax.jit(jax.vmap(jax.grad(least, has_aux=True)))(jnp.array([1e-12, 1, 1e12]))
    assert lanes.converged.all()
    assert_allclose(lanes.x["unused"], 1)
    assert_allclose(slopes, np.linalg.eigvalsh(matrix)[0], rtol=1e-10)


def test_it_is_a_lower_solver():
    problem = rbo.Bilevel(lambda x, y: jnp.sum((y - 1) ** 2) / 2, lambda x, y: bowl(y - x, ROOT))
    solver = rbo.double_loop(rbo.structured_newton(), rbo.parts.cg(), optax.sgd(0.5))
    sol = rbo.solve(problem, np.zeros(6), np.zeros(6), solver=solver, tol=1e-6)
    assert sol.converged
    assert_allclose(sol.x, 1 - CENTRE, atol=1e-5)
