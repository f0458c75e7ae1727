"""The gradient of a loss through a Karcher mean, beside Optimistix's implicit adjoint.

Both minimise the same function from the same start, in float64. The peer, which has no manifolds,
works on a Cholesky factor with a logarithmic diagonal. It gets the fastest solver, tolerances and
form of the objective whose gradient is right to 1e-5. We run at the defaults, and with the loosest
`tol` that is as right. On the large problem the peer keeps the solver and form that won on the one
before, and takes the loosest multiple of its tolerances that is right.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax import Array

import jaxopt_rbo as rbo
from examples.karcher_layer import karcher_mean, make_matrices, spread
from experiments import report
from experiments.benchmarks.measure import fastest
from experiments.benchmarks.parametrisations import definite

ACCURACY = 1e-5
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
Mean = Callable[..., Array]


def plain_spread(mean: Array, matrices: Array, weights: Array) -> Array:
    """`spread` as one writes it without this library."""
    inverse = jnp.linalg.inv(jnp.linalg.cholesky(mean))
    return (
        weights @ jnp.sum(jnp.log(jnp.linalg.eigvalsh(inverse @ matrices @ inverse.T)) ** 2, -1) / 2
    )


def _free_spread(fn: Mean, free: Array, args: tuple[Array, Array]) -> Array:
    # The unused upper triangle gets a penalty, so that the Hessian is not singular.
    return fn(definite(free), *args) + jnp.sum(jnp.triu(free, 1) ** 2)


def peer_mean(
    solver: Any, fn: Mean, matrices: Array, weights: Array, tol: float, linear: float
) -> Array:
    factor = jnp.linalg.cholesky(jnp.tensordot(weights, matrices, 1))
    solution = optimistix.minimise(
        functools.partial(_free_spread, fn),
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


class Setup(NamedTuple):
    solver: Any
    fn: Mean
    tolerances: tuple[float, float]


def _peer_runs(
    inputs: tuple[Array, Array], is_right: Callable[[Array], bool], like: Setup | None
) -> Iterator[tuple[float, float, Setup]]:
    """The seconds of a later and a first call, for each setup whose gradient is right."""
    solvers = optimistix.LBFGS, optimistix.BFGS, optimistix.NonlinearCG
    forms = [like[:2]] if like else itertools.product(solvers, (spread, plain_spread))
    grid = list(itertools.product(TOLERANCES, (1e-4, 1e-5, 1e-6)))
    if like:
        grid = [(like.tolerances[0] * 10.0**k, like.tolerances[1]) for k in range(1, -5, -1)]
    for solver, fn in forms:
        peer = functools.partial(gradient_of(functools.partial(peer_mean, solver, fn)), *inputs)
        first = report.timed(functools.partial(peer, 1e-3, 1e-3))[1]
        for tols in grid:
            if is_right(peer(*tols)):
                yield fastest(functools.partial(peer, *tols), 2), first, Setup(solver, fn, tols)


def measure(count: int, size: int, like: Setup | None = None) -> tuple[list[str], Setup]:
    """A row, and the peer's best setup."""
    inputs = jnp.asarray(make_matrices(count, size)), jnp.full(count, 1 / count)
    truth = gradient_of(fixed_point_mean)(*inputs)

    def is_right(gradient: Array) -> bool:
        return bool(jnp.linalg.norm(gradient - truth) <= ACCURACY * jnp.linalg.norm(truth))

    ours = functools.partial(gradient_of(karcher_mean), *inputs)
    gradient, first = report.timed(ours)
    if not is_right(gradient):
        raise RuntimeError("Our gradient is not accurate enough.")
    loose = gradient_of(karcher_mean)
    tol = next(tol for tol in TOLERANCES if is_right(loose(*inputs, tol)))
    later, tuned = fastest(ours, 3), fastest(functools.partial(loose, *inputs, tol), 3)
    runs = _peer_runs(inputs, is_right, like)
    best, compiled, setup = next(runs) if like else min(runs, key=lambda run: run[0])
    times = [f"{1e3 * seconds:.1f}" for seconds in (later, tuned, best, first, compiled)]
    return [f"{count} of {size} x {size}", *times, f"{best / tuned:.1f}"], setup


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    (small, _), (medium, setup) = measure(10, 5), measure(20, 30)
    report.print_table(
        "Gradient through a Karcher mean",
        [
            "matrices",
            "default ms",
            "ms",
            "Optimistix ms",
            "first call ms",
            "its first call ms",
            "ratio",
        ],
        [small, medium, measure(5, 450, setup)[0]],
    )
