"""A search that hands its points to the user, one batch at a time."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.blackbox.session import Request, Rules, Run
from jaxopt_rbo.linalg.branching import select
from jaxopt_rbo.loop.solution import Report, Solution
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.manifolds.layout import variables_of
from jaxopt_rbo.manifolds.packing import Leaves
from jaxopt_rbo.programs.cache import call_compiled


class Search(eqx.Module):
    """A search whose objective you evaluate yourself; see `rbo.ask_tell`. It is a pytree."""

    _request: Request
    _rules: Rules | None = None
    _run: Run | None = None
    _points: Leaves | None = None

    def ask(self) -> PyTree:
        """The points to evaluate, along a new first axis of every leaf. The first batch is x0."""
        decode = self._request.form.decode
        if self._rules is None or self._points is None:
            x0, rest = eqx.partition(self._request.x0, eqx.is_inexact_array)
            return decode(eqx.combine(jax.tree.map(lambda leaf: leaf[None], x0), rest))
        if not isinstance(self.done, jax.core.Tracer) and np.all(self.done):
            raise RuntimeError("The search is done, and more points could exceed its budget.")
        return decode(self._rules.space.layout.rebuild(self._points))

    def tell(self, values: Any) -> Search:
        """A new search, which knows the values of the points from `ask`. Use NaN for a failure."""
        dtype = jnp.result_type(*variables_of(self._request.x0))
        values = list(values) if isinstance(values, Iterator) else values
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
        values = jnp.asarray(values, dtype) if traced else np.asarray(values, dtype)
        count = 1 if self._rules is None else self._rules.population
        if values.shape != (count,):
            raise ValueError(
                f"values must be {count} numbers, one for each point from ask(); "
                f"got shape {values.shape}."
            )
        if self._rules is None or self._run is None or self._points is None:
            return Search(self._request, *call_compiled("ask", _begin, self._request, values))
        run, points = call_compiled("tell", _tell, self._rules, self._run, self._points, values)
        return Search(self._request, self._rules, run, points)

    @property
    def done(self) -> Array | np.bool_:
        if self._run is None:
            return np.False_
        status = self._run.report.status
        return (
            status if isinstance(status, jax.core.Tracer) else np.asarray(status)
        ) != Status.RUNNING

    @property
    def solution(self) -> Solution:
        """The best point so far. Its status is RUNNING until the search is done."""
        report = self.report._replace(aux=None)
        assert self._rules is not None
        assert self._run is not None
        solution = self._rules.solution(report, self._run.best)
        return solution.replace(x=self._request.form.decode(solution.x))

    @property
    def report(self) -> Report:
        """Where it stands. The aux is the number of the best point's evaluation, from 0."""
        if self._run is None:
            raise RuntimeError("No value is known yet. Use search = search.tell(values).")
        return self._run.report


def _begin(request: Request, values: Any) -> tuple[Rules, Run, Leaves]:
    rules = Rules.of(request)
    run = rules.begin(values[0], jnp.int32(0))
    return rules, run, rules.points(run)[0]


def _tell(rules: Rules, old: Run, points: Leaves, values: Any) -> tuple[Run, Leaves]:
    numbers = old.report.counts.evaluations + jnp.arange(len(values), dtype=jnp.int32)
    run = select(
        old.report.running, rules.tell(old, (points, rules.points(old)[1]), values, numbers), old
    )
    return run, rules.points(run)[0]
