"""Asking an optax rule for a step in frame coordinates, where the parameters have no place."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from jaxopt_rbo.manifolds.base import Manifold
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.layout import Layout
from jaxopt_rbo.manifolds.packing import Leaves


def ask_rule(
    rule: optax.GradientTransformation,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    manifolds: Mapping[int, Manifold],
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState]:
    """`rule.update`, refused if it reads a point of a manifold for anything but weight decay.

    Args:
        rule: any optax transformation.
        gradients: coordinates, in the structure of `params`.
        state: the rule's.
        params: the point.
        manifolds: those of some leaves of `params`, by their index.
        extra_args: for rules that take them.
    """
    is_accumulating = isinstance(rule, optax.MultiSteps)  # It takes extra arguments, unannounced.
    update = rule.update if is_accumulating else optax.with_extra_args_support(rule).update
    leaves, structure = jax.tree.flatten(params)
    curved = {i: manifold for i, manifold in manifolds.items() if is_curved(manifold)}
    if not curved:
        return update(gradients, state, params, **extra_args)
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]

    def step(shown: list[Array]) -> tuple[PyTree, optax.OptState]:
        replaced = dict(zip(curved, shown, strict=True))
        point = jax.tree.unflatten(structure, [replaced.get(*pair) for pair in enumerate(leaves)])
        token = _CURVED.set({paths[i]: CurvedPoint(m, leaves[i]) for i, m in curved.items()})
        try:
            return update(gradients, state, point, **extra_args)
        finally:
            _CURVED.reset(token)

    traced, shapes, static = eqx.filter_make_jaxpr(step)([leaves[i] for i in curved])
    shown = []
    for (i, manifold), var in zip(curved.items(), traced.jaxpr.invars, strict=True):
        readers = list(_readers(traced.jaxpr, var))
        if misreaders := [reader for reader in readers if not _is_decay(reader)]:
            raise TypeError(
                f"{_rule_in(misreaders[0])} reads the parameters as points of a flat space, which "
                f"is wrong on {type(manifold).__name__}. Use a rule that needs only gradients "
                "(weight decay is fine), rbo.lbfgs() or rbo.dog(); or keep it to the other leaves "
                "with optax.partition."
            )
        # Weight decay gets the coordinates of the part of the point that lies along the manifold.
        x = leaves[i]
        shown.append(manifold.frame(x).coordinates(manifold.project(x, x)) if readers else x)
    outputs = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *shown)
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), outputs), static)


class CurvedPoint(NamedTuple):
    manifold: Manifold
    point: Array

    def extent(self) -> Array:
        return self.manifold.frame(self.point).extent()


_CURVED: ContextVar[dict[Any, CurvedPoint]] = ContextVar("curved")


def located(params: PyTree) -> list[Any]:
    """For our own rules: the leaves, with a `CurvedPoint` for each that is on a manifold."""
    curved = _CURVED.get({})
    return [curved.get(path, leaf) for path, leaf in jax.tree.leaves_with_path(params)]


def _readers(jaxpr: core.Jaxpr, var: Any) -> Iterator[list[core.JaxprEqn]]:
    """Each equation that computes with a variable, and the calls around it. An output has none."""
    for equation in jaxpr.eqns:
        for position, atom in enumerate(equation.invars):
            if atom is not var:
                continue
            name, params = equation.primitive.name, equation.params
            if name in ("convert_element_type", "copy", "pvary"):
                yield from _readers(jaxpr, equation.outvars[0])
            elif name in ("cond", "jit"):
                for body in params.get("branches") or [params["jaxpr"]]:
                    inner = body.jaxpr.invars[position - len(equation.invars)]
                    yield from ([*reader, equation] for reader in _readers(body.jaxpr, inner))
            else:
                yield [equation]
    yield from ([] for atom in jaxpr.outvars if atom is var)


def _is_decay(reader: list[Any]) -> bool:
    """Whether it multiplies by a scalar."""
    is_product = bool(reader) and reader[0].primitive is core.primitives.mul_p
    return is_product and not all(atom.aval.shape for atom in reader[0].invars)


def _rule_in(reader: list[Any]) -> str:
    """The name of the innermost optax rule that made these equations."""
    tracebacks = filter(None, (equation.source_info.traceback for equation in reader))
    names = [frame.function_name for traceback in tracebacks for frame in traceback.frames]
    rules = [name.split(".")[0] for name in names if re.search(r"<locals>\.\w*update", name)]
    return f"The rule {rules[0]}" if rules else "This optimiser"


def module_of(tx: Any) -> Any:
    """The module whose bound methods make up this transformation, if any."""
    return getattr(getattr(tx, "update", None), "owner", None)


def keeps_direction(rule: optax.GradientTransformation) -> bool:
    """Whether the rule is known to return a multiple of the gradient, whatever its shape."""
    return getattr(module_of(rule), "keeps_direction", False)


def step_in_chart(
    rule: optax.GradientTransformation,
    state: optax.OptState,
    layout: Layout,
    x: Chart,
    value: Array,
    gradient: Array,
    function: Callable[[Leaves], tuple[Array, PyTree]] | None,
    outer_step: Array | None = None,
) -> tuple[Array, optax.OptState]:
    """The coordinates of a rule's next step. It sees pytrees in the structure of the point."""
    if keeps_direction(rule):
        return rule.update(gradient, state, outer_step=outer_step)
    tree = layout.tangent_tree(x.parts(gradient))
    extra_args = {"value": value, "grad": tree}
    if x.held is not None:
        extra_args["value_fn"] = no_line_search
    elif function is not None:
        extra_args["value_fn"] = lambda point: function(layout.pack(point))[0]
    else:
        extra_args["value_fn"] = _no_function
    point, manifolds = layout.tangent_tree(x.point), dict(enumerate(layout.manifolds))
    updates, new = ask_rule(rule, tree, state, point, manifolds, extra_args)
    new = jax.tree.map(lambda a, old: jnp.asarray(a, jnp.result_type(old)), new, state)
    return x.project(x.flatten(layout.pack(updates))), new


def no_line_search(point: PyTree, *args: Any, **kwargs: Any) -> Array:
    raise TypeError("Optax's line searches do not see bounds or penalties. Use rbo.lbfgs().")


def _no_function(point: PyTree) -> Array:
    raise TypeError(
        "This rule cannot have a line search. For one at the outer level, use rbo.implicit_lbfgs()."
    )
