"""The gradient of a loss through a Karcher mean, beside Optimistix's implicit adjoint.

Both minimise the same function from the same start, in float64. The peer, which has no manifolds,
works on a Cholesky factor with a logarithmic diagonal. It gets the fastest solver and tolerance
whose gradient is right to 1e-5; we run at the defaults, and must be as right.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax import Array

import jaxopt_rbo as rbo
from examples.karcher_layer import karcher_mean, make_matrices, spread
from experiments import report
from experiments.benchmarks.jax_peers import definite
from experiments.benchmarks.measure import fastest

ACCURACY = 1e-5
Mean = Callable[..., Array]


def _free_spread(free: Array, args: tuple[Array, Array]) -> Array:
    # The unused upper triangle gets a penalty, so that the Hessian is not singular.
    return spread(definite(free), *args) + jnp.sum(jnp.triu(free, 1) ** 2)


def peer_mean(solver: Any, matrices: Array, weights: Array, tol: float, linear: float) -> Array:
    factor = jnp.linalg.cholesky(jnp.tensordot(weights, matrices, 1))
    solution = optimistix.minimise(
        _free_spread,
        solver(rtol=tol, atol=tol),
        jnp.tril(factor, -1) + jnp.diag(jnp.log(jnp.diagonal(factor))),
        (matrices, weights),
        adjoint=optimistix.ImplicitAdjoint(lineax.CG(linear, linear, stabilise_every=None)),
        throw=False,
        tags=frozenset({lineax.positive_semidefinite_tag}),
    )
    return definite(solution.value)


def fixed_point_mean(matrices: Array, weights: Array) -> Array:
    """The reference: plain differentiation through forty gradient steps."""

    def step(mean: Array, _: None) -> tuple[Array, None]:
        heading = jnp.tensordot(weights, rbo.SPD().log(mean, matrices), 1)
        return rbo.SPD().exp(mean, 0.9 * heading), None

    return jax.lax.scan(step, matrices.mean(0), length=40)[0]


def gradient_of(mean: Mean) -> Callable[..., Array]:
    return jax.jit(jax.grad(lambda *inputs: jnp.sum(jnp.sin(mean(*inputs)))))


def measure(count: int, size: int) -> list[str]:
    inputs = jnp.asarray(make_matrices(count, size)), jnp.full(count, 1 / count)
    truth = gradient_of(fixed_point_mean)(*inputs)

    def is_right(gradient: Array) -> bool:
        return bool(jnp.linalg.norm(gradient - truth) <= ACCURACY * jnp.linalg.norm(truth))

    ours = functools.partial(gradient_of(karcher_mean), *inputs)
    gradient, first = report.timed(ours)
    if not is_right(gradient):
        raise RuntimeError("Our gradient is not accurate enough.")
    later, found = fastest(ours), []
    for solver in (optimistix.LBFGS, optimistix.BFGS, optimistix.NonlinearCG):
        peer = gradient_of(functools.partial(peer_mean, solver))
        compiled = report.timed(functools.partial(peer, *inputs, 1e-3, 1e-3))[1]
        for tols in itertools.product((1e-3, 1e-4, 1e-5, 1e-6, 1e-7), (1e-4, 1e-5, 1e-6)):
            if is_right(peer(*inputs, *tols)):
                found.append((fastest(functools.partial(peer, *inputs, *tols), 3), compiled))
    best, compiled = min(found)
    times = [f"{1e3 * seconds:.1f}" for seconds in (later, best, first, compiled)]
    return [f"{count} of {size} x {size}", *times, f"{best / later:.1f}"]


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    report.print_table(
        "Gradient through a Karcher mean",
        ["matrices", "ms", "Optimistix ms", "first call ms", "its first call ms", "ratio"],
        [measure(10, 5), measure(20, 30)],
    )
