"""The calls that run a whole job."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.assembly import damped_soba, unrolling
from jaxopt_rbo.bilevel.fallback import FALLS_BACK, damped_program
from jaxopt_rbo.bilevel.lower_start import as_lower_start, as_model_state, refuse_statistics
from jaxopt_rbo.bilevel.minimax import minimax_program
from jaxopt_rbo.bilevel.newton import MAX_PASSES
from jaxopt_rbo.bilevel.presets import implicit_lbfgs
from jaxopt_rbo.bilevel.problem import Bilevel, as_level_batches, check_problem
from jaxopt_rbo.bilevel.programs import hypergradient_program, solve_program
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.blackbox.strategy import Strategy
from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.bridge import Riemannian, bare_rule, check_optimiser
from jaxopt_rbo.descent.flat_rule import module_of
from jaxopt_rbo.descent.levenberg_marquardt import LevenbergMarquardt
from jaxopt_rbo.descent.minimize import run_minimize
from jaxopt_rbo.descent.presets import dog, lbfgs
from jaxopt_rbo.descent.projected import Projected, require_faces
from jaxopt_rbo.descent.solver import Solver
from jaxopt_rbo.descent.step_rule import OptaxRule
from jaxopt_rbo.descent.termination import Termination
from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.loop.batches import Sampled, as_batches
from jaxopt_rbo.loop.driver import Limits
from jaxopt_rbo.loop.inputs import (
    as_args,
    as_count,
    as_length,
    as_setting,
    check_choice,
    check_function,
)
from jaxopt_rbo.loop.solution import Solution
from jaxopt_rbo.loop.squares import LOSSES, Loss
from jaxopt_rbo.loop.statement import (
    Goal,
    Start,
    require_start,
    run_program,
    run_statement,
    statement_of,
)
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.layout import as_point
from jaxopt_rbo.natural.inference import Settings, run_inference
from jaxopt_rbo.natural.structures import Structure, check_structure

_MINIMIZE_STEPS, _MINIMAX_STEPS, _INFER_STEPS = 10_000, 2000, 20_000
_DEFAULT_SOLVER, _DEFAULT_BILEVEL_SOLVER = lbfgs(), implicit_lbfgs()


def minimize(
    fn: Callable[..., Any],
    x0: PyTree,
    args: PyTree = (),
    *,
    manifold: PyTree = None,
    bounds: Any = None,
    penalty: PyTree = None,
    solver: optax.GradientTransformation | Solver | None = None,
    tol: ArrayLike | None = None,
    termination: Termination | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    batches: PyTree = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
    unroll: bool = False,
) -> Solution:
    """Minimise `fn(x, *args)` over a manifold.

    A run that fails returns its last good point, with `converged=False` and a status that says why.
    It works under `jit` and `vmap`. `sol.x`, `sol.value` and `sol.aux` have derivatives of any
    order in `args` and in closed-over values; those of an unconverged run are NaN.

    Args:
        fn: the objective, which returns a scalar.
        x0: the start, any pytree.
        args: passed on to `fn`.
        manifold: one manifold for every leaf, a pytree prefix of manifolds, or a rule
            `(path, leaf) -> manifold`. Other leaves are on the manifold that their Equinox module
            declares, or else Euclidean.
        bounds: a pair `(low, high)`, each a number, an array, a pytree prefix of those, or None.
            On `Sphere` a bound can only be 0; other manifolds take none.
        penalty: a term such as `rbo.L1(weight)` to add to `fn`, in the forms that `manifold` takes.
            Zeros and active bounds in `sol.x` are exact, and `sol.value` includes the penalty.
        solver: one of ours, such as `rbo.trust_region()`, any optax optimiser, or one built
            from `rbo.core`. The default is
            `rbo.lbfgs()`, or `rbo.dog()` if batches are sampled.
        tol: the bound on the Riemannian gradient's norm, not its square. Without it, a run has
            converged where Hessian products show a minimum, whatever the units of x and of `fn`.
        termination: a stopping rule of your own in place of those two; see `rbo.core`.
        max_steps: the cap on steps; by default 10,000.
        key: shuffles stacked batches, or is passed to the function that samples them.
        batches: arrays whose first axis runs over batches, or a function `key -> batch`. The
            objective is then the mean of `fn(x, batch, *args)`. Optax rules take one batch a step;
            solvers with a line search or a trust region take all.
        has_aux: whether `fn` returns a pair `(value, aux)`.
        history: whether to record every step in `sol.history`.
        progress: whether to show a bar.
        unroll: differentiate the steps themselves, which gives derivatives in the start and in the
            solver's settings, converged or not. It needs `max_steps` and a solver with a step rule.

    Raises:
        ValueError: if a concrete start is off its manifold or outside its bounds. Under `jit` that
            is a status.
    """
    check_function(fn, "fn", "rbo.minimize(fn, x0, args)")
    goal = Goal(fn, "fn", has_aux, as_batches(batches, key))
    start = Start(as_point(x0, "x0"), manifold, "x0", bounds, penalty)
    return _descend(
        goal, start, args, solver, tol, termination, max_steps, history, progress, unroll
    )


def least_squares(
    residuals: Callable[..., Any],
    x0: PyTree,
    args: PyTree = (),
    *,
    loss: str = "linear",
    loss_scale: ArrayLike = 1.0,
    manifold: PyTree = None,
    bounds: Any = None,
    penalty: PyTree = None,
    solver: optax.GradientTransformation | Solver | None = None,
    tol: ArrayLike | None = None,
    termination: Termination | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    batches: PyTree = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
    unroll: bool = False,
) -> Solution:
    """Minimise half the sum of the squares of `residuals(x, *args)`, by Levenberg-Marquardt.

    Each step solves `(J^T J + damping D^2) step = -J^T r`, where D holds the norms of the columns
    of the Jacobian J, so the units of x do not matter. That is done by QR for up to 512 unknowns,
    and beyond by conjugate gradients, with no matrix. The other keywords, the verdict and the
    derivatives are those of `minimize`. With `batches`, the default solver is too.

    Args:
        residuals: returns an array or a pytree of arrays, real or complex.
        x0: the start, any pytree.
        args: passed on to `residuals`.
        loss: a function rho of each squared residual z, as in SciPy: "linear" for z, or against
            outliers "huber", "soft_l1", "cauchy" or "arctan".
        loss_scale: the size s from which on a residual counts as an outlier.

    Returns:
        A `Solution`, whose value is the sum of `s^2 rho(|r / s|^2) / 2`.
    """
    check_function(residuals, "residuals", "rbo.least_squares(residuals, x0, args)")
    check_choice(loss, "loss", tuple(LOSSES))
    rho = Loss(loss, as_setting(loss_scale, "loss_scale"))
    goal = Goal(residuals, "residuals", has_aux, as_batches(batches, key), loss=rho)
    start = Start(as_point(x0, "x0"), manifold, "x0", bounds, penalty)
    if solver is None and batches is None:
        solver = LevenbergMarquardt()
    return _descend(
        goal, start, args, solver, tol, termination, max_steps, history, progress, unroll
    )


def solve(
    problem: Bilevel,
    x0: PyTree,
    y0: PyTree,
    args: PyTree = (),
    *,
    solver: optax.GradientTransformationExtraArgs | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    batches: PyTree = None,
    model_state: PyTree = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve a bilevel problem.

    A run that fails returns its last good point, with `converged=False` and a status that says why.
    It works under `jit` and `vmap`. `sol.x`, `sol.y`, `sol.value` and `sol.aux` have derivatives in
    `args` and in closed-over values; those of a run that has not converged are NaN.

    Args:
        problem: the two objectives and their manifolds.
        x0: the upper start, any pytree.
        y0: the lower start. It need not solve the lower problem. A function `key -> y` draws a
            fresh start for each outer step, which is then differentiated through a short training.
        args: passed on to both objectives.
        solver: such as `rbo.adarhd(...)` or `rbo.double_loop(...)`. The default is
            `rbo.implicit_lbfgs()`, which goes on damped where the lower Hessian fails it; with
            batches or a `model_state`, `rbo.damped_soba()`; with fresh starts, `rbo.unrolling()`.
        tol: the bound on the hypergradient's norm, not its square. Without it, a run has
            converged where the hypergradient's changes show a minimum, in any units.
        max_steps: the cap on outer steps: 2,000 for `implicit_lbfgs` and `unrolling`, else 10,000.
        key: seeds the draws of batches and of starts, and the random Neumann estimator.
        batches: arrays whose first axis runs over batches, or a function `key -> batch`; or
            `rbo.LevelBatches(upper, lower)` with one of those for each level. The objectives are
            then the means of `fn(x, y, batch, *args)`.
        model_state: arrays that the lower model updates itself, such as BatchNorm's statistics.
            Both objectives then take it after y, and `lower` returns `(value, next state)`.
        has_aux: whether `upper` returns a pair `(value, aux)`.
        history: whether to record every step in `sol.history`.
        progress: whether to show a bar.

    Raises:
        ValueError: if a concrete start is not on its manifold. Under `jit` that is a status.
    """
    check_problem(problem)
    x0, (y0, fresh) = as_point(x0, "x0"), as_lower_start(y0, key, problem.y_manifold)
    sources, model_state = as_level_batches(batches, key), as_model_state(model_state)
    is_exact = sources is None and fresh is None and model_state is None
    falls_back = solver is None and is_exact
    if solver is None:
        solver = _DEFAULT_BILEVEL_SOLVER if is_exact else unrolling() if fresh else damped_soba()
    method = _method_of(solver)
    if fresh and not method.takes_fresh_starts:
        raise TypeError("A y0 that is a function needs rbo.unrolling() or another double loop.")
    if model_state is not None and not method.takes_model_state:
        raise TypeError("model_state needs rbo.damped_soba(), and a y0 that is no function.")
    max_steps = method.default_max_steps if max_steps is None else max_steps
    limits, rows = _limits(tol, max_steps, progress), as_length(max_steps, history, "history")
    goals, starts = problem.goals(has_aux, sources, model_state), problem.starts(x0, y0, "x0", "y0")
    statement, method = statement_of(goals, starts, as_args(args), method)
    starts[1].require_within_bounds()
    if not is_exact:
        refuse_statistics(statement.points[0], statement.points[1], statement.objectives)
    solution = run_statement(solve_program, statement, key, fresh, method, limits, has_aux, rows)
    # The second program is compiled only if it is needed, or if a trace hides whether it is.
    status = solution.status_code
    if falls_back and (isinstance(status, jax.core.Tracer) or int(status) in FALLS_BACK):
        solution = run_statement(damped_program, statement, solution, limits, rows)
    return _of_pair(solution, starts)


