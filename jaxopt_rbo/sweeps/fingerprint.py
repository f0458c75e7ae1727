"""Telling whether two traces are the same program, in this process or in another."""

import hashlib
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend import core

from jaxopt_rbo.sweeps.axes import is_key


class Summary(NamedTuple):
    digest: str
    callbacks: tuple[Any, ...]
    """The Python functions that it calls as it runs, which no digest can describe."""
    equations: int
    entries: int
    """Those of all its intermediate arrays."""
    diverges: bool
    """Whether lanes can take different paths through it."""


_SUMMARIES: weakref.WeakKeyDictionary[core.Jaxpr, Summary] = weakref.WeakKeyDictionary()


def summarise(jaxpr: core.Jaxpr) -> Summary:
    """Cached, so that a solver inside the function, whose trace is cached too, costs nothing."""
    if (known := _SUMMARIES.get(jaxpr)) is not None:
        return known
    numbers: dict[Any, int] = {}
    inner: list[Summary] = []

    def describe(item: Any) -> Iterator[Any]:
        if isinstance(item, core.Var):
            yield numbers.setdefault(item, len(numbers)), str(item.aval)
        elif isinstance(item, core.Literal):
            yield item.val if isinstance(item.val, int | float) else np.asarray(item.val)
        elif isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            body: Any = item
            inner.append(summarise(getattr(body, "jaxpr", body)))
            yield from (inner[-1].digest, *getattr(item, "consts", ()))
        elif isinstance(item, tuple | list):
            yield len(item)
            for part in item:
                yield from describe(part)
        else:
            yield item

    equations = [
        (e.primitive.name, e.invars, e.outvars, sorted(e.params.items())) for e in jaxpr.eqns
    ]
    text = digest(describe((jaxpr.constvars, jaxpr.invars, equations, jaxpr.outvars)))
    callbacks = [e.params["callback"] for e in jaxpr.eqns if "callback" in e.params]
    sizes = (getattr(var.aval, "size", 0) for e in jaxpr.eqns for var in e.outvars)
    _SUMMARIES[jaxpr] = summary = Summary(
        text,
        (*callbacks, *(callback for part in inner for callback in part.callbacks)),
        len(equations) + sum(part.equations for part in inner),
        sum(sizes) + sum(part.entries for part in inner),
        any(e.primitive.name in ("while", "cond") for e in jaxpr.eqns)
        or any(p.diverges for p in inner),
    )
    return summary


def digest(items: Iterable[Any]) -> str:
    """A hash of arrays by their bytes, and of all else by its text, less memory addresses."""
    state = hashlib.sha256()
    for item in items:
        if eqx.is_array(item):
            array = np.asarray(jax.random.key_data(item) if is_key(item) else item)
            state.update(f"{item.dtype}{item.shape}".encode() + array.tobytes())
        else:
            text = repr(sorted(map(repr, item)) if isinstance(item, frozenset) else item)
            state.update(_ADDRESS.sub("", text).encode() + b"\0")
    return state.hexdigest()


_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
