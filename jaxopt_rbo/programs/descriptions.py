"""Hashable descriptions of Python code that is not traced at each call, such as an optax rule."""

import annotationlib
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

_LIBRARIES = {"equinox", "flax", "jax", "jaxlib", "jaxopt_rbo", "numpy", "optax", "scipy"}
_PURE_MODULES = {
    "builtins",
    "collections",
    "dataclasses",
    "functools",
    "math",
    "operator",
    "typing",
}
_IMPURE_NAMES = {"eval", "getattr", "globals", "load", "loadtxt", "open", "vars"}
_CONTAINERS = tuple | list | set | dict | frozendict
_LARGEST_SETTING = 1024
"""An array of more entries than this is data, which a description must not hold."""

signature_of = functools.partial(
    inspect.signature, annotation_format=annotationlib.Format.FORWARDREF
)
"""`inspect.signature`, which would otherwise evaluate annotations whose names may not exist."""


class OpaqueError(Exception):
    """The object has no description, so only tracing can tell what it does."""


class Identified:
    """An object that brings its own description, or None if it is opaque."""

    key: Hashable


def describe(item: Any) -> Hashable:
    """Equal for two objects only if they behave alike now.

    A function is described by its code and by all that it can read: its closure, its defaults and
    its globals. The globals of JAX, optax and the like are taken never to change.
    """
    return _describe(item, {})


def _describe(item: Any, seen: dict[int, tuple[int, Any]]) -> Hashable:
    if item is None or isinstance(item, bool | int | str | bytes):
        return type(item).__name__, item
    if isinstance(item, float | complex | np.generic):
        return type(item).__name__, repr(item)
    if isinstance(item, Identified):
        if item.key is None:
            raise OpaqueError
        return item.key
    if eqx.is_array(item):
        if isinstance(item, jax.core.Tracer) or item.size > _LARGEST_SETTING:
            raise OpaqueError
        return item.dtype, item.shape, getattr(item, "weak_type", False), array_bytes(item)
    if _is_fixed(item):
        return item
    if id(item) in seen:
        return "seen", seen[id(item)][0]
    seen[id(item)] = len(seen), item  # Held, so that no other object takes its id.
    label, parts = _parts(item)
    return label, *(_describe(part, seen) for part in parts)


