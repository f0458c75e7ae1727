"""What one would run without this library. All are JAX programs, so all have every interface."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxopt
import numpyro
import optax
import optimistix
from evosax.algorithms import CMA_ES, Sep_CMA_ES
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


def _optimistix_lbfgs(fn: Objective) -> Stepper:
    solver, tags = optimistix.LBFGS(rtol=0, atol=0), frozenset[Any]()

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


def _evosax(kind: Any, fn: Objective, size: int) -> Stepper:
    strategy = kind(population_size=4 + int(3 * jnp.log(size)), solution=jnp.zeros(size))
    params = strategy.default_params

    def step(carry: Any, data: tuple[Any, ...]) -> Any:
        key, used = jax.random.split(carry[0])
        points, state = strategy.ask(used, carry[1], params)
        values = jax.vmap(fn, (0, None))(points, data)
        return key, strategy.tell(used, points, values, state, params)[0]

    key = jax.random.key(0)
    return Stepper(
        lambda it: (key, strategy.init(key, it.start, params)), step, lambda c: c[1].best_solution
    )


def _numpyro(rate: float, fn: Objective, size: int) -> Stepper:
    def model(data: tuple[Any, ...]) -> None:
        anywhere = numpyro.distributions.constraints.real_vector
        x = numpyro.sample("x", numpyro.distributions.ImproperUniform(anywhere, (), (size,)))
        numpyro.factor("density", fn(x, data))

    start = numpyro.infer.init_to_value(values={"x": jnp.zeros(size)})
    guide = numpyro.infer.autoguide.AutoMultivariateNormal(model, init_loc_fn=start, init_scale=1.0)
    adam = numpyro.optim.Adam(lambda t: rate / (1 + t / 50))
    svi = numpyro.infer.SVI(model, guide, adam, numpyro.infer.Trace_ELBO(num_particles=4))
    first = svi.init(jax.random.key(0), (jnp.zeros(size), jnp.eye(size)))

    def point(state: Any) -> tuple[Array, Array]:
        q = guide.get_posterior(svi.get_params(state))
        return q.loc, q.scale_tril

    return Stepper(lambda it: first, lambda state, data: svi.update(state, data)[0], point)


def _to_the_end(stepper: Stepper, instance: Instance, steps: Any) -> Any:
    first = stepper.init(instance)
    return stepper.point(
        jax.lax.fori_loop(0, steps, lambda _, c: stepper.step(c, instance.data), first)
    )


def _plain(name: str, stepper: Stepper) -> Side:
    return Side(name, lambda it, steps, tol: (_to_the_end(stepper, it, steps), None), stepper)


def _implicit(name: str, free: Stepper, fn: Objective, problem: Problem, accuracy: float) -> Side:
    """A minimiser of free variables, with JAXopt's implicit derivative."""
    linear = functools.partial(jaxopt.linear_solve.solve_cg, tol=accuracy, maxiter=500)

    def run(instance: Instance, steps: Any, tol: Any) -> tuple[Any, None]:
        @jaxopt.implicit_diff.custom_root(lambda x, data, _: jax.grad(fn)(x, data), solve=linear)
        def root(start: Array, data: tuple[Any, ...], steps: Array) -> Array:
            return _to_the_end(free, Instance(start, start, data, None), steps.astype(int))

        return problem.point(root(instance.free_start, instance.data, 1.0 * steps)), None

    return Side(
        name, run, free._replace(point=lambda carry: problem.point(free.point(carry))), True
    )


def _reduced(problem: Problem, inner: jax_peers.InnerSolve, tol: float) -> Objective:
    """The upper objective over a lower solve. A min-max problem needs no derivative of that."""
    tolerances = jax_peers.Tolerances(tol, tol)

    def fn(x: Array, data: tuple[Any, ...]) -> Array:
        start = jnp.zeros_like(x)
        if problem.job == "solve":
            lower = problem.fn.lower
            y = inner(lambda y, a: lower(a[0], y, *a[1]), start, (x, data), tolerances)
            return problem.fn.upper(x, y, *data)
        given = jax.lax.stop_gradient((x, data))
        y = inner(lambda y, a: -problem.fn(a[0], y, *a[1]), start, given, tolerances)
        return problem.fn(x, y, *data)

    return fn


def candidates(problem: Problem, size: int, accuracy: float) -> Iterator[Side]:
    def fn(free: Array, data: tuple[Any, ...]) -> Array:
        return problem.fn(problem.point(free), *data)

    if problem.job == "minimize":
        solvers = {"optax": _optax_lbfgs, "JAXopt": _jaxopt_lbfgs, "Optimistix": _optimistix_lbfgs}
        for name, make in solvers.items():
            yield _implicit(name, make(fn), fn, problem, accuracy)
    elif problem.job == "search":
        for kind in (CMA_ES, Sep_CMA_ES):
            yield _plain(kind.__name__, _evosax(kind, fn, size))
    elif problem.job == "infer":
        for rate in (0.03, 0.1, 0.3):
            yield _plain("NumPyro", _numpyro(rate, fn, size))
    else:
        for name, inner in jax_peers.PEERS.items():
            for share in (0.3, 0.03):
                reduced = _reduced(problem, inner, share * accuracy)
                side = _implicit(name, _optax_lbfgs(reduced), reduced, problem, accuracy)
                yield side._replace(has_derivative=problem.job == "solve")
