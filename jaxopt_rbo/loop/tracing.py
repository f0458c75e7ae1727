"""Calling a user's objective: its signature, its result and its precision."""

import contextlib
import textwrap
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.linalg.dense import as_inexact, as_real
from jaxopt_rbo.loop.inputs import check_function
from jaxopt_rbo.programs.descriptions import signature_of

_AUX = " Pass has_aux=True to return a second value."
_SECOND_VALUES = {
    "upper": f"{_AUX} Only lower returns a model's next state.",
    "lower": " To return a model's next state, pass model_state=.",
}


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Line searches and certificates need exact products, unless the user has chosen otherwise."""
    chosen = jax.config.values["jax_default_matmul_precision"]
    return jax.default_matmul_precision(chosen or "highest")


def check_signature(fn: Any, name: str, leading: tuple[str, ...], extra: int) -> None:
    """Raise unless `fn` takes the `leading` arguments and `extra` more."""
    call = f"{name}({', '.join(leading)}, *args)"
    check_function(fn, name, call)
    try:
        signature_of(fn, follow_wrapped=False).bind(*[None] * (len(leading) + extra))
    except TypeError as error:
        raise TypeError(
            f"{name} is called as {call} with {extra} args, which it does not accept: {error}. "
            "Pass its data as args=(...), and options such as manifold= and solver= by keyword."
        ) from None


def call_objective(
    fn: Callable[..., Any], inputs: tuple[Any, ...], name: str, has_aux: bool = False
) -> tuple[Array, PyTree]:
    """The scalar value and the aux."""
    value, aux = _call(fn, inputs, name, has_aux)
    if not eqx.is_array_like(value):
        hint = _SECOND_VALUES.get(name, _AUX) if _is_pair(value) else ""
        raise TypeError(f"{name} must return a scalar, got {type(value).__name__}.{hint}")
    value = as_real(value, f"The result of {name}")
    if value.size != 1:
        raise ValueError(
            f"{name} must return a scalar, got shape {value.shape}. Sum or average it."
        )
    return value.reshape(()), aux


def call_residuals(
    fn: Callable[..., Any], inputs: tuple[Any, ...], name: str, has_aux: bool = False
) -> tuple[list[Array], PyTree]:
    """The residuals, as a vector for each array of them; and the aux."""
    residuals, aux = _call(fn, inputs, name, has_aux)
    leaves = jax.tree.leaves(residuals)
    if not all(map(eqx.is_array_like, leaves)) or not sum(map(jnp.size, leaves)):
        raise TypeError(
            f"{name} must return an array that is not empty, or a pytree of arrays; got "
            f"{eqx.tree_pformat(residuals)}."
        )
    return [as_inexact(leaf, f"The result of {name}").ravel() for leaf in leaves], aux


def _is_pair(output: Any) -> bool:
    return isinstance(output, tuple | list) and len(output) == 2


def _call(
    fn: Callable[..., Any], inputs: tuple[Any, ...], name: str, has_aux: bool
) -> tuple[Any, PyTree]:
    """The two outputs. An error in `fn` gets a note of what it was called with."""
    try:
        output = fn(*inputs)
    except Exception as error:
        shown = ", ".join(eqx.tree_pformat(item, width=200) for item in inputs)
        error.add_note(f"It was called as {name}({textwrap.shorten(shown, 500)}).")
        if isinstance(error, jax.errors.JAXTypeError):
            error.add_note(
                f"Write {name} with jax.numpy, and convert pandas data by .to_numpy(). If JAX "
                "cannot trace it, use rbo.ask_tell, or rbo.search outside jit and without batches."
            )
        raise
    if has_aux and not _is_pair(output):
        raise TypeError(f"With has_aux=True, {name} must return a pair (value, aux).")
    return tuple(output) if has_aux else (output, None)


def call_stateful(
    fn: Callable[..., Any], inputs: tuple[Any, ...], name: str, state: PyTree
) -> tuple[Array, PyTree]:
    """The scalar value, and the next state of a model in the form of `state`."""

    def checked(*inputs: Any) -> Any:
        output = fn(*inputs)
        if not _is_pair(output):
            raise TypeError(f"With a model_state, {name} must return a pair (value, next state).")
        return output

    value, new = call_objective(checked, inputs, name, has_aux=True)
    forms = [jax.tree.flatten(jax.tree.map(jnp.shape, tree)) for tree in (state, new)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"{name} must return a state with the structure and shapes of model_state, "
            f"{eqx.tree_pformat(state)}; got {eqx.tree_pformat(new)}."
        )
    return value, jax.tree.map(
        lambda a, old: jax.lax.stop_gradient(a).astype(old.dtype), new, state
    )


def no_gradient(subject: str, variable: str) -> ValueError:
    """For a run that would otherwise stop at its start, and call that a minimum."""
    return ValueError(
        f"{subject} has no gradient in {variable}. Check that it reads that argument, and that "
        "its data is not empty. For an accuracy or another step function, use rbo.search."
    )


def bind_keywords(fn: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    """`fn` with those keywords that it names, as optax's line searches pass them on."""
    named = {k: v for k, v in keywords.items() if k in signature_of(fn).parameters}
    return _WithKeywords(fn, named) if named else fn


class _WithKeywords(eqx.Module):
    fn: Callable[..., Any]
    keywords: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args, **self.keywords)