def _parts(item: Any, strict: bool = True) -> tuple[Hashable, list[Any]]:
    if isinstance(item, types.FunctionType):
        cells = [value for cell in item.__closure__ or () for value in _contents(cell)]
        read = [] if _is_library_code(item) else list(_globals_of(item))
        if strict and not _is_library_code(item) and _may_look_outside(item, [*cells, *read]):
            raise OpaqueError
        return item.__code__, [*cells, item.__defaults__, item.__kwdefaults__, *read]
    if isinstance(item, type):
        own = [vars(base) for base in item.__mro__ if not _is_library(base.__module__)]
        return item, [value for names in own for value in _class_members(names)]
    if isinstance(item, types.ModuleType):
        return item, []  # `_globals_of` adds the attributes that a function names.
    if isinstance(item, types.MethodType):
        return "method", [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return "partial", [item.func, item.args, item.keywords]
    if isinstance(item, tuple | list | set | frozenset):
        return "items", [type(item), *item]
    if isinstance(item, dict | frozendict):
        return "entries", [type(item), *item.keys(), *item.values()]
    if dataclasses.is_dataclass(item):
        return "fields", [type(item), *_fields(item), getattr(item, "__dict__", None)]
    if type(item).__hash__ not in (None, object.__hash__) and _is_library(type(item).__module__):
        return item, []
    if not hasattr(item, "__dict__") or getattr(item, "__slots__", None):
        raise OpaqueError
    return "instance", [type(item), vars(item)]


def _may_look_outside(fn: types.FunctionType, read: list[Any]) -> bool:
    """Whether a function may read what it does not name, such as a file or the environment."""

    def is_impure(value: Any) -> bool:
        is_module = isinstance(value, types.ModuleType)
        module = value.__name__ if is_module else getattr(value, "__module__", None)
        package = str(module).partition(".")[0]
        return package in sys.stdlib_module_names and package not in _PURE_MODULES

    return not _IMPURE_NAMES.isdisjoint(_names_in(fn.__code__)) or any(map(is_impure, read))


def _fields(item: Any) -> list[Any]:
    return [getattr(item, field.name, None) for field in dataclasses.fields(item)]


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable was never assigned.
        return []


def _globals_of(fn: types.FunctionType) -> Iterator[Any]:
    """The globals that a function names, and the attributes that it may read of users' modules."""
    names = list(dict.fromkeys(_names_in(fn.__code__)))
    spaces, modules = [fn.__globals__], set()
    values = [value for cell in fn.__closure__ or () for value in _contents(cell)]
    while spaces:
        space = spaces.pop()
        found = [space[name] for name in names if name in space]
        yield from found
        for value in (*found, *values):
            is_new = isinstance(value, types.ModuleType) and value not in modules
            if is_new and not _is_library(value.__name__):
                modules.add(value)
                spaces.append(vars(value))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _class_members(names: Any) -> Iterator[Any]:
    for name, value in names.items():
        if name == "_abc_impl" or (name.startswith("__") and name != "__call__"):
            continue
        if isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif not inspect.isdatadescriptor(value):
            yield value


def _is_library(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_library_code(fn: types.FunctionType) -> bool:
    return _is_library(fn.__globals__.get("__name__"))


def _is_fixed(item: Any) -> bool:
    """Whether this is a library's module, or a class or function that one defines."""
    if isinstance(item, types.ModuleType):
        return _is_library(item.__name__)
    module, name = getattr(item, "__module__", None), getattr(item, "__name__", "")
    if isinstance(item, np.ufunc | jax.numpy.ufunc):
        return isinstance(item, np.ufunc) or vars(jax.numpy).get(name) is item
    if not (callable(item) and name and _is_library(module)):
        return False
    return isinstance(item, type) or getattr(sys.modules.get(module or ""), name, None) is item


def callables_reached(item: Any) -> Iterator[Any]:
    """All that an object may call, but for installed packages' globals."""
    seen, waiting = {}, [item]
    while waiting:
        item = waiting.pop()
        is_long = isinstance(item, _CONTAINERS) and len(item) > _LARGEST_SETTING
        if id(item) in seen or is_long or eqx.is_array_like(item) or _is_fixed(item):
            continue
        if isinstance(item, Identified | jax.stages.Wrapped):
            continue  # A trace reads nothing more, and a jitted function keeps JAX's behaviour.
        seen[id(item)] = item
        if callable(item) and not isinstance(item, type):
            yield item
        if isinstance(item, types.FunctionType) and is_installed(item):
            waiting += [value for cell in item.__closure__ or () for value in _contents(cell)]
            continue
        with contextlib.suppress(OpaqueError):
            waiting += _parts(item, strict=False)[1]


def is_installed(fn: types.FunctionType) -> bool:
    return any(folder in fn.__code__.co_filename for folder in ("site-packages", "dist-packages"))


def array_bytes(array: Any) -> bytes:
    return np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def identify_callback(item: Any) -> Hashable:
    """Equal for two callbacks only if calling one is calling the other, now and later.

    JAX wraps a callback anew at each trace, and a lambda inside an objective is a new object too.
    """
    if isinstance(item, types.FunctionType):
        cells: Any = item.__closure__ or ()
        if _is_library_code(item):  # A wrapper keeps its static arguments in a new dictionary.
            values = (value for cell in cells for value in _contents(cell))
            cells = [tuple(v.items()) if type(v) is dict else v for v in values]
        parts = *cells, item.__defaults__, *(item.__kwdefaults__ or {}).values()
        return item.__code__, _Same(item.__globals__), *map(identify_callback, parts)
    if type(item) is tuple:
        return tuple(map(identify_callback, item))
    if isinstance(item, functools.partial):
        return identify_callback((item.func, item.args, *item.keywords.items()))
    if dataclasses.is_dataclass(item) and _is_library(type(item).__module__):
        return identify_callback(tuple(_fields(item)))
    try:
        hash(item)
    except TypeError:
        return _Same(item)
    return item


class _Same:
    """Compares by identity, and keeps the object alive."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.item is other.item