def minimax(
    fn: Callable[..., Any],
    x0: PyTree,
    y0: PyTree,
    args: PyTree = (),
    *,
    x_manifold: PyTree = None,
    y_manifold: PyTree = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    has_aux: bool = False,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimise over x the maximum over y of `fn(x, y, *args)`, which needs only first derivatives.

    L-BFGS runs at both levels, the inner one from its last solution. The maximum must be smooth in
    x, as it is where the maximiser is unique; at a kink the run ends STALLED. The other arguments,
    the result and its derivatives are as for `solve`.
    """
    check_function(fn, "fn", "rbo.minimax(fn, x0, y0, args)")
    max_steps = _MINIMAX_STEPS if max_steps is None else max_steps
    x0, y0 = as_point(x0, "x0"), as_point(y0, "y0")
    limits, rows = _limits(tol, max_steps, progress), as_length(max_steps, history, "history")
    goals = [Goal(fn, "fn", has_aux)]
    starts = [Start(x0, x_manifold, "x0"), Start(y0, y_manifold, "y0")]
    settings = limits, has_aux, rows
    return _of_pair(run_program(minimax_program, goals, starts, as_args(args), *settings), starts)


def infer(
    log_density: Callable[..., Any],
    x0: PyTree,
    args: PyTree = (),
    *,
    structure: Structure | None = None,
    components: int | None = None,
    scale: ArrayLike = 1.0,
    samples: int | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    batches: PyTree = None,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Fit a Gaussian, or a mixture, to an unnormalised density by maximising the ELBO.

    `sol.distribution` is the fit, `sol.x` its mean, and `sol.value` its ELBO on fresh draws, with
    the standard error `sol.value_error`. If `sol.pareto_k` is above 0.7 the fit is poor, and
    `sol.message` says so. It needs only first derivatives, and works under `jit` and `vmap`.

    Args:
        log_density: `log_density(x, *args)`, finite for all real x, so transform any constraint.
        x0: the start, any pytree.
        args: passed on to `log_density`.
        structure: one from `rbo.natural`. The default is dense for up to 2,048 unknowns; beyond,
            its rank grows while the ELBO gains.
        components: fit a mixture of this many Gaussians, and their weights.
        scale: a mixture's first means are drawn this far around x0, and are this wide. For a
            Gaussian it is only a first guess of the widths.
        samples: the fewest gradients in a step, for each component; an even number. By default
            it is 8, and more for a large covariance. A noisy run takes multiples of it.
        tol: stop once the ELBO seems within this many nats of its local maximum. The default is
            0.05 plus 0.001 for each unknown.
        max_steps: the cap on steps; by default 20,000.
        key: seeds the samples and the batches. The default is a fixed one.
        batches: as for `minimize`. The log density is then the mean of
            `log_density(x, batch, *args)`, so scale a batch's likelihood up to all the data.
        history: whether to record every step in `sol.history`.
        progress: whether to show a bar.
    """
    check_function(log_density, "log_density", "rbo.infer(log_density, x0, args)")
    check_structure(structure, optional=True)
    x0, sources = as_point(x0, "x0"), as_batches(batches, key)
    if components is not None:
        components = int(as_count(components, "components", least=1))
    if samples is not None and (samples := int(as_count(samples, "samples", least=2))) % 2:
        raise ValueError(f"samples must be even, since they come in pairs; got {samples}.")
    max_steps = _INFER_STEPS if max_steps is None else max_steps
    limits, rows = _limits(tol, max_steps, progress), as_length(max_steps, history, "history")
    settings = Settings(
        structure, components, samples, as_setting(scale, "scale"), limits, as_key(key)
    )
    goal = Goal(log_density, "log_density", batches=sources)
    solution = run_inference(goal, x0, as_args(args), settings, rows)
    require_start(solution.status_code, Start(x0, None, "x0"))
    return solution


def hypergradient(
    problem: Bilevel,
    x: PyTree,
    y0: PyTree,
    args: PyTree = (),
    *,
    max_steps: int | None = None,
    has_aux: bool = False,
) -> PyTree:
    """The Riemannian gradient at x of `F(x) = upper(x, y*(x))`, as exact as the dtype allows.

    It is a tangent vector in the structure of x, not a Euclidean gradient.

    Args:
        problem: the two objectives and their manifolds.
        x: where to take the gradient.
        y0: where the lower solve starts.
        args: passed on to both objectives.
        max_steps: the cap on the lower solve's Newton steps; by default 300.
        has_aux: whether `upper` returns a pair `(value, aux)`. The aux is dropped.

    Raises:
        RuntimeError: if the lower solve does not converge, or its Hessian is singular or
            indefinite. Under `jit` or `vmap` the result is NaN instead.
        ValueError: if a concrete point is not on its manifold.
    """
    check_problem(problem)
    x, y0 = as_point(x, "x"), as_point(y0, "y0")
    cap = as_count(MAX_PASSES if max_steps is None else max_steps, "max_steps", least=1)
    goals, starts = problem.goals(has_aux), problem.starts(x, y0, "x", "y0")
    starts[1].require_within_bounds()
    gradient, status = run_program(hypergradient_program, goals, starts, as_args(args), cap)
    require_start(status, *starts)
    if not isinstance(status, jax.core.Tracer) and (fault := Status(int(status))) != Status.RUNNING:
        raise RuntimeError(f"There is no hypergradient to trust ({fault}). {fault.message}")
    return starts[0].form().decode(gradient)


def _descend(
    goal: Goal,
    start: Start,
    args: PyTree,
    solver: Any,
    tol: ArrayLike | None,
    termination: Termination | None,
    max_steps: int | None,
    history: bool,
    progress: bool,
    unroll: bool,
) -> Solution:
    sampled = isinstance(goal.batches, Sampled)
    if solver is None:
        solver = dog() if sampled else _DEFAULT_SOLVER
    method, start = _descent_of(solver, start)
    if (sampled or unroll) and not method.takes_batches:
        raise TypeError(
            f"{'unroll=True needs' if unroll else 'Sampled batches need'} a solver with a step "
            "rule, such as rbo.dog() or optax.adam(1e-2), not a line search or a trust region."
        )
    if termination is not None and (tol is not None or not isinstance(termination, Termination)):
        raise TypeError("termination must be an rbo.core.Termination, and takes the place of tol.")
    if unroll and max_steps is None:
        raise TypeError("unroll=True needs max_steps, the number of steps to differentiate.")
    max_steps = _MINIMIZE_STEPS if max_steps is None else max_steps
    limits = _limits(tol, max_steps, progress)
    shapes = as_length(max_steps, history, "history"), as_length(max_steps, unroll, "unroll")
    solution = run_minimize(goal, start, as_args(args), method, limits, termination, *shapes)
    require_start(solution.status_code, start)
    return solution


def _of_pair(solution: Solution, starts: list[Start]) -> Solution:
    require_start(solution.status_code, *starts)
    return solution.replace(x=starts[0].restored(solution.x), y=starts[1].restored(solution.y))


def _method_of(solver: Any) -> BilevelSolver:
    method = module_of(solver)
    if not isinstance(method, BilevelSolver):
        raise TypeError(
            "solver must be the result of calling a bilevel solver, such as rbo.adarhd(). "
            "To run an optax chain, call its update in a loop of your own."
        )
    return method


def _descent_of(solver: Any, start: Start) -> tuple[Solver, Start]:
    """The method; and the start, with what `rbo.riemannian` was given unless the call has that."""
    if isinstance(solver, Solver):
        return solver, start
    check_optimiser(solver, "solver")
    module = module_of(solver)
    if isinstance(module, BilevelSolver):
        raise TypeError("solver is a bilevel solver, for rbo.solve. Here try rbo.lbfgs().")
    if isinstance(module, Strategy):
        raise TypeError("solver needs only values, so it is for rbo.search. Here try rbo.lbfgs().")
    if isinstance(module, Projected):
        solver, (bounds, penalty) = module.tx, module.given.content
        start = start._replace(
            bounds=bounds if start.bounds is None else start.bounds,
            penalty=penalty if start.penalty is None else start.penalty,
        )
        module = module_of(solver)
    if isinstance(module, Riemannian | SelfEvaluating) and start.manifold is None:
        start = start._replace(manifold=module.manifold)
    if isinstance(module, SelfEvaluating):
        if start.bounds is not None or start.penalty is not None:
            require_faces(module)
        module = dataclasses.replace(module, manifold=None)
    if isinstance(module, Solver):
        return module, start
    return OptaxRule(bare_rule(solver, "solver")), start


def _limits(tol: ArrayLike | None, max_steps: int, progress: bool) -> Limits:
    tol = None if tol is None else as_setting(tol, "tol", zero_allowed=True)
    return Limits(tol, as_count(max_steps, "max_steps"), bool(progress))
