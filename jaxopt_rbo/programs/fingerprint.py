"""Telling whether two traces are the same program, in this process or in another."""

import functools
import hashlib
import os
import re
import weakref
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend import core

from jaxopt_rbo.programs.descriptions import array_bytes, identify_callback

OWN_PREFIX = "rbo_"
"""The start of the names of our compiled programs. They take all their data as arguments."""

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_LIBRARY_FOLDERS = f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}"


class Summary(NamedTuple):
    digest: str
    callbacks: tuple[Hashable, ...]
    """The Python functions that it calls as it runs, which no digest can describe."""
    rules: frozenset[str]
    """Where users' functions with custom derivatives are defined. The digest lacks those rules."""
    bodies: frozenset[str]
    """The same for the bodies of its loops, branches and checkpoints."""
    has_constants: bool
    """Whether it, or a function that a user has jitted in it, closes over arrays."""
    equations: int
    entries: int
    """Those of all its intermediate arrays."""
    diverges: bool
    """Whether lanes can take different paths through it."""


_SUMMARIES: weakref.WeakKeyDictionary[Any, Summary] = weakref.WeakKeyDictionary()


def summarise(program: Any) -> Summary:
    """Of a jaxpr, closed or not. It is cached, so that a nested `jit` costs nothing again."""
    if (known := _SUMMARIES.get(program)) is not None:
        return known
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    numbers: dict[core.Var, int] = {}
    inner: list[Summary] = []

    def text(item: Any) -> str:
        if isinstance(item, core.Var):
            return f"{numbers.setdefault(item, len(numbers))}:{_text_of(item.aval)}"
        if isinstance(item, core.Literal):
            return f"{np.asarray(item.val).tobytes().hex()}={_text_of(item.aval)}"
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            inner.append(summarise(item))
            return inner[-1].digest
        if isinstance(item, tuple | list):
            return f"({','.join(map(text, item))})"
        if isinstance(item, frozenset):
            return repr(sorted(map(repr, item)))
        return digest([item]) if isinstance(item, np.ndarray) else repr(item)

    lines = [text((jaxpr.constvars, jaxpr.invars))]
    rules, bodies, callbacks = set(), set(), []
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        lines.append(name + text((equation.invars, equation.outvars, sorted(params.items()))))
        if is_own(equation):
            # It has differentiated its objective already, so its digest covers those rules.
            inner[-1] = inner[-1]._replace(
                rules=frozenset(), bodies=frozenset(), has_constants=False
            )
        elif "callback" in params:
            callbacks.append(identify_callback(params["callback"]))
        elif name.startswith(("custom_jvp_call", "custom_vjp_call")):
            rules |= _users_sources([params["call_jaxpr"]])
        elif equation.primitive is not core.primitives.jit_p:
            bodies |= _users_sources([*params.values(), *params.get("branches", ())])
    lines.append(text(jaxpr.outvars))
    sizes = (getattr(var.aval, "size", 0) for e in jaxpr.eqns for var in e.outvars)
    _SUMMARIES[program] = summary = Summary(
        digest([_ADDRESS.sub("", "\n".join(lines)), *constants]),
        (*callbacks, *(callback for part in inner for callback in part.callbacks)),
        frozenset(rules).union(*(part.rules for part in inner)),
        frozenset(bodies).union(*(part.bodies for part in inner)),
        bool(constants) or any(part.has_constants for part in inner),
        len(jaxpr.eqns) + sum(part.equations for part in inner),
        sum(sizes) + sum(part.entries for part in inner),
        any(e.primitive.name in ("while", "cond") for e in jaxpr.eqns)
        or any(p.diverges for p in inner),
    )
    return summary


def _users_sources(params: list[Any]) -> set[str]:
    """The file and line of each user's function that was traced to one of these jaxprs."""
    jaxprs = (
        getattr(p, "jaxpr", p) for p in params if isinstance(p, core.Jaxpr | core.ClosedJaxpr)
    )
    places = {(jaxpr.debug_info.func_src_info or "").partition(" at ")[2] for jaxpr in jaxprs}
    return {place for place in places if not place.startswith(_LIBRARY_FOLDERS)}


def is_own(equation: core.JaxprEqn) -> bool:
    """Whether the equation calls one of our compiled programs."""
    is_call = equation.primitive is core.primitives.jit_p
    return is_call and equation.params["name"].startswith(OWN_PREFIX)


@functools.lru_cache(maxsize=1024)
def _text_of(aval: Any) -> str:
    return str(aval)


def digest(items: Iterable[Any]) -> str:
    """A hash of arrays by their bytes, and of all else by its text."""
    state = hashlib.sha256()
    for item in items:
        if eqx.is_array(item):
            state.update(f"{item.dtype}{item.shape}".encode() + array_bytes(item))
        else:
            state.update(repr(item).encode() + b"\0")
    return state.hexdigest()
