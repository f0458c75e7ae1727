"""A search of a function that JAX cannot trace, from a loop in Python."""

import contextlib
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.ask_tell import Search
from jaxopt_rbo.blackbox.session import Request
from jaxopt_rbo.loop.progress import open_bar
from jaxopt_rbo.loop.solution import History, Solution
from jaxopt_rbo.loop.statement import Goal
from jaxopt_rbo.loop.tracing import call_objective


def run_untraced(
    goal: Goal, args: tuple[Any, ...], request: Request, history_steps: int | None, progress: bool
) -> Solution:
    search, rows, best_aux = Search(request), [], None
    with (
        open_bar(int(request.budget), "evaluation") if progress else contextlib.nullcontext() as bar
    ):
        while not search.done:
            points = _as_numpy_points(search.ask())
            outputs = [call_objective(goal.fn, (x, *args), goal.name, goal.has_aux) for x in points]
            search = search.tell([value for value, _ in outputs])
            if goal.has_aux or history_steps is not None or bar is not None:
                report = jax.device_get(search.report)
                if (place := report.aux - report.counts.evaluations + len(outputs)) >= 0:
                    best_aux = outputs[place][1]
                rows.append(History(report.value, report.grad_norm, report.counts, best_aux))
                if bar is not None:
                    bar.set_postfix(value=f"{report.value:.6g}", refresh=False)
                    bar.update(len(outputs))
    solution = search.solution
    (x,) = _as_numpy_points(
        jax.tree.map(lambda a: a[None] if eqx.is_inexact_array(a) else a, solution.x)
    )
    solution = solution.replace(x=x, aux=best_aux)
    if history_steps is None:
        return solution
    rows += rows[-1:] * (history_steps + 1 - len(rows))
    return solution.replace(history=jax.tree.map(lambda *column: np.stack(column), *rows))


def _as_numpy_points(batch: PyTree) -> list[PyTree]:
    """Arrays in float64, and Python floats for scalars, which other libraries insist on."""
    variables, constants = eqx.partition(batch, eqx.is_inexact_array)
    columns, structure = jax.tree.flatten(variables)
    columns = [np.array(column, np.result_type(column.dtype, np.float64)) for column in columns]
    rows = zip(*(a.tolist() if a.ndim == 1 else a for a in columns), strict=True)
    return [eqx.combine(jax.tree.unflatten(structure, row), constants) for row in rows]
