"""Matrix similarity as one writes it without manifolds: `optax.lbfgs` over an implicit solve.

W is the Q factor of a free matrix, and M has a Cholesky factor with a logarithmic diagonal. The
objectives are the functions that our solver gets.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import lineax
import optax
import optimistix
from jax import Array

from experiments.similarity_problem import lower, upper


class Tolerances(NamedTuple):
    lower: float
    linear: float


InnerSolve = Callable[[Array, tuple[Array, Array, Array], Tolerances], Array]

_INNER_STEPS = 500


def orthonormal(free: Array) -> Array:
    q, r = jnp.linalg.qr(free)
    return q * jnp.sign(jnp.diagonal(r))


def definite(free: Array) -> Array:
    factor = jnp.tril(free, -1) + jnp.diag(jnp.exp(jnp.diagonal(free)))
    return factor @ factor.T


def _free_lower(free: Array, args: tuple[Array, Array, Array]) -> Array:
    w, x, y = args
    # The unused upper triangle gets a penalty, so that the Hessian is not singular.
    return lower(w, definite(free), x, y) + 0.02 * jnp.sum(jnp.triu(free, 1) ** 2)


def optimistix_solve(start: Array, args: tuple[Array, Array, Array], tol: Tolerances) -> Array:
    linear = lineax.CG(rtol=tol.linear, atol=tol.linear, stabilise_every=None)
    return optimistix.minimise(
        _free_lower,
        optimistix.LBFGS(rtol=tol.lower, atol=tol.lower),
        start,
        args,
        max_steps=_INNER_STEPS,
        adjoint=optimistix.ImplicitAdjoint(linear),
        throw=False,
        tags=frozenset({lineax.positive_semidefinite_tag}),
    ).value


def jaxopt_solve(start: Array, args: tuple[Array, Array, Array], tol: Tolerances) -> Array:
    linear = functools.partial(jaxopt.linear_solve.solve_cg, tol=tol.linear, maxiter=_INNER_STEPS)
    solver = jaxopt.LBFGS(
        _free_lower, tol=tol.lower, maxiter=_INNER_STEPS, implicit_diff_solve=linear
    )
    return solver.run(start, args).params


PEERS = {"Optimistix": optimistix_solve, "JAXopt": jaxopt_solve}


class Setup(NamedTuple):
    peer: str
    warm: bool
    """Optax's line search cannot hand back the lower solution, so this costs a solve a step."""
    tol: Tolerances


class Progress(NamedTuple):
    w: Array
    free: Array
    lower_start: Array
    state: optax.OptState


@jax.jit
def begin(w: Array) -> Progress:
    state = optax.lbfgs().init(w)
    # Strong types, as later states have, so that resuming does not compile again.
    state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
    return Progress(w, w, jnp.zeros((len(w), len(w)), w.dtype), state)


def advance(progress: Progress, x: Array, y: Array, steps: int, setup: Setup) -> Progress:
    """Take this many steps of L-BFGS, in one compiled loop."""
    return _advance(progress, x, y, steps, setup.tol, PEERS[setup.peer], setup.warm)


@functools.partial(jax.jit, static_argnames=("inner", "warm"))
def _advance(
    progress: Progress,
    x: Array,
    y: Array,
    steps: int,
    tol: Tolerances,
    inner: InnerSolve,
    warm: bool,
) -> Progress:
    def objective(free: Array, start: Array) -> Array:
        w = orthonormal(free)
        return upper(w, definite(inner(start, (w, x, y), tol)), x, y)

    value_and_grad = optax.value_and_grad_from_state(objective)

    def step(_: Array, progress: Progress) -> Progress:
        w, free, start, state = progress
        if warm:
            start = inner(start, (w, x, y), tol)
        value, grad = value_and_grad(free, start=start, state=state)
        updates, state = optax.lbfgs().update(
            grad, state, free, value=value, grad=grad, value_fn=objective, start=start
        )
        return Progress(orthonormal(free + updates), free + updates, start, state)

    return jax.lax.fori_loop(0, steps, step, progress)
