"""A user's bounds and penalties, checked and matched to the leaves of a point."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.complex import is_complex
from jaxopt_rbo.manifolds.euclidean import is_curved
from jaxopt_rbo.manifolds.kinks import Nonsmooth
from jaxopt_rbo.manifolds.layout import Layout, is_number_list, penalties_of, variables_of
from jaxopt_rbo.manifolds.penalties import L1, GroupL1, require_separable
from jaxopt_rbo.manifolds.sparse_stiefel import MAX_COLUMNS
from jaxopt_rbo.manifolds.sphere import Sphere
from jaxopt_rbo.manifolds.stiefel import Stiefel

_PAIRS_HINT = "For a pair for each entry, pass np.transpose(pairs)."


def as_nonsmooth(
    bounds: Any, penalty: PyTree, point: PyTree, layout: Layout, prefix: str = ""
) -> Nonsmooth:
    """The arguments' names in messages begin with `prefix`."""
    given = (None, None) if bounds is None else bounds
    lows, highs = checked_bounds(given, point, layout, f"{prefix}bounds", signs_on_spheres=True)
    penalties, leaves = penalties_of(penalty, point, f"{prefix}penalty"), variables_of(point)
    for one, manifold, label, x in zip(
        penalties, layout.manifolds, layout.labels, leaves, strict=True
    ):
        if one is None:
            continue
        one.check_shape(x.shape, label)
        if is_complex(x) and (type(one) is not L1 or is_curved(manifold)):
            raise ValueError(
                f"{label} is complex, so its {prefix}penalty can only be a Euclidean L1."
            )
        require_separable(one, x.shape)
        if is_curved(manifold) and type(manifold) not in (Sphere, Stiefel):
            raise ValueError(
                f"{label} is on {type(manifold).__name__}, so it cannot have a {prefix}penalty: "
                "only Euclidean, Sphere and Stiefel can. Name the leaves that it is for."
            )
        if type(manifold) is Stiefel and min(x.shape[-2:]) > MAX_COLUMNS:
            raise ValueError(
                f"On Stiefel, {prefix}penalty works for up to {MAX_COLUMNS} orthonormal vectors; "
                f"{label} has {min(x.shape[-2:])}."
            )
    lows, highs = (list(map(_like, side, leaves, strict=True)) for side in (lows, highs))
    # The modulus of a complex entry is the norm of its parts.
    pairs = zip(penalties, leaves, strict=True)
    penalties = tuple(GroupL1(one.weight) if one and is_complex(x) else one for one, x in pairs)  # type: ignore[attr-defined]
    return Nonsmooth(lows, highs, penalties)


def checked_bounds(
    bounds: Any, point: PyTree, layout: Layout, name: str, signs_on_spheres: bool = False
) -> tuple[list[Any], list[Any]]:
    """The two sides for each variable; in float64, unless they are traced."""
    whole = layout.labels[0].partition(".")[0]
    if not (isinstance(bounds, Sequence | np.ndarray | Array) and len(bounds) == 2):
        raise TypeError(
            f"{name} must be one pair (low, high), each a number or shaped like {whole}. "
            f"{_PAIRS_HINT}"
        )
    lows = for_each_leaf(bounds[0], point, f"{name}[0]", -np.inf, whole, _PAIRS_HINT)
    highs = for_each_leaf(bounds[1], point, f"{name}[1]", np.inf, whole, _PAIRS_HINT)
    leaves = variables_of(point)
    for k, (manifold, label) in enumerate(zip(layout.manifolds, layout.labels, strict=True)):
        low, high = lows[k], highs[k]
        known = concrete([low, high])
        if len(known) == 2 and not np.all(low <= high):
            raise ValueError(
                f"{name} is (low, high), but for {label} {low} is not below {high}. {_PAIRS_HINT}"
            )
        if not (is_curved(manifold) or is_complex(leaves[k])):
            continue
        kind = "complex" if is_complex(leaves[k]) else f"on {type(manifold).__name__}"
        if signs_on_spheres and kind == "on Sphere":
            if not all(np.all(_keeps_signs(side)) for side in known):
                raise ValueError(f"{label} is on Sphere, so its {name} can only be 0 or None.")
            if len(known) < 2:
                # No start lies within a bound of NaN, so the same mistake becomes a status.
                lows[k], highs[k] = (jnp.where(_keeps_signs(a), a, jnp.nan) for a in (low, high))
        elif len(known) < 2 or np.any(np.isfinite(low) | np.isfinite(high)):
            raise ValueError(f"{label} is {kind}, so it cannot have {name}.")
        else:
            lows[k], highs[k] = np.array(-np.inf), np.array(np.inf)
    return lows, highs


def require_within(bounds: Any, point: PyTree, layout: Layout, prefix: str = "") -> None:
    """`require_inside`, for each variable of a point."""
    sides = checked_bounds(bounds, point, layout, f"{prefix}bounds", signs_on_spheres=True)
    for row in zip(variables_of(point), *sides, layout.labels, strict=True):
        require_inside(*row)


def require_inside(x: Array, low: Any, high: Any, label: str) -> None:
    """Raise for a concrete point outside concrete bounds."""
    if len(known := concrete([x, low, high])) == 3 and not is_complex(x):
        at, low, high = known
        if np.any((at < low.astype(x.dtype)) | (at > high.astype(x.dtype))):
            raise ValueError(f"{label} = {at} lies outside the bounds {low} to {high}.")


def for_each_leaf(
    values: PyTree, point: PyTree, name: str, default: float, label: str, hint: str = ""
) -> list[Any]:
    """An array for each variable, from a pytree prefix in which None means the default."""

    def spread(value: Any, part: PyTree) -> tuple[Any, ...]:
        return tuple(_for_leaf(value, default, leaf) for leaf in variables_of(part))

    def is_leaf(value: Any) -> bool:
        return value is None or _is_entries(value)

    try:
        rows = jax.tree.map(spread, values, point, is_leaf=is_leaf)
    except (TypeError, ValueError) as error:
        message = f"{name} must be a number, or be shaped like {label}. {hint}"
        raise ValueError(message.strip()) from error
    return jax.tree.leaves(rows)


def concrete(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(a) for a in arrays if not isinstance(a, jax.core.Tracer)]


def _is_entries(value: Any) -> bool:
    """Whether this is a list that stands for one array, with None for entries without a bound."""

    def is_entry(item: Any) -> bool:
        return item is None or (eqx.is_array_like(item) and not np.ndim(item))

    return is_number_list(value) or (isinstance(value, list) and all(map(is_entry, value)))


def _for_leaf(value: Any, default: float, leaf: Array) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    value = jax.tree.map(lambda a: default if a is None else a, value, is_leaf=lambda a: a is None)
    is_traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(value))
    value = jnp.asarray(value) if is_traced else np.asarray(value, np.float64)
    if np.broadcast_shapes(value.shape, leaf.shape) != leaf.shape:
        raise ValueError(f"The shape {value.shape} does not fit {leaf.shape}.")
    return value


def _like(side: Any, x: Array) -> Any:
    with np.errstate(over="ignore"):  # A bound beyond the range of float32 is none.
        return side.astype(jnp.finfo(x.dtype).dtype)


def _keeps_signs(side: Any) -> Any:
    return (side == 0) | (abs(side) == np.inf)
