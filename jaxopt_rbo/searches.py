"""The calls that minimise by values alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.arguments import as_bounds, as_log_scale, as_scales
from jaxopt_rbo.blackbox.ask_tell import Search
from jaxopt_rbo.blackbox.session import Request, run_search
from jaxopt_rbo.blackbox.strategy import Strategy
from jaxopt_rbo.blackbox.surrogate import Surrogate
from jaxopt_rbo.blackbox.untraced import run_untraced
from jaxopt_rbo.descent.flat_rule import module_of
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.batches import as_batches
from jaxopt_rbo.loop.inputs import (
    MAX_COUNT,
    as_args,
    as_count,
    as_length,
    as_tuple,
    check_function,
)
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.statement import Goal, Start, Statement, require_start, statement_of
from jaxopt_rbo.manifolds.layout import Layout, as_point, variables_of
from jaxopt_rbo.manifolds.real_form import RealForm
from jaxopt_rbo.natural.evolution import structured_nes
from jaxopt_rbo.portfolio import Portfolio
from jaxopt_rbo.programs.traced import Traced

_EVALUATIONS_PER_UNKNOWN = 1000


def search(
    fn: Callable[..., Any],
    x0: PyTree,
    args: PyTree = (),
    *,
    scale: PyTree = None,
    budget: int | None = None,
    bounds: Any = None,
    log_scale: PyTree = False,
    manifold: PyTree = None,
    solver: optax.GradientTransformation | None = None,
    key: Array | None = None,
    target: ArrayLike | None = None,
    batches: PyTree = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimise `fn(x, *args)` from its values alone, and return the best point seen.

    Values that are not finite rank last, and are counted. It works under `jit` and `vmap`. A
    function that JAX cannot trace is called from Python instead, with NumPy arrays and floats.

    Args:
        fn: the objective, which returns a scalar.
        x0: the start, any pytree.
        args: passed on to `fn`.
        scale: about how far away the solution may be in each entry: a number, or a pytree prefix of
            x0. By default it is a quarter of the width of the bounds, or else 1.
        budget: the most evaluations to make; by default 1,000 for each unknown, and at least 5,000.
        bounds: a pair `(low, high)` of numbers or pytree prefixes of x0, with None for no bound.
            Nothing outside is evaluated.
        log_scale: which entries to search by their logarithm: True, or a pytree prefix of x0. They
            must start above zero. `fn`, the bounds and the result keep their own units.
        manifold: as for `rbo.minimize`. There, `scale` is a distance in the manifold's metric.
        solver: such as `rbo.structured_nes()` or `rbo.zo_slgh()`. The default uses the whole
            budget unless it meets a `target`. With a budget of up to 300 it covers the bounds and
            then models the function. Beyond, it gives turns to L-BFGS on differences, evolution
            strategies and homotopy. With batches it is `rbo.structured_nes()`.
        key: seeds the draws. The default is a fixed one.
        target: stop as soon as a value is this low. Only that then counts as converged.
        batches: as for `rbo.minimize`. All points of a step see one batch, and the result is the
            last centre.
        has_aux: whether `fn` returns a pair `(value, aux)`.
        history: whether to record the best value after every batch of points in `sol.history`.
        progress: whether to show a bar.

    Raises:
        ValueError: if a concrete start is off its manifold or outside the bounds.
    """
    check_function(fn, "fn", "rbo.search(fn, x0, args)")
    sources = as_batches(batches, key)
    if solver is None and sources is not None:
        solver = structured_nes()
    request = _request(x0, scale, budget, bounds, log_scale, manifold, solver, key, target)
    population = request.strategy.population(sum(x.size for x in variables_of(request.x0)))
    rows = as_length(request.budget, history, "history", "budget")
    rows = None if rows is None else (rows - 1) // population
    goal, start = Goal(fn, "fn", has_aux, sources), _start(request, manifold)
    if (statement := _traced(goal, start, args, request)) is None:
        start.require()
        return run_untraced(goal, as_tuple(args), request, rows, bool(progress))
    solution = run_search(statement, request, rows, bool(progress))
    require_start(solution.status_code, start)
    return solution.replace(x=start.restored(solution.x))


