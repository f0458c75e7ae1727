"""From a user's functions and points to a compiled run.

The functions are traced at each call, so they read their globals afresh. The program sees only
those traces, and the float arrays of the points.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from jaxopt_rbo.linalg.meshes import (
    axes_of,
    in_automatic_axes,
    may_be_sharded,
    sharded_axis,
    spec_of,
    varied,
    varying_along,
    varying_axes,
)
from jaxopt_rbo.loop.batches import Batches
from jaxopt_rbo.loop.inputs import check_function
from jaxopt_rbo.loop.nonsmooth import as_nonsmooth, require_within
from jaxopt_rbo.loop.squares import Loss, SumOfSquares
from jaxopt_rbo.loop.status import Status
from jaxopt_rbo.loop.symmetry import with_symmetry_checked
from jaxopt_rbo.loop.tracing import (
    call_objective,
    call_residuals,
    call_stateful,
    check_signature,
    full_precision,
)
from jaxopt_rbo.manifolds.interleaving import Interleaving
from jaxopt_rbo.manifolds.kinks import Nonsmooth
from jaxopt_rbo.manifolds.layout import Assigned, Layout, variables_of
from jaxopt_rbo.manifolds.real_form import RealForm
from jaxopt_rbo.programs.cache import call_compiled
from jaxopt_rbo.programs.traced import Traced


class Start(NamedTuple):
    """A point as a user gave it, with its name in messages."""

    point: PyTree
    manifold: PyTree
    name: str
    bounds: Any = None
    penalty: PyTree = None
    """For the second point, either may be a function of the first and the args."""
    prefix: str = ""
    """What the names of those two arguments begin with."""

    def layout(self) -> Layout:
        return Layout.of(self.point, self.manifold, self.name)

    def form(self) -> RealForm:
        return RealForm.of(self.point, self.layout())

    def variables(self) -> PyTree:
        """The point as a program sees it."""
        return self.form().encode(eqx.filter(self.point, eqx.is_inexact_array))

    def restored(self, variables: PyTree) -> PyTree:
        """A program's point, in the form of the user's."""
        return with_constants(self.form().decode(variables), self.point)

    def given(self, x: PyTree, *args: Any) -> Start:
        """With the bounds and the penalty that this x sets."""

        def at_x(setting: Any, name: str) -> Any:
            if not callable(setting):
                return setting
            check_signature(setting, self.prefix + name, ("x",), len(args))
            return setting(x, *args)

        bounds, penalty = at_x(self.bounds, "bounds"), at_x(self.penalty, "penalty")
        return self._replace(bounds=bounds, penalty=penalty)

    def nonsmooth(self) -> Nonsmooth | None:
        """For the variables of the point's real form."""
        if self.bounds is None and self.penalty is None:
            return None
        form = RealForm.of(self.point, layout := self.layout())
        lows, highs, penalties = as_nonsmooth(
            self.bounds, self.penalty, self.point, layout, self.prefix
        )
        return Nonsmooth(form.settings(lows), form.settings(highs), tuple(form.kept(penalties)))

    def clipped(self) -> Start:
        """With the point moved inside its bounds."""
        if (given := self.nonsmooth()) is None:
            return self
        leaves, structure = jax.tree.flatten(self.variables())
        rows = zip(leaves, given.lows, given.highs, strict=True)
        leaves = [jnp.clip(*jnp.broadcast_arrays(*row)) for row in rows]
        return self._replace(point=self.restored(jax.tree.unflatten(structure, leaves)))

    def require(self) -> None:
        """Raise if the point is concrete, and off its manifold or outside its bounds."""
        self.layout().require(self.point)
        self.require_within_bounds()

    def require_within_bounds(self) -> None:
        if self.bounds is not None and not callable(self.bounds):
            require_within(self.bounds, self.point, self.layout(), self.prefix)


class Goal(NamedTuple):
    """An objective as a user gave it. It takes the points, perhaps a batch, and the args."""

    fn: Callable[..., Any]
    name: str
    has_aux: bool = False
    batches: Batches | None = None
    takes_t: bool = False
    """Whether it is the closed form of a smoothing, which takes t after the point."""
    model_state: PyTree = None
    """Arrays that it takes after the points."""
    updates_state: bool = False
    """Whether it returns the next `model_state` as its second output."""
    loss: Loss | None = None
    """With one, it returns residuals."""


