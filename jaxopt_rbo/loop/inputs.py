"""Checks and conversions for what users pass to a run."""

import operator
import reprlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg.keys import as_key
from jaxopt_rbo.manifolds.layout import as_point, is_number_list

MAX_COUNT = 2**30


def as_args(args: PyTree) -> tuple[Any, ...]:
    """The objective's extra arguments as a tuple.

    Floats and lists of numbers become arrays. Integers, strings, other objects and Equinox modules'
    settings stay as they are, for use as shapes and flags.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, eqx.Module):
            return jax.tree.map(lambda a: as_data(a, "args"), leaf)
        return jnp.asarray(leaf) if isinstance(leaf, float) else as_data(leaf, "args")

    def is_leaf(node: Any) -> bool:
        return isinstance(node, eqx.Module) or is_number_list(node)

    return tuple(jax.tree.map(convert, item, is_leaf=is_leaf) for item in as_tuple(args))


def as_tuple(args: PyTree) -> tuple[Any, ...]:
    """The extra arguments, unconverted. One may come without a tuple around it."""
    return tuple(args) if type(args) in (tuple, list) else (args,)


def as_data(leaf: Any, name: str) -> Any:
    """A NumPy array or a list of numbers in JAX's dtype, and anything else as it is."""
    if not (isinstance(leaf, np.ndarray | np.generic) or is_number_list(leaf)):
        return leaf
    given = np.asarray(leaf)
    if given.dtype.kind in "OSUmM":
        raise TypeError(f"{name} holds an array of dtype {given.dtype}. Convert it to numbers.")
    # JAX's own conversion is cached by identity, and would miss a change made in place.
    array = given.astype(jax.dtypes.canonicalize_dtype(given.dtype), copy=False)
    if given.dtype.kind in "iu" and array is not given and (wrong := given[array != given]).size:
        raise OverflowError(
            f"{name} holds the integer {wrong[0]}, which overflows {array.dtype}. Subtract an "
            'offset from it, or call jax.config.update("jax_enable_x64", True).'
        )
    return array


def as_params(params: PyTree, name: str) -> PyTree:
    """The point of an optax loop."""
    require_floats(params, name)
    return as_point(params, name)


def require_floats(params: PyTree, name: str) -> None:
    """Refuse what `as_point` would convert but `optax.apply_updates` would not."""

    def is_leaf(node: Any) -> bool:
        return isinstance(node, eqx.Module) or is_number_list(node)

    for leaf in jax.tree.leaves(params, is_leaf=is_leaf):
        is_integer = eqx.is_array_like(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
        if is_integer or is_number_list(leaf):
            raise TypeError(
                f"{name} must hold float arrays: optax.apply_updates would round the steps of "
                "integers, and cannot add an array to a list. Use jnp.asarray(value, float)."
            )


def as_setting(value: ArrayLike, name: str, *, zero_allowed: bool = False) -> Array:
    """A positive scalar that JAX will trace, so that a new one neither compiles nor stops vmap."""
    if callable(value) or isinstance(value, str) or np.ndim(value):
        raise TypeError(f"{name} must be one number, got {value!r}. To try several, use jax.vmap.")
    if not isinstance(value, jax.core.Tracer):
        number = float(value)  # type: ignore[arg-type]
        if not (0 < number < np.inf or (zero_allowed and number == 0)):
            bound = "at least 0" if zero_allowed else "positive"
            raise ValueError(f"{name} must be finite and {bound}, got {value}.")
        return _constant(number, jnp.result_type(float))
    return jnp.asarray(value, dtype=float)


def as_count(value: Any, name: str, *, least: int = 0) -> Array:
    """A number of steps as an int32 array. A whole float such as 1e4 counts."""
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, jnp.int32)
    try:
        count = operator.index(int(value) if float(value).is_integer() else value)
    except TypeError, ValueError:
        raise TypeError(f"{name} must be a whole number, got {value!r}.") from None
    if not least <= count <= MAX_COUNT:
        raise ValueError(f"{name} must be between {least} and {MAX_COUNT}, got {value}.")
    return _constant(count, np.dtype(np.int32))


def _constant(value: float, dtype: np.dtype) -> Any:
    """A NumPy scalar. Donating a solver cannot delete one, and `nnx.Optimizer` accepts it."""
    return dtype.type(value)


def as_draws(key: Any, n: Any) -> tuple[Array, tuple[int, ...]]:
    """The key and the leading shape for `sample(key, n)`."""
    key = as_key(key, required=True)
    return key, () if n is None else (int(as_count(n, "n")),)


def as_length(count: Any, wanted: bool, option: str, name: str = "max_steps") -> int | None:
    """A count as a shape, for an option that needs one."""
    if wanted and isinstance(count, jax.core.Tracer):
        raise TypeError(f"With {option}=True, {name} sets a shape, so it cannot be traced.")
    return int(count) if wanted else None


def check_function(fn: Any, name: str, usage: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function, as in {usage}; got {reprlib.repr(fn)}.")


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
