"""The statement of a bilevel problem."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.loop.batches import as_batches
from jaxopt_rbo.loop.inputs import check_function
from jaxopt_rbo.loop.statement import Goal, Start


class Bilevel(eqx.Module):
    """Minimise `upper(x, y, *args)` over x, where y minimises `lower(x, y, *args)`.

    Both objectives return a scalar. The lower one must be twice differentiable, with an isolated
    minimum in y. Kinks go in `y_bounds` and `y_penalty`.

    Args:
        upper: the outer objective f.
        lower: the inner objective g.
        x_manifold: one manifold for every leaf of x, a pytree prefix of manifolds, or a rule
            `(path, leaf) -> manifold`. Leaves that it does not name are on the manifold that their
            Equinox module declares, or else Euclidean.
        y_manifold: the same for y.
        x_bounds: a pair `(low, high)`, as `rbo.minimize` takes it.
        y_bounds: the same for y; or a function `(x, *args) -> (low, high)`.
        y_penalty: a term to add to `lower`, as `rbo.minimize` takes it; or a function that returns
            one, such as `lambda x, *args: rbo.L1(jnp.exp(x))`.
    """

    upper: Callable[..., Any]
    lower: Callable[..., Any]
    x_manifold: PyTree = None
    y_manifold: PyTree = None
    x_bounds: Any = eqx.field(default=None, kw_only=True)
    y_bounds: Any = eqx.field(default=None, kw_only=True)
    y_penalty: PyTree = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        for name, fn in (("upper", self.upper), ("lower", self.lower)):
            check_function(fn, name, "rbo.Bilevel(upper, lower, x_manifold, y_manifold)")

    def goals(
        self, has_aux: bool, batches: LevelBatches | None = None, model_state: PyTree = None
    ) -> list[Goal]:
        (upper, lower), updates = batches or (None, None), model_state is not None
        return [
            Goal(self.upper, "upper", has_aux, upper, model_state=model_state),
            Goal(self.lower, "lower", False, lower, model_state=model_state, updates_state=updates),
        ]

    def starts(self, x: PyTree, y: PyTree, x_name: str, y_name: str) -> list[Start]:
        return [
            Start(x, self.x_manifold, x_name, self.x_bounds, prefix="x_"),
            Start(y, self.y_manifold, y_name, self.y_bounds, self.y_penalty, "y_"),
        ]


class LevelBatches(NamedTuple):
    """Separate `batches` for the two levels. A level with None gets None as its batch."""

    upper: PyTree
    lower: PyTree


def as_level_batches(batches: PyTree, key: Array | None) -> LevelBatches | None:
    if not isinstance(batches, LevelBatches):
        batches = LevelBatches(batches, batches)
    sources = LevelBatches(*(as_batches(level, key) for level in batches))
    return None if sources.upper is None and sources.lower is None else sources


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Bilevel):
        raise TypeError(
            f"problem must be an rbo.Bilevel(upper, lower), and comes first; "
            f"got {reprlib.repr(problem)}."
        )
