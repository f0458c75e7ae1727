"""Calling a user's objective: its signature, its result and its precision."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import as_real


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Line searches and certificates need exact products, unless the user has chosen otherwise."""
    chosen = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(chosen or "highest")


def check_signature(fn: Any, name: str, leading: tuple[str, ...], extra: int) -> None:
    """Raise unless `fn` takes the `leading` arguments and `extra` more."""
    call = f"{name}({', '.join(leading)}, *args)"
    if not callable(fn):
        raise TypeError(f"{name} must be a function, called as {call}; got {fn!r}.")
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*[None] * (len(leading) + extra))
    except TypeError as error:
        raise TypeError(
            f"{name} is called as {call} with {extra} args, which it does not accept: {error}."
        ) from None


def check_output(output: Any, name: str, has_aux: bool) -> tuple[Array, PyTree]:
    """The scalar value and the aux."""
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux and not is_pair:
        raise TypeError(f"With has_aux=True, {name} must return a pair (value, aux).")
    value, aux = output if has_aux else (output, None)
    if not eqx.is_array_like(value):
        hint = " Pass has_aux=True to return a second value." if is_pair and name != "lower" else ""
        raise TypeError(f"{name} must return a scalar, got {type(value).__name__}.{hint}")
    value = as_real(value, f"The result of {name}")
    if value.size != 1:
        raise ValueError(
            f"{name} must return a scalar, got shape {value.shape}. Sum or average it."
        )
    return value.reshape(()), aux


def bind_keywords(fn: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    """`fn` with those keywords that it names, as optax's line searches pass them on."""
    named = {k: v for k, v in keywords.items() if k in inspect.signature(fn).parameters}
    return _WithKeywords(fn, named) if named else fn


class _WithKeywords(eqx.Module):
    fn: Callable[..., Any]
    keywords: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args, **self.keywords)