class Helper(eqx.Module):
    """A user's function among a solver's settings. Before a run its trace takes its place."""

    fn: Callable[..., Any]
    name: str = eqx.field(static=True)
    parameters: tuple[str, ...] = eqx.field(static=True)
    """Those before the args: of "x", "y", "t" and "batch". Any other is a tangent vector at y."""

    @classmethod
    def of(cls, fn: Any, name: str, *parameters: str) -> Any:
        shown = ", ".join(parameter for parameter in parameters if parameter != "batch")
        check_function(fn, name, f"{name}({shown}, *args)")
        return cls(fn, name, parameters)


class Statement(eqx.Module):
    """A problem as a compiled program sees it."""

    objectives: tuple[Callable[..., tuple[Array, PyTree]], ...]
    """Each takes the points and perhaps a batch, and gives a scalar and an aux."""
    batches: tuple[Batches | None, ...] | None
    """Those of each objective; None if none has any."""
    points: tuple[PyTree, ...]
    """In their `RealForm`, with None for all that is not a variable."""
    manifolds: tuple[Assigned, ...]
    sharded_axes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    """For each variable of each point, the axis along which it is most likely to be sharded."""
    model_state: PyTree = None
    nonsmooth: tuple[Any, ...] = (None, None)
    """The bounds and penalties of x; and a function that gives those of y from x."""
    is_interleaved: bool = eqx.field(static=True, default=False)

    def interleaved(self, wanted: bool = True) -> Statement:
        """For a run whose coordinates may come in any order, since no state of it is saved."""
        return dataclasses.replace(self, is_interleaved=wanted and may_be_sharded())

    def layout(self, k: int = 0, packed: bool = True) -> Layout:
        layout = Layout.of(self.points[k], self.manifolds[k], "xy"[k], packed)
        if not self.is_interleaved:
            return layout
        packing = Interleaving.along(variables_of(self.points[k]), self.sharded_axes[k])
        return dataclasses.replace(layout, packing=packing)


def statement_of(
    goals: Sequence[Goal], starts: Sequence[Start], args: tuple[Any, ...], settings: PyTree = ()
) -> tuple[Statement, PyTree]:
    """Check and trace a problem, and the helpers among the settings."""
    has_batches = any(goal.batches is not None for goal in goals)
    state = goals[0].model_state
    for goal in goals:
        given = ["t"] * goal.takes_t + ["state"] * (state is not None) + ["batch"] * has_batches
        leading = (*"xy"[: len(starts)], *given)
        check_signature(goal.fn, goal.name, leading, len(args))
    layouts = [start.layout() for start in starts]
    constants = [layout.constants for layout in layouts]
    forms = [RealForm.of(s.point, layout) for s, layout in zip(starts, layouts, strict=True)]
    points = tuple(
        form.encode(eqx.filter(start.point, eqx.is_inexact_array))
        for start, form in zip(starts, forms, strict=True)
    )
    t = np.zeros((), jnp.result_type(*variables_of(points)))

    def traced(fn: Callable[..., Any], inputs: tuple[Any, ...], count: int) -> Traced:
        """For a function whose first `count` inputs are the points."""

        def call(*values: Any) -> Any:
            *inputs, constants, args = values
            given = map(RealForm.decode, forms[:count], inputs[:count], strict=True)
            whole = map(eqx.combine, given, constants[:count], strict=True)
            return fn(*whole, *inputs[count:], *args)

        return Traced.with_rules(call, inputs, constants, args)

    def after_points(goal: Goal, batch: PyTree) -> tuple[Any, ...]:
        return *[t] * goal.takes_t, *[state] * (state is not None), *[batch] * has_batches

    def objective(goal: Goal, source: Batches | None) -> Traced:
        inputs = (*points, *after_points(goal, source and source.example()))
        return traced(functools.partial(_checked, goal), inputs, len(points))

    def helper(node: Any) -> Any:
        if not isinstance(node, Helper):
            return node
        names = [name for name in node.parameters if name != "batch" or has_batches]
        check_signature(node.fn, node.name, tuple(names), len(args))
        given = {"x": points[0], "t": t, "batch": batches[0] and batches[0].example()}
        inputs = tuple(given.get(name, points[-1]) for name in names)
        vectors = {k for k, name in enumerate(names) if name not in (*given, "y")}

        def call(*values: Any) -> Any:
            """Beside y, a helper's result is a point or a tangent vector there."""
            decoded = (forms[-1].decode(a) if k in vectors else a for k, a in enumerate(values))
            result = node.fn(*decoded)
            return forms[-1].encode(result) if len(forms) > 1 else result

        return traced(call if forms[-1].paths else node.fn, inputs, 1 + ("y" in names))

    def extras() -> list[tuple[Any, ...]]:
        """Each objective's inputs after the points, with its first batch."""
        firsts = (source and source.at(jnp.int32(0)) for source in batches)
        return list(map(after_points, goals, firsts, strict=True))

    def lower_nonsmooth(x: PyTree, *args: Any) -> Nonsmooth | None:
        return starts[1].given(x, *args).nonsmooth()

    with full_precision():
        # Inside `shard_map`, the point must differ between devices wherever the run does.
        axes, wanted = None, varying_axes((points, settings))
        while axes != wanted:
            with varying_along(axes := wanted):
                points, t, state, *sources = varied(
                    (points, t, state, *(goal.batches for goal in goals))
                )
            batches = tuple(source and source.traced() for source in sources)
            objectives = tuple(map(objective, goals, batches, strict=True))
            wanted = frozenset().union(*(axes_of(f.code.jaxpr.outvars[0].aval) for f in objectives))
            if axes - wanted:
                raise ValueError(
                    f"{starts[0].name} differs along the axes {sorted(axes - wanted)} of a "
                    f"shard_map, but {goals[0].name} sums over them. To shard one point, call the "
                    "solver outside shard_map."
                )
        settings = jax.tree.map(helper, settings, is_leaf=lambda node: isinstance(node, Helper))
        first, *others = starts
        follows = any(y.bounds is not None or y.penalty is not None for y in others)
        nonsmooth = (
            first.nonsmooth(),
            traced(lower_nonsmooth, points[:1], 1) if follows else None,
        )
        scalars = tuple(
            f if goal.loss is None else SumOfSquares(f, goal.loss)
            for goal, f in zip(goals, objectives, strict=True)
        )
        assigned = list(map(RealForm.manifolds, forms, layouts, strict=True))
        manifolds = with_symmetry_checked(assigned, points, scalars, extras)
    sharded = tuple(tuple(map(sharded_axis, variables_of(point))) for point in points)
    statement = Statement(
        scalars, batches if has_batches else None, points, manifolds, sharded, state, nonsmooth
    )
    return statement, settings


