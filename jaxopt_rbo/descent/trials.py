"""What solvers that try a step before they take it share."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.descent.line_search import Trial
from jaxopt_rbo.descent.precision import Precision, relative_size
from jaxopt_rbo.descent.state import Evaluation, State, Task
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.linalg.dense import dot, norm
from jaxopt_rbo.loop.status import Status, first_status
from jaxopt_rbo.manifolds.chart import Chart


def compare(state: State, step: Array, x: Chart, there: Evaluation, precision: Precision) -> Trial:
    """The trial at x beside the state's point."""
    seen = state.x.continued(x, step, there.gradient)
    start_slope, end_slope = dot(state.gradient, step), dot(seen, step)
    sound = x.is_sound() & (there.fault == Status.RUNNING) & jnp.isfinite(there.value + end_slope)
    rise = jnp.where(sound, there.value - state.value, jnp.nan)
    # Terms that cancel make a value noisier than its size says, so slopes judge tiny steps too;
    # but they may not give back more than a sliver of what the run has gained.
    tiny = relative_size(step, state.x.extent(), seen - state.gradient) <= precision.step / 10
    sliver = jnp.where(tiny, precision.step * (state.progress.first_value - state.value), 0)
    hidden = jnp.abs(rise) <= jnp.maximum(precision.cancellation(state.value), sliver)
    rise = jnp.where(hidden, (start_slope + end_slope) / 2, rise)
    # Rounding can leave a step that does not lead downhill.
    rise = jnp.where(start_slope < 0, rise, jnp.nan)
    return Trial(rise, start_slope, end_slope, hidden, jnp.zeros_like(rise), jnp.bool_(True))


def take(
    state: State, x: Chart, there: Evaluation, accepted: Array, precision: Precision
) -> tuple[State, Array]:
    """The state after an evaluation, and whether it now stands at x.

    Args:
        state: the run before it.
        x: the point evaluated.
        there: the evaluation.
        accepted: the solver's own judgement, which counts if this was a trial.
        precision: that of the objective.
    """
    first, fault = state.steps < 0, there.fault
    lands = (state.task == Task.JUMP) & (there.value < state.value) & (fault == Status.RUNNING)
    moves, in_place = ((state.task == Task.TRY) & accepted) | lands | first, state.task > Task.JUMP
    taken = moves | (in_place & (fault == Status.RUNNING))
    grad_norm = norm(there.gradient)
    # A record set by a loose evaluation may be false, and no true value would ever beat it.
    kept = select(state.task == Task.EVALUATE, state.progress.forget_records(), state.progress)
    x, here, grad_norm = select(
        taken, (x, there, grad_norm), (state.x, state.here, state.grad_norm)
    )
    failed = in_place & (fault != Status.RUNNING)
    state = state._replace(
        x=x,
        here=here,
        grad_norm=grad_norm,
        steps=state.steps + moves.astype(jnp.int32),
        progress=select(moves, kept.visit(here.value, grad_norm, precision), kept),
        obstacle=jnp.where(failed, fault, state.obstacle),
        task=jnp.int32(Task.TRY),
    )
    return state, taken


def give_up(
    state: State, cornered: Array, patience: int, fault: Array, precision: Precision
) -> State:
    """Set the obstacle if no trial would do, or `patience` steps have set no record."""
    idle = state.progress.idle >= jnp.maximum(patience, state.steps // 4)
    obstacle = first_status(
        ((state.obstacle != Status.RUNNING) | ~(cornered | idle), state.obstacle),
        (fault != Status.RUNNING, fault),
        otherwise=state.stall(precision),
    )
    return state._replace(obstacle=obstacle)
