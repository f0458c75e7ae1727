"""What one would run without this library. All are JAX programs, so all have every interface."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jaxopt
import optax
import optimistix
from jax import Array

from experiments.benchmarks import jax_peers
from experiments.benchmarks.timings.problems import Instance, Problem
from experiments.benchmarks.timings.sides import Side, Stepper

Objective = Callable[[Array, tuple[Any, ...]], Array]


def _optax_lbfgs(fn: Objective) -> Stepper:
    tx = optax.lbfgs()

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        (x, state), bound = carry, lambda x: fn(x, data)
        value, grad = optax.value_and_grad_from_state(bound)(x, state=state)
        updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=bound)
        return x + updates, state

    return Stepper(lambda it: (it.free_start, tx.init(it.free_start)), step, lambda carry: carry[0])


def _jaxopt_lbfgs(fn: Objective) -> Stepper:
    solver = jaxopt.LBFGS(fn, implicit_diff=False, jit=True, unroll=False)
    return Stepper(
        lambda it: (it.free_start, solver.init_state(it.free_start, it.data)),
        lambda carry, data: tuple(solver.update(*carry, data)),
        lambda carry: carry[0],
    )


def _optimistix(fn: Objective, kind: Any = optimistix.LBFGS) -> Stepper:
    solver, tags = kind(rtol=0, atol=0), frozenset[Any]()

    def with_aux(x: Array, data: tuple[Any, ...]) -> tuple[Array, None]:
        return fn(x, data), None

    def begin(x: Array, data: tuple[Any, ...]) -> Any:
        return solver.init(with_aux, x, data, {}, jax.ShapeDtypeStruct((), x.dtype), None, tags)

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        x, arrays = carry
        state = eqx.combine(arrays, eqx.filter(begin(x, data), eqx.is_array, inverse=True))
        return eqx.filter(solver.step(with_aux, x, data, {}, state, tags)[:2], eqx.is_array)

    def init(it: Instance) -> Any:
        return it.free_start, eqx.filter(begin(it.free_start, it.data), eqx.is_array)

    return Stepper(init, step, lambda carry: carry[0])


def _to_the_end(stepper: Stepper, instance: Instance, steps: Any) -> Any:
    first = stepper.init(instance)
    return stepper.point(
        jax.lax.fori_loop(0, steps, lambda _, c: stepper.step(c, instance.data), first)
    )


def _implicit(name: str, free: Stepper, fn: Objective, problem: Problem, accuracy: float) -> Side:
    """A minimiser of free variables, with JAXopt's implicit derivative."""
    linear = functools.partial(jaxopt.linear_solve.solve_cg, tol=accuracy**0.5, maxiter=2000)

    def run(instance: Instance, steps: Any, tol: Any) -> tuple[Any, None]:
        def condition(x: Array, data: tuple[Any, ...], lower_start: Any, _: Array) -> Array:
            return jax.grad(fn)(x, data if lower_start is None else (*data, lower_start))

        @jaxopt.implicit_diff.custom_root(condition, solve=linear)
        def root(start: Array, data: tuple[Any, ...], lower_start: Any, steps: Array) -> Array:
            return _to_the_end(free, Instance(start, start, data, lower_start), steps.astype(int))

        x = root(instance.free_start, instance.data, instance.lower_start, 1.0 * steps)
        return problem.point(x), None

    stepper = free._replace(point=lambda carry: problem.point(free.point(carry)))
    return Side(name, run, stepper, problem.call != "minimax")


def _nested(problem: Problem, inner: jax_peers.InnerSolve, tol: float) -> tuple[Stepper, Objective]:
    """`optax.lbfgs` over a warm-started lower solve, whose start is the last of the data."""

    def respond(x: Array, data: tuple[Any, ...]) -> Array:
        tolerances, given = jax_peers.Tolerances(tol, tol), (x, data[:-1])
        if problem.call == "solve":
            return inner(lambda y, a: problem.fn.lower(a[0], y, *a[1]), data[-1], given, tolerances)
        # A min-max problem needs no derivative of it. A sum suits the solvers' first steps.
        given = jax.lax.stop_gradient(given)
        return inner(lambda y, a: -y.size * problem.fn(a[0], y, *a[1]), data[-1], given, tolerances)

    def fn(x: Array, data: tuple[Any, ...]) -> Array:
        upper = problem.fn.upper if problem.call == "solve" else problem.fn
        return upper(x, respond(x, data), *data[:-1])

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        y = respond(carry[0][0], (*data, carry[1]))
        return outer.step(carry[0], (*data, y)), y

    outer = _optax_lbfgs(fn)
    return Stepper(lambda it: (outer.init(it), it.lower_start), step, lambda c: c[0][0]), fn


def _free(problem: Problem) -> Objective:
    return lambda free, data: problem.fn(problem.point(free), *data)


def bfgs(problem: Problem) -> Side:
    """Optimistix's dense method, for a few unknowns."""
    fn = _free(problem)
    return _implicit("Optimistix BFGS", _optimistix(fn, optimistix.BFGS), fn, problem, 0.0)


def candidates(problem: Problem, accuracy: float) -> Iterator[Side]:
    if problem.call == "minimize":
        solvers: dict[str, Callable[[Objective], Stepper]] = {
            "optax": _optax_lbfgs,
            "JAXopt": _jaxopt_lbfgs,
            "Optimistix": _optimistix,
        }
        for name, make in solvers.items():
            yield _implicit(name, make(_free(problem)), _free(problem), problem, accuracy)
        return
    for name, inner in jax_peers.PEERS.items():
        for share in (0.1, 0.01):
            nested = _nested(problem, inner, share * accuracy**0.5)
            yield _implicit(name, *nested, problem, accuracy)
