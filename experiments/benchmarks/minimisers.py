"""`rbo.minimize` and its flat peers behind one interface, each with its own verdict."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax import Array

import jaxopt_rbo as rbo

MAX_STEPS = 10_000
PATIENCE = 200
DENSE_SIZE = 100
Objective = Callable[..., Array]


class Run(NamedTuple):
    converged: bool
    status: str
    steps: int = 0
    gradients: int = 0
    products: int = 0


def ours(
    fn: Objective, x0: np.ndarray, args: tuple, tol: None, bounds: Any = None
) -> tuple[Any, Run]:
    sol = rbo.minimize(fn, x0, args, bounds=bounds)
    counts = int(sol.steps), int(sol.counts.gradients), int(sol.counts.hessian_products)
    return sol.x, Run(bool(sol.converged), str(sol.status), *counts)


@functools.partial(jax.jit, static_argnums=0)
def _value_and_grad(fn: Objective, x: Array, args: tuple) -> tuple[Array, Array]:
    return jax.value_and_grad(fn)(x, *args)


def scipy_lbfgs(
    fn: Objective, x0: np.ndarray, args: tuple, tol: float, bounds: Any = None
) -> tuple[Any, Run]:
    """Its own arithmetic is float64 whatever the objective's."""

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _value_and_grad(fn, x.astype(x0.dtype), args)
        return float(value), np.asarray(gradient, float)

    # Any `ftol` is an absolute one for values below 1, and stops it early there.
    options = {"ftol": 0, "gtol": tol, "maxiter": MAX_STEPS, "maxfun": 50 * MAX_STEPS, "maxls": 50}
    found = scipy.optimize.minimize(
        evaluate,
        x0.astype(float),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds and scipy.optimize.Bounds(*bounds),
        options=options,
    )
    status = ("CONVERGED", "MAX_STEPS", "ABNORMAL")[found.status]
    return found.x.astype(x0.dtype), Run(bool(found.success), status, found.nit, found.nfev)


class _Loop(NamedTuple):
    x: Array
    state: Any
    gradients: Array
    lowest: Array
    """The least value and the least gradient norm so far."""
    idle: Array
    """The steps since either fell."""


@functools.partial(jax.jit, static_argnums=0)
def _optax_loop(fn: Objective, x0: Array, args: tuple, tol: Array) -> tuple[Array, ...]:
    solver, get = optax.lbfgs(), optax.tree.get

    def objective(x: Array) -> Array:
        return fn(x, *args)

    def norm(loop: _Loop) -> Array:
        return jnp.linalg.norm(get(loop.state, "grad"))

    def step(loop: _Loop) -> _Loop:
        value, grad = optax.value_and_grad_from_state(objective)(loop.x, state=loop.state)
        move, state = solver.update(
            grad, loop.state, loop.x, value=value, grad=grad, value_fn=objective
        )
        now = jnp.stack([value, jnp.linalg.norm(grad)])
        gradients = loop.gradients + get(state, "num_linesearch_steps")
        idle = jnp.where(jnp.any(now < loop.lowest), 0, loop.idle + 1)
        return _Loop(loop.x + move, state, gradients, jnp.minimum(now, loop.lowest), idle)

    def goes_on(loop: _Loop) -> Array:
        steps = get(loop.state, "count")
        # Its documented rule has no patience, and spends 20 gradients a step on a stalled run.
        return (steps == 0) | ((steps < MAX_STEPS) & (norm(loop) >= tol) & (loop.idle < PATIENCE))

    lowest = jnp.full(2, jnp.inf, x0.dtype)
    loop = _Loop(x0, solver.init(x0), jnp.asarray(1), lowest, jnp.asarray(0))
    loop = jax.lax.while_loop(goes_on, step, loop)
    converged = (norm(loop) < tol) & jnp.isfinite(get(loop.state, "value"))
    return loop.x, converged, get(loop.state, "count"), loop.gradients


def optax_lbfgs(fn: Objective, x0: np.ndarray, args: tuple, tol: float) -> tuple[Any, Run]:
    x, converged, steps, gradients = _optax_loop(fn, x0, args, tol)
    status = "CONVERGED" if converged else "MAX_STEPS" if steps == MAX_STEPS else "STALLED"
    return x, Run(bool(converged), status, int(steps), int(gradients))


@functools.partial(jax.jit, static_argnums=0)
def _optimistix_loop(fn: Objective, x0: Array, args: tuple, tol: Array) -> tuple[Array, ...]:
    kind: Any = optimistix.BFGS if x0.size <= DENSE_SIZE else optimistix.LBFGS

    # Its own cap counts each trial of a line search as a step.
    class Capped(kind):
        def terminate(self, *inputs: Any) -> tuple[Array, Any]:
            done, result = super().terminate(*inputs)
            return done | (inputs[4].num_accepted_steps >= MAX_STEPS), result

    found = optimistix.minimise(
        lambda x, args: fn(x, *args),
        Capped(rtol=tol, atol=tol**2),
        x0,
        args,
        max_steps=20 * MAX_STEPS,
        throw=False,
    )
    steps = found.state.num_accepted_steps
    return found.value, (found.result == optimistix.RESULTS.successful) & (steps < MAX_STEPS), steps


def optimistix_bfgs(fn: Objective, x0: np.ndarray, args: tuple, tol: float) -> tuple[Any, Run]:
    """It takes a gradient only at the trials that it accepts."""
    x, converged, steps = _optimistix_loop(fn, x0, args, tol)
    return x, Run(bool(converged), "CONVERGED" if converged else "FAILED", int(steps), int(steps))


class Minimiser(NamedTuple):
    title: str
    run: Callable[..., tuple[Any, Run]]
    tolerances: dict[str, float]
    """By dtype. Ours has none."""
    takes_bounds: bool = False


MINIMISERS = {
    "ours": Minimiser("rbo.minimize", ours, {}, True),
    "scipy": Minimiser("SciPy L-BFGS-B", scipy_lbfgs, {"float64": 1e-14, "float32": 1e-7}, True),
    "optax": Minimiser("optax.lbfgs", optax_lbfgs, {"float64": 1e-10, "float32": 1e-4}),
    "optimistix": Minimiser("Optimistix", optimistix_bfgs, {"float64": 1e-12, "float32": 1e-6}),
}