def require_start(status: Array, *starts: Start) -> None:
    """Raise for a start that is not valid. The compiled program checks, so a valid one is free."""
    if not isinstance(status, jax.core.Tracer) and int(status) == Status.INVALID_START:
        for start in starts:
            start.require()


def _checked(goal: Goal, *inputs: Any) -> Any:
    if goal.updates_state:
        return call_stateful(goal.fn, inputs, goal.name, goal.model_state)
    call = call_objective if goal.loss is None else call_residuals
    return call(goal.fn, inputs, goal.name, goal.has_aux)


def run_program[Result](
    program: Callable[..., Result],
    goals: Sequence[Goal],
    starts: Sequence[Start],
    args: tuple[Any, ...],
    *settings: PyTree,
) -> Result:
    """`program(statement, *settings)`, compiled."""
    statement, settings = statement_of(goals, starts, args, settings)
    return run_statement(program, statement, *settings)


def run_statement[Result](
    program: Callable[..., Result], statement: Statement, *settings: PyTree
) -> Result:
    name = program.__name__.strip("_").removesuffix("_program")
    return call_compiled(name, _on_mesh, program, statement, settings)


def _on_mesh[Result](program: Callable[..., Result], statement: Statement, settings: Any) -> Result:
    specs = functools.partial(_specs_like, statement.points)
    with full_precision(), varying_along(varying_axes(statement.points)):
        return in_automatic_axes(program, (statement, *settings), specs)


def _specs_like(points: tuple[PyTree, ...], result: PyTree) -> PyTree:
    """A part of the result that is shaped like a point is sharded like it. The rest is not."""

    def form(tree: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [leaf.shape for leaf in leaves]

    forms = list(map(form, points))

    def specs(path: Any, part: PyTree) -> PyTree:
        alike = [point for point, known in zip(points, forms, strict=True) if known == form(part)]
        is_y = jax.tree_util.keystr(path[-1:], simple=True) in ("y", "1")
        return jax.tree.map(spec_of, alike[-is_y]) if alike else PartitionSpec()

    return jax.tree.map_with_path(specs, result, is_leaf=lambda part: form(part) in forms)


def with_constants(variables: PyTree, point: PyTree) -> PyTree:
    """A program's point, with the strings, functions and integers of the user's."""
    return eqx.combine(variables, eqx.filter(point, eqx.is_inexact_array, inverse=True))