def _start(request: Request, manifold: PyTree) -> Start:
    manifold = request.strategy.manifold if manifold is None else manifold
    return Start(request.form.decode(request.x0), manifold, "x0")


def _traced(goal: Goal, start: Start, args: PyTree, request: Request) -> Statement | None:
    """The problem as a program; None if the function must be called with numbers instead."""
    inputs = jax.tree.leaves((args, request))
    if goal.batches is not None or any(isinstance(a, jax.core.Tracer) for a in inputs):
        return statement_of([goal], [start], as_args(args))[0]
    try:
        statement = statement_of([goal], [start], as_args(args))[0]
    except Exception:
        # Other libraries refuse a tracer in many ways. A real fault will show again with numbers.
        return None
    # A function that catches its own errors traces to a constant.
    (traced,) = statement.objectives
    return None if isinstance(traced, Traced) and not any(traced.reads()) else statement


def ask_tell(
    x0: PyTree,
    *,
    scale: PyTree = None,
    budget: int | None = None,
    bounds: Any = None,
    log_scale: PyTree = False,
    manifold: PyTree = None,
    solver: optax.GradientTransformation | None = None,
    key: Array | None = None,
    target: ArrayLike | None = None,
) -> Search:
    """`rbo.search` for an objective that you evaluate yourself, with the same arguments.

    search = rbo.ask_tell(x0, budget=1000)
    while not search.done:
        search = search.tell([simulate(x) for x in search.ask()])
    search.solution.x
    """
    request = _request(x0, scale, budget, bounds, log_scale, manifold, solver, key, target)
    _start(request, manifold).require()
    return Search(request)


def _request(
    x0: PyTree,
    scale: PyTree,
    budget: int | None,
    bounds: Any,
    log_scale: PyTree,
    manifold: PyTree,
    solver: Any,
    key: Array | None,
    target: ArrayLike | None,
) -> Request:
    x0 = as_point(x0, "x0")
    strategy = Portfolio() if solver is None else module_of(solver)
    if not isinstance(strategy, Strategy):
        raise TypeError(
            "solver must be the result of calling a solver that needs only values, such as "
            "rbo.structured_nes(). For one that takes gradients, use rbo.minimize."
        )
    manifold = strategy.manifold if manifold is None else manifold
    layout = Layout.of(x0, manifold, "x0")
    form = RealForm.of(x0, layout)
    reals = variables_of(form.encode(x0))
    size = sum(leaf.size for leaf in reals)
    log_scale = as_log_scale(log_scale, x0, layout)
    if bounds is not None or log_scale is not None:
        bounds, x0 = as_bounds((None, None) if bounds is None else bounds, x0, layout)
    usual = min(_EVALUATIONS_PER_UNKNOWN * max(size, 5), MAX_COUNT)
    limit = as_count(usual if budget is None else budget, "budget", least=1)
    if solver is None and Surrogate.suits(limit, layout, size):
        strategy = Surrogate()
    scales = as_scales(strategy.scale if scale is None else scale, x0)
    return Request(
        form.encode(x0),
        form.manifolds(layout) if form.paths else manifold,
        scales and form.settings(scales),
        bounds and (form.settings(bounds[0]), form.settings(bounds[1])),
        log_scale and form.settings(log_scale),
        strategy,
        limit,
        None if target is None else _as_target(target, jnp.result_type(*reals)),
        as_key(strategy.key if key is None else key),
        form,
    )


def _as_target(target: Any, dtype: np.dtype) -> Any:
    is_traced = isinstance(target, jax.core.Tracer)
    if isinstance(target, str) or np.ndim(target) or (not is_traced and np.isnan(target)):
        raise ValueError(f"target must be one number, got {target!r}.")
    return target.astype(dtype) if is_traced else np.asarray(target, dtype)
