"""A bilevel problem as one solves it without this library: `optax.lbfgs` over an implicit solve."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import lineax
import optax
import optimistix
from jax import Array

from experiments.benchmarks.measure import fastest
from experiments.benchmarks.parametrisations import definite, orthonormal
from experiments.report import timed
from experiments.similarity_problem import lower, upper


class Tolerances(NamedTuple):
    lower: float
    linear: float


class Flat(NamedTuple):
    """A problem in free variables."""

    point: Callable[[Array], Array]
    """The x that the free upper variable stands for."""
    upper: Callable[..., Array]
    lower: Callable[..., Array]


InnerSolve = Callable[[Callable[..., Array], Array, Any, Tolerances], Array]

_INNER_STEPS, _OUTER_STEPS = 500, 200


# W is the Q factor of a free matrix, and M has a Cholesky factor with a logarithmic diagonal. The
# unused upper triangle gets a penalty, so that the Hessian is not singular.
SIMILARITY = Flat(
    orthonormal,
    lambda w, free, *data: upper(w, definite(free), *data),
    lambda w, free, *data: lower(w, definite(free), *data) + 0.02 * jnp.sum(jnp.triu(free, 1) ** 2),
)


def optimistix_solve(fn: Callable[..., Array], start: Array, args: Any, tol: Tolerances) -> Array:
    linear = lineax.CG(
        rtol=tol.linear, atol=tol.linear, stabilise_every=None, max_steps=10 * _INNER_STEPS
    )
    return optimistix.minimise(
        fn,
        optimistix.LBFGS(rtol=tol.lower, atol=tol.lower),
        start,
        args,
        max_steps=_INNER_STEPS,
        adjoint=optimistix.ImplicitAdjoint(linear),
        throw=False,
        tags=frozenset({lineax.positive_semidefinite_tag}),
    ).value


def jaxopt_solve(fn: Callable[..., Array], start: Array, args: Any, tol: Tolerances) -> Array:
    linear = functools.partial(jaxopt.linear_solve.solve_cg, tol=tol.linear, maxiter=_INNER_STEPS)
    solver = jaxopt.LBFGS(fn, tol=tol.lower, maxiter=_INNER_STEPS, implicit_diff_solve=linear)
    return solver.run(start, args).params


PEERS = {"Optimistix": optimistix_solve, "JAXopt": jaxopt_solve}


class Setup(NamedTuple):
    peer: str
    warm: bool
    """Optax's line search cannot hand back the lower solution, so this costs a solve a step."""
    tol: Tolerances


class Progress(NamedTuple):
    x: Array
    free: Array
    lower_start: Array
    state: optax.OptState


class Task(NamedTuple):
    problem: Flat
    x0: Array
    y0: Array
    data: tuple[Any, ...]

    def run(self, setup: Setup, steps: int, progress: Progress | None = None) -> Progress:
        """Take this many steps of L-BFGS, in one compiled loop."""
        progress = progress or _begin(self.x0, self.y0)
        return _advance(
            progress, self.data, steps, setup.tol, self.problem, PEERS[setup.peer], setup.warm
        )

    def tune(
        self,
        peer: str,
        tolerances: Iterable[tuple[float, float]],
        suffices: Callable[[Progress], bool],
        seconds: float,
    ) -> tuple[float, Setup, int]:
        """The peer's best time to an x that `suffices`, with the setup and the steps that give it.

        The first setups get this many `seconds`, until one has succeeded. If none does, the
        time is infinite.
        """
        found: list[tuple[float, Setup, int]] = []
        for warm, tol in itertools.product((True, False), tolerances):
            setup = Setup(peer, warm, Tolerances(*tol))
            steps, took = self._steps(setup, suffices, 1.5 * min(found)[0] if found else seconds)
            if steps:
                run = functools.partial(self.run, setup, steps)
                found.append((took if took > 2 else fastest(run, 3), setup, steps))
        return min(found, default=(math.inf, setup, 0))

    def _steps(
        self, setup: Setup, suffices: Callable[[Progress], bool], seconds: float
    ) -> tuple[int, float]:
        """The steps needed, or 0 if they take longer than `seconds`; and the time spent."""
        progress, steps, spent = self.run(setup, 0), 0, 0.0
        while spent <= seconds and steps < _OUTER_STEPS:
            try:
                progress, took = timed(functools.partial(self.run, setup, 1, progress))
            except ValueError, jax.errors.JaxRuntimeError:  # Lineax raises if a solve fails.
                break
            steps, spent = steps + 1, spent + took
            if suffices(progress):
                return steps, spent
        return 0, spent


@jax.jit
def _begin(x: Array, y: Array) -> Progress:
    state = optax.lbfgs().init(x)
    # Strong types, as later states have, so that resuming does not compile again.
    state = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), state)
    return Progress(x, x, y, state)


@functools.partial(jax.jit, static_argnames=("problem", "inner", "warm"))
def _advance(
    progress: Progress,
    data: tuple[Any, ...],
    steps: int,
    tol: Tolerances,
    problem: Flat,
    inner: InnerSolve,
    warm: bool,
) -> Progress:
    def solve(x: Array, start: Array) -> Array:
        return inner(lambda y, args: problem.lower(args[0], y, *args[1]), start, (x, data), tol)

    def objective(free: Array, start: Array) -> Array:
        x = problem.point(free)
        return problem.upper(x, solve(x, start), *data)

    value_and_grad = optax.value_and_grad_from_state(objective)

    def step(_: Array, progress: Progress) -> Progress:
        x, free, start, state = progress
        if warm:
            start = solve(x, start)
        value, grad = value_and_grad(free, start=start, state=state)
        updates, state = optax.lbfgs().update(
            grad, state, free, value=value, grad=grad, value_fn=objective, start=start
        )
        return Progress(problem.point(free + updates), free + updates, start, state)

    return jax.lax.fori_loop(0, steps, step, progress)
