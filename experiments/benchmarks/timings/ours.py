"""Each of our solvers and manifolds, on the problem that times it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_rbo as rbo
from experiments.benchmarks.timings.problems import MANIFOLDS, Instance, Problem
from experiments.benchmarks.timings.sides import Side, Stepper

ROUGH = 0.05
_FADING = optax.exponential_decay(0.1, 50, 0.5)
_SEARCH_BATCH = 10


def _solvers(name: str, problem: Problem) -> Iterator[tuple[str, Any, float | None]]:
    """Solvers at their defaults, or with a step size that suits the problem's curvature of 1."""
    homotopy = rbo.homotopy
    if name in MANIFOLDS:
        yield name, rbo.lbfgs(), None
    if name == "SPD":
        yield "wishart_descent", rbo.natural.wishart_descent(0.05), None
    if name == "regression":
        for make in (
            rbo.lbfgs,
            rbo.trust_region,
            rbo.conjugate_gradient,
            rbo.barzilai_borwein,
            rbo.gradient_descent,
            rbo.structured_newton,
            rbo.dog,
            rbo.adanorm,
        ):
            yield make.__name__, make(), None
        yield "riemannian", rbo.riemannian(optax.sgd(2.0, momentum=0.7)), None
        yield "kronecker_ngd", rbo.kronecker_ngd(_FADING), ROUGH
        yield "slgh", rbo.slgh(1.5, decay=0.9), ROUGH
        yield "gradopt", homotopy.gradopt(1.5, patience=5), ROUGH
        # Smoothing moves no minimiser of an even function, so the function can stand for its own.
        yield (
            "homotopy.double_loop",
            homotopy.double_loop(1.5, lambda x, t, *data: problem.fn(x, *data), scale=1.0, tol=1.0),
            None,
        )
    if name == "bilevel":
        for make in (rbo.implicit_lbfgs, rbo.adarhd, rbo.d_tfbo, rbo.adarhd_s, rbo.s_tfbo):
            yield make.__name__, make(), None
        for fixed in (rbo.rhgd, rbo.riebo, rbo.rshgd):
            yield fixed.__name__, fixed(0.4, 5, lower_learning_rate=1.0), None
        yield "double_loop", rbo.double_loop(outer=optax.sgd(0.4)), None
        yield "riesbo", rbo.riesbo(0.1, lower_learning_rate=1.0, max_linear_steps=3), ROUGH
        yield "rf2sa", rbo.rf2sa(0.4, lower_learning_rate=1.0), ROUGH
        yield "adaptive_soba", rbo.adaptive_soba(), ROUGH
    if name == "black box":
        yield "search", None, None
        yield "structured_nes", rbo.structured_nes(), None
        yield "xnes", rbo.xnes(), ROUGH
        yield "zo_slgh", rbo.zo_slgh(0.3, decay=0.95), ROUGH
        yield "zo_gradopt", homotopy.zo_gradopt(0.3, patience=10), ROUGH
        yield "zo_sgd", homotopy.zo_sgd(0.3), ROUGH
        yield "zo_adamm", homotopy.zo_adamm(0.1), ROUGH
    if name in ("saddle", "posterior"):
        yield problem.job, None, None


def _run(
    problem: Problem, solver: Any, instance: Instance, steps: Any, tol: Any
) -> tuple[Any, Any]:
    fn, x0, data, limits = (
        problem.fn,
        instance.start,
        instance.data,
        {"max_steps": steps, "tol": tol},
    )
    if problem.job == "infer":
        q = rbo.infer(fn, x0, data, **limits).distribution
        return (q.mean, q.factor.matrix().T), None
    if problem.job == "search":
        return rbo.search(fn, x0, data, solver=solver, budget=_SEARCH_BATCH * steps).x, None
    if problem.job == "minimize":
        sol = rbo.minimize(fn, x0, data, manifold=problem.manifold, solver=solver, **limits)
    elif problem.job == "solve":
        sol = rbo.solve(fn, x0, x0, data, solver=solver, **limits)
    else:
        sol = rbo.minimax(fn, x0, x0, data, **limits)
    return sol.x, sol.grad_norm


def _stepper(problem: Problem, tx: Any, is_pair: bool) -> Stepper:
    def init(instance: Instance) -> Any:
        params = (instance.start,) * 2 if is_pair else instance.start
        return params, tx.init(params)

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        params, state = carry
        # Under `jit`, a solver that does not read the gradient does not pay for it.
        given = jax.grad(problem.fn)(params, *data) if problem.job == "minimize" else None
        updates, state = tx.update(
            given, state, params, value_fn=problem.fn, problem=problem.fn, args=data
        )
        return optax.apply_updates(params, updates), state

    return Stepper(init, step, lambda carry: carry[0][0] if is_pair else carry[0])


def _ask_and_tell(problem: Problem) -> Stepper:
    def step(search: rbo.Search, data: tuple[Any, ...]) -> rbo.Search:
        return search.tell(jax.vmap(lambda x: problem.fn(x, *data))(search.ask()))

    return Stepper(lambda it: step(rbo.ask_tell(it.start), it.data), step, lambda s: s.solution.x)


def subjects(name: str, problem: Problem, size: int) -> Iterator[Side]:
    for label, solver, accuracy in _solvers(name, problem):
        own = problem
        if label == "wishart_descent":
            own = Problem(problem.job, problem.fn, problem.make, problem.sizes)
        if solver is not None:
            tx = solver if own.manifold is None else rbo.riemannian(solver, own.manifold)
            stepper: Stepper | None = _stepper(own, tx, own.job == "solve")
        else:
            stepper = _ask_and_tell(own) if own.job == "search" else None
        has_derivative = accuracy is None and own.job not in ("search", "infer")
        yield Side(label, functools.partial(_run, own, solver), stepper, has_derivative, accuracy)
    if name == "bilevel":
        tx = optax.chain(rbo.hypergradient_link(problem.fn, jnp.zeros(size)), optax.sgd(0.4))
        yield Side("hypergradient_link", None, _stepper(problem, tx, is_pair=False))
