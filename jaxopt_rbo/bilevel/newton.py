"""The hypergradient at one x, by damped Newton-CG on y and CG on the linear system.

One loop serves as the default solver's loose estimate, its careful one, `rbo.hypergradient` and the
certificate of every solver. They differ only in their `Accuracy`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.damped_step import DampedStep, Sample
from jaxopt_rbo.bilevel.face_search import find_face, on_face
from jaxopt_rbo.bilevel.hessian_solver import UNCAPPED, HessianSolver, UserPreconditioner, Work
from jaxopt_rbo.bilevel.oracles import Lower, Oracles, Slice
from jaxopt_rbo.bilevel.symmetry import probe_flat_directions
from jaxopt_rbo.linalg.branching import cond, when, while_loop
from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Plateau
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.loop.status import Status, first_status, is_any, linear_status
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.face import Face
from jaxopt_rbo.manifolds.kinks import Contact
from jaxopt_rbo.manifolds.packing import Leaves

LOOSE, CAREFUL, FINISH, CERTIFY = range(4)
MAX_PASSES = 300

_FIRST_FORCING = (0.1, 0.02, 0.05, 0.02)
"""The first forcing term at each level: the factor by which CG must cut a residual."""
_PLATEAU = Plateau(rtol=0.1, share=0.01)
_CONTRACTION = 0.35
"""A full Newton step that cuts the gradient by this much shows that y is near its solution."""
_MAX_STRIKES = 4


class Accuracy(NamedTuple):
    """How good an estimate must be.

    LOOSE takes the first hypergradient h once y is near its solution, unless the value is below
    `plausible`. Then, and in CAREFUL, rounds of both solves go on until one changes the value by
    less than `value`, and h by less than `relative * |h|` or by too little to take `|h|` above
    `tol`. CERTIFY also needs y to stand still and the Hessian to pass a probe; but unless the
    estimate is `final`, it spares the probe for an h that is above `tol` anyway. FINISH is CAREFUL
    with a short probe.
    """

    level: ArrayLike
    relative: ArrayLike = 0.1
    tol: ArrayLike = 0.0
    value: ArrayLike = jnp.inf
    plausible: ArrayLike = -jnp.inf
    final: ArrayLike = True
    max_passes: ArrayLike = MAX_PASSES


class Estimate(NamedTuple):
    """F and its gradient at one x, with the inner solutions behind them."""

    y: Chart
    v: Array
    value: Array
    corrected: Array
    """`value - <v, grad_y g>`, whose error is of second order in the residuals of y and v."""
    gradient: Array
    aux: PyTree
    error: Array
    """How much the last round changed the gradient."""
    lower_norm: Array
    linear_norm: Array
    probed: Array
    certified: Array
    """Whether the level was CERTIFY."""
    status: Array
    """RUNNING if the accuracy was reached as far as rounding allows; otherwise the fault."""
    y_change: Array | None = None
    v_change: Array | None = None
    """Where products are dear: the last solutions of CG, which the next ones start along."""
    whole_gradient: Array | None = None
    """If x has bounds: the gradient, with the entries that they hold, which are zero otherwise."""

    @classmethod
    def blank(cls, oracles: Oracles, x: Leaves, y: Leaves, v: Array) -> Estimate:
        """Nothing but where the inner solves start from."""
        unknown = jnp.full((), jnp.nan, oracles.dtype)
        gradient = jnp.full(sum(leaf.size for leaf in x), unknown)
        no, running = jnp.bool_(False), jnp.int32(Status.RUNNING)
        chart, aux = oracles.y_chart(y), oracles.blank_aux()
        return cls(
            chart, v, unknown, unknown, gradient, aux, unknown, unknown, unknown, no, no, running
        )._replace(whole_gradient=None if oracles.x_layout.kinks is None else gradient)

    def with_gradient(self, x: Chart, gradient: Array) -> Estimate:
        whole = None if self.whole_gradient is None else gradient
        return self._replace(gradient=x.facing(gradient)[1], whole_gradient=whole)

    @property
    def full_gradient(self) -> Array:
        return self.gradient if self.whole_gradient is None else self.whole_gradient

    def recycling(self, oracles: Oracles) -> Estimate:
        """With room for the last changes, if the product that tries one is likely to repay."""
        change = jnp.zeros_like(self.v) if oracles.whole[1].cost.is_dear else None
        return self._replace(y_change=change, v_change=change)

    @property
    def ok(self) -> Array:
        return self.status == Status.RUNNING

    @property
    def bound(self) -> Array:
        """A norm that the true gradient should not exceed."""
        return norm(self.gradient) + 2 * self.error


class _State(NamedTuple):
    trial: Chart
    step: DampedStep
    estimate: Estimate
    work: Work
    forcing: Array
    leeway: Array
    """The factor on the plateau at which CG stops. It shrinks while h does not settle."""
    best_value: Array
    best_norm: Array
    start: Array
    """The extent of the first y."""
    strikes: Array
    """Accepted points in a row that set no record, which is how the limit of precision shows."""
    passes: Array
    switched: Array
    """The fault for which the shift was switched, or RUNNING."""
    done: Array


class _Round(NamedTuple):
    """What the linear solves at one y have found."""

    estimate: Estimate
    work: Work
    solve: CGResult
    settled: Array


class Newton:
    """The inner problems at one x, solved as well as `accuracy` asks."""

    def __init__(
        self,
        problem: Slice,
        accuracy: Accuracy,
        preconditioner: UserPreconditioner | None = None,
        is_aside: bool = False,
    ) -> None:
        self.problem, self.accuracy, self.preconditioner = problem, accuracy, preconditioner
        # The shift takes its units from our own model. A solve beside the run keeps it as it is.
        self.may_shift = preconditioner is None and not is_aside
        self.precision = problem.oracles.precision
        self.loose = jnp.asarray(accuracy.level == LOOSE)
        self.certifying = jnp.asarray(accuracy.level == CERTIFY)

    def run(self, start: Estimate, work: Work, enabled: ArrayLike = True) -> tuple[Estimate, Work]:
        """Go on from `start`, whose gradient must be NaN unless it was taken at this same x."""
        zero, no = jnp.zeros((), start.v.dtype), jnp.bool_(False)
        stand_still = DampedStep(
            Sample(start.y, zero, zero, zero), jnp.zeros_like(start.v), zero, zero, no, no, zero
        )
        state = _State(
            trial=start.y,
            step=stand_still,
            estimate=start._replace(
                error=zero + jnp.inf, certified=self.certifying, status=jnp.int32(Status.RUNNING)
            ),
            work=work._replace(
                preconditioner=work.preconditioner.shiftable(start.y.held is not None)
            ),
            forcing=self._tighten(jnp.array(_FIRST_FORCING, zero.dtype)[self.accuracy.level], work),
            leeway=zero + 1,
            best_value=zero + jnp.inf,
            best_norm=zero + jnp.inf,
            start=start.y.extent(),
            strikes=jnp.int32(0),
            passes=jnp.int32(0),
            switched=jnp.int32(Status.RUNNING),
            done=~jnp.asarray(enabled),
        )
        end = while_loop(lambda state: ~state.done, self._try, state)
        # If a second try fails too, the first fault stands, and so does the first shift.
        failed = (end.switched != Status.RUNNING) & ~end.estimate.ok
        estimate = end.estimate._replace(
            status=jnp.where(failed, end.switched, end.estimate.status)
        )
        learned = end.work.preconditioner.switched(failed)
        if work.preconditioner.shift is None:
            learned = learned._replace(shift=None, is_needed=None)
        return estimate, end.work._replace(preconditioner=learned)

    def _try(self, state: _State) -> _State:
        """Evaluate the lower objective at the trial y; go on from there, or shorten the step."""
        y = state.trial
        if y.held is not None:
            was_cut = (state.passes > 0) & jnp.any(y.contact != state.step.base.chart.contact)
            wanted = ~state.done & ((state.passes == 0) | was_cut)
            y, work, passes = find_face(self.problem, y, state.work, was_cut, wanted)
            state = state._replace(work=work, passes=state.passes + passes)
        lower = self.problem.lower(y)
        y = lower.y
        here = Sample(
            y, lower.value, norm(lower.gradient), jnp.maximum(norm(y.extent()), norm(state.start))
        )
        accepted = ~state.done & state.step.accepts(here, self.precision)
        unusable = ~accepted & (state.step.fraction == 0)

        state = cond(
            accepted,
            lambda state: self._advance(state, here, lower, accepted),
            lambda state: state._replace(step=state.step.shorten(here, self.precision)),
            state._replace(work=state.work.plus(lower_gradients=1), passes=state.passes + 1),
        )
        exhausted = ~state.done & (state.passes >= self.accuracy.max_passes)
        status = first_status(
            (unusable, Status.NON_FINITE),
            (exhausted & state.estimate.ok, Status.LOWER_NOT_CONVERGED),
            otherwise=state.estimate.status,
        )
        done = state.done | unusable | exhausted
        return state._replace(
            trial=when(~done, lambda _: self._next_trial(state), y),
            estimate=state.estimate._replace(status=status),
            done=done,
        )

    def _next_trial(self, state: _State) -> Chart:
        # A certificate nudges y by its last bit, so that rounding errors show as a change of h.
        sign = 1 - 2 * (state.passes % 2)
        nudge = jnp.where(self.certifying & (state.step.fraction == 1), sign, 0)
        base, exact = state.step.base.chart, state.step.trial()
        point = [y + nudge.astype(y.dtype) * jnp.finfo(y.dtype).eps * y for y in exact]
        if isinstance(base, Face):
            rests = base.packing.from_vector(base.moved_to(exact).contact != Contact.NONE)
            point = list(map(jnp.where, rests, exact, point, strict=True))
        return base.moved_to(point)

    def _advance(self, state: _State, here: Sample, lower: Lower, enabled: Array) -> _State:
        """At an accepted y: measure h if y is near its solution; stop, or plan the next step."""
        step, precision = state.step, self.precision
        solver = HessianSolver(
            self.problem, here.chart, lower.hessian, self.preconditioner, on_face(lower)
        )
        work = solver.prepare(state.work, enabled)

        lowest = here.value + precision.noise(here.value) < state.best_value
        flattest = here.grad_norm < state.best_norm / 2
        contraction = here.grad_norm / step.base.grad_norm
        remaining = step.direction * jnp.fmin(1, contraction * work.preconditioner.condition)
        units = work.preconditioner.model.units()
        short = precision.is_short(remaining, here.chart.extent(), state.start, units)
        shift = work.preconditioner.shift
        assert shift is not None
        # Rounding pushes y along a flat direction for ever, so only what a step gains can tell.
        size = jnp.maximum(
            norm(here.chart.extent() / shift.units),
            precision.step * norm(state.start / shift.units),
        )
        short = jnp.where(
            shift.is_on, jnp.sqrt(jnp.abs(step.forecast)) <= precision.step / 10 * size, short
        )
        still = (here.grad_norm == 0) | (step.is_exact & short)
        contracted = (step.fraction == 1) & ~step.escapes & (contraction <= _CONTRACTION)
        # An h known to be far above `tol` certifies nothing, so it can wait until y is solved.
        waits = self.certifying & (norm(state.estimate.gradient) > 10 * self.accuracy.tol)
        near = enabled & (still | (contracted & ~waits) | ~(lowest | flattest))

        estimate = state.estimate._replace(y=here.chart, lower_norm=here.grad_norm)
        found = _Round(estimate, work, _no_solve(lower.gradient), jnp.bool_(False))
        found = when(near, lambda r: self._measure(r, solver, lower, state, near), found)

        sharper = found.estimate.error < estimate.error / 10
        strikes = jnp.where(lowest | flattest | sharper, 0, state.strikes + 1)
        unbounded = step.escapes & (here.size > precision.eps**-2)
        last = strikes >= _MAX_STRIKES
        # A second try overrules a fault, so it is held to the tests of a certificate.
        is_second = state.switched != Status.RUNNING
        strict = self.certifying | is_second
        settled = found.settled & (still | ~strict)
        h = found.estimate
        wanted = self.accuracy.final | (h.bound <= self.accuracy.tol) | (norm(h.gradient) == 0)
        solved = near & (found.solve.flag == CGFlag.SOLVED)
        flat = shift.is_on & self.may_shift
        due = ((jnp.asarray(self.accuracy.level) >= FINISH) & wanted) | (is_second & shift.is_on)
        probing = due & solved & (settled | last)

        def probe(found: _Round) -> _Round:
            # At FINISH it can only explain a failure, which is worth a small share of the run.
            most = jnp.where(
                self.certifying, UNCAPPED, 10 + found.work.counts.hessian_products // 16
            )
            solve, work = solver.probe(found.work, probing & ~flat, most)
            cut_short = (solve.products > most) & (solve.flag <= CGFlag.SINGULAR)
            flag = jnp.where(cut_short, jnp.int32(CGFlag.SOLVED), solve.flag)
            return found._replace(solve=solve._replace(flag=flag), work=work)

        def probe_shifted(found: _Round) -> _Round:
            solve, work = probe_flat_directions(
                solver, lower, found.solve, found.work, probing & flat
            )
            return found._replace(solve=solve, work=work)

        found = when(probing & ~flat, probe, found)
        if self.may_shift:
            found = when(probing & flat, probe_shifted, found)
        # A cut of the residual bounds the error only together with the condition number.
        deep = self._is_rough(work) | (
            state.forcing <= 3 * self._tighten(state.forcing, found.work)
        )
        done = last | (settled & deep & (found.solve.flag == CGFlag.SOLVED))

        unsettled = near & (found.estimate.error < jnp.inf)
        forcing = self._tighten(jnp.where(unsettled, state.forcing / 10, state.forcing), found.work)
        leeway = jnp.where(unsettled, state.leeway / 3, state.leeway)
        descending = enabled & ~done & (found.solve.flag != CGFlag.INDEFINITE)

        def newton(_: tuple[CGResult, Work]) -> tuple[CGResult, Work]:
            return solver.solve(
                found.work,
                -lower.gradient,
                enabled=descending,
                rtol=forcing,
                plateau=self._plateau(leeway, found.work),
                guess=estimate.y_change,
            )

        escape = found.solve._replace(x=jnp.zeros_like(lower.gradient))
        solve, work = when(descending, newton, (escape, found.work))
        flag = jnp.where(found.solve.flag == CGFlag.SOLVED, solve.flag, found.solve.flag)
        # Steps that rounding keeps from shrinking are harmless if their gain is rounding too.
        noisy = step.is_exact & (-step.forecast <= precision.eps * precision.noise(here.value))
        adrift = last & ~still & ~noisy & (flag == CGFlag.SOLVED)
        lost = step.length > precision.step**0.5 * here.size
        status = first_status(
            (unbounded, state.estimate.status),
            # Negative curvature along which nothing can be gained is a zero that was rounded.
            (last & (flag == CGFlag.INDEFINITE), Status.SINGULAR_HESSIAN),
            (adrift & lost, Status.LOWER_NOT_CONVERGED),
            (adrift & strict, Status.PRECISION_LIMIT),
            otherwise=linear_status(flag),
        )
        # A symmetry shows as one of these faults. With the shift on, they may be its own.
        rounded = (flag == CGFlag.INDEFINITE) & step.escapes & (step.fraction == 0)
        singular = (
            (flag == CGFlag.SINGULAR) & work.preconditioner.is_settled & (still | (strikes > 0))
        )
        suspect = is_any(status, Status.SINGULAR_HESSIAN, Status.PRECISION_LIMIT) | (adrift & lost)
        retries = (last & suspect) | ((rounded | singular) & ~shift.is_on)
        retries &= ~is_second & ~unbounded & self.may_shift
        fault = first_status((rounded, Status.SINGULAR_HESSIAN), otherwise=status)
        planned = DampedStep.towards(here, lower.gradient, solve)
        return state._replace(
            switched=jnp.where(retries, fault, state.switched),
            step=planned.unless(retries),
            estimate=found.estimate._replace(
                v=jnp.where(retries, 0, found.estimate.v),
                probed=probing,
                status=status,
                y_change=_recycled(estimate.y_change, solve, descending),
            ),
            work=work._replace(preconditioner=work.preconditioner.switched(retries)),
            forcing=forcing,
            leeway=leeway,
            best_value=jnp.minimum(here.value, state.best_value),
            best_norm=jnp.where(lowest | flattest, here.grad_norm, state.best_norm),
            strikes=jnp.where(retries, 0, strikes),
            done=(done & ~retries) | unbounded | (flag == CGFlag.NON_FINITE),
        )

    def _measure(
        self, found: _Round, solver: HessianSolver, lower: Lower, state: _State, enabled: Array
    ) -> _Round:
        """Improve v, and compare the hypergradient that it gives with the last one."""
        old, accuracy, precision = found.estimate, self.accuracy, self.precision
        upper = self.problem.upper(solver.y)
        v = solver.y.project(old.v)
        residual = solver.y.project(upper.gradient - lower.hessian(v))
        floor = precision.eps * norm(upper.gradient)
        solve, work = solver.solve(
            found.work,
            residual,
            enabled=enabled,
            rtol=state.forcing,
            atol=floor,
            plateau=self._plateau(state.leeway, found.work),
            guess=old.v_change,
        )
        usable = solve.flag <= CGFlag.UNFINISHED
        v = jnp.where(usable, v + solve.x, 0)

        whole = self.problem.hypergradient(upper, lower, v)
        gradient = self.problem.x.facing(whole)[1]
        value = upper.value - dot(v, lower.gradient)
        error, length = norm(gradient - old.gradient), norm(gradient)
        steady = (error <= jnp.maximum(accuracy.relative * length, (accuracy.tol - length) / 2)) & (
            jnp.abs(value - old.corrected) <= jnp.maximum(accuracy.value, precision.noise(value))
        )
        finite = jnp.isfinite(value) & jnp.isfinite(length)
        return _Round(
            old._replace(
                v=v,
                v_change=_recycled(old.v_change, solve, usable),
                value=upper.value,
                corrected=value,
                gradient=jnp.where(finite & usable, gradient, jnp.nan),
                whole_gradient=None if old.whole_gradient is None else whole,
                aux=upper.aux,
                error=jnp.where(jnp.isnan(error), jnp.inf, error),
                linear_norm=solve.residual_norm,
            ),
            work.plus(upper_gradients=1, hessian_products=1, cross_products=1),
            solve._replace(flag=jnp.where(finite, solve.flag, CGFlag.NON_FINITE)),
            steady | (self.loose & (value + precision.noise(value) >= accuracy.plausible)),
        )

    def _is_rough(self, work: Work) -> Array:
        """Whether solves need only cut their error, and not bound it.

        Short of a certificate, rounds that agree show the accuracy too. But with a dense model, or
        products of slight cost, thorough solves are cheap.
        """
        is_cheap = work.preconditioner.model.is_dense or self.problem.cost.is_slight
        return self.loose if is_cheap else ~self.certifying

    def _plateau(self, leeway: Array, work: Work) -> Plateau | None:
        if self.problem.cost.is_slight:
            return None
        share = jnp.where(self._is_rough(work), _PLATEAU.share * leeway, 0)
        return Plateau(_PLATEAU.rtol * leeway, share, jnp.sqrt(work.preconditioner.condition))

    def _tighten(self, forcing: Array, work: Work) -> Array:
        """A forcing term at least as small as the condition number calls for."""
        condition = work.preconditioner.condition
        needed = jnp.where(self._is_rough(work), 0.5 / jnp.sqrt(condition), 0.1 / condition)
        return jnp.maximum(jnp.minimum(forcing, needed), 4 * self.precision.eps)


def _recycled(change: Array | None, solve: CGResult, wanted: Array) -> Array | None:
    usable = wanted & (solve.flag <= CGFlag.UNFINISHED)
    return None if change is None else jnp.where(usable, solve.x, change)


def _no_solve(like: Array) -> CGResult:
    vector, zero = jnp.zeros_like(like), jnp.zeros((), like.dtype)
    return CGResult(vector, jnp.int32(CGFlag.SOLVED), zero, jnp.int32(0), vector, zero, zero)
