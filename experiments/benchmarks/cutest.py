"""CUTEst's problems (Gould, Orban and Toint) with no constraints or only bounds, from sif2jax."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_PACKAGE = "sif2jax.cutest._unconstrained_minimisation"
_BOUNDED = "sif2jax.cutest._bounded_minimisation"
_EQUATIONS = "sif2jax.cutest._nonlinear_equations"
# Slow to evaluate or to compile. The last two are in no set, but take seconds to say their size.
_SLOW = ("ba_l1", "diamon", "dmn", "powellsg", "spmsrtls")
_NOT_IMPLEMENTED = ("CHWIRUT1", "CHWIRUT2")


class Problem(NamedTuple):
    objective: Callable[[Array, Array], Array]
    """Takes the unknowns and their units, so that new units need no compiling."""
    start: np.ndarray


class _Catalogue(NamedTuple):
    problems: dict[str, Any]
    listed: list[str]
    """Those that sif2jax lists, having checked them against the Fortran originals."""


@contextlib.contextmanager
def _importing(dtype: str) -> Iterator[None]:
    """For importing problems afresh, since some modules make arrays as they load."""
    if (spec := importlib.util.find_spec("sif2jax")) is None or spec.origin is None:
        raise ModuleNotFoundError("This benchmark needs sif2jax, from the benchmarks extra.")
    root = Path(spec.origin).parent
    # Empty parents: the real ones import every constrained problem, and switch on x64.
    for name, path in ("sif2jax", root), ("sif2jax.cutest", root / "cutest"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    try:
        with jax.enable_x64(dtype == "float64"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "sif2jax"]:
            del sys.modules[name]


@functools.cache
def _bounded(dtype: str) -> dict[str, Any]:
    """Those that sif2jax lists under bounded minimisation."""
    with _importing(dtype):
        listed = importlib.import_module(_BOUNDED).bounded_minimisation_problems
    return {each.name: each for each in listed}


@functools.cache
def _catalogue(dtype: str) -> _Catalogue:
    with _importing(dtype):
        package = importlib.import_module(_PACKAGE)
        listed = {each.name: each for each in package.unconstrained_minimisation_problems}
        problems: dict[str, Any] = {}
        for found in pkgutil.iter_modules(package.__path__):
            if not found.ispkg and not found.name.startswith(("_", *_SLOW)):
                problems |= _defined_in(importlib.import_module(f"{_PACKAGE}.{found.name}"))
    problems |= {name: each for name, each in listed.items() if not name.lower().startswith(_SLOW)}
    return _Catalogue(problems, sorted(listed.keys() & problems.keys()))


def _defined_in(module: types.ModuleType) -> dict[str, Any]:
    problems: list[Any] = [
        kind()
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if name.isupper() and kind.__module__ == module.__name__ and not inspect.isabstract(kind)
    ]
    return {problem.name: problem for problem in problems}


def _problem(name: str, dtype: str) -> Any:
    problems = _catalogue(dtype).problems
    return problems[name] if name in problems else _bounded(dtype)[name]


@functools.cache
def size(name: str) -> int:
    problem = _problem(name, "float64")
    with jax.enable_x64(True):
        return jax.eval_shape(lambda: problem.y0).size


def small_bounded() -> list[str]:
    """All with bounds and up to 100 unknowns."""
    return [name for name in sorted(_bounded("float64")) if size(name) <= 100]


def large_bounded() -> list[str]:
    """The families with bounds and 101 to 10,000 unknowns, by their first member."""
    families: dict[str, str] = {}
    for name in sorted(_bounded("float64")):
        if 100 < size(name) <= 10_000:
            families.setdefault(name[:4], name)
    return list(families.values())


@functools.cache
def bounds(name: str, dtype: str) -> tuple[np.ndarray, np.ndarray] | None:
    if name in _catalogue(dtype).problems:
        return None
    problem = _problem(name, dtype)
    with jax.enable_x64(dtype == "float64"):
        low, high = (np.asarray(side, dtype) for side in problem.bounds)
    return low, high


def small() -> list[str]:
    """All with up to 100 unknowns."""
    names = sorted(_catalogue("float64").problems.keys() - _NOT_IMPLEMENTED)
    return [name for name in names if size(name) <= 100]


def large() -> list[str]:
    """The first 30 listed families with 1,000 to 10,000 unknowns, by their first member."""
    families: dict[str, str] = {}
    for name in _catalogue("float64").listed:
        if 1000 <= size(name) <= 10_000:
            families.setdefault(name[:4], name)
    return list(families.values())[:30]


@functools.cache
def load(name: str, dtype: str) -> Problem:
    """A problem to be evaluated with x64 on for float64, and off for float32."""
    problem = _problem(name, dtype)
    with jax.enable_x64(dtype == "float64"):
        start, args = np.asarray(problem.y0, dtype), problem.args
    if (sides := bounds(name, dtype)) is not None:
        start = np.clip(start, *sides)

    def objective(x: Array, units: Array) -> Array:
        return jnp.asarray(problem.objective(x * units, args), dtype).reshape(())

    return Problem(objective, start)


def regression(name: str, dtype: str) -> tuple[Callable[[Array], Array], list[np.ndarray]]:
    """The residuals of a system of equations, and all its starts. Set x64 as for `load`."""
    with _importing(dtype):
        package = sys.modules[_EQUATIONS] = types.ModuleType(_EQUATIONS)
        package.__path__ = [f"{sys.modules['sif2jax.cutest'].__path__[0]}/_nonlinear_equations"]
        kind = getattr(importlib.import_module(f"{_EQUATIONS}.{name.lower()}"), name)
        problem = kind()
        starts = [np.asarray(kind(y0_iD=k).y0, dtype) for k in sorted(problem.provided_y0s)]
    return lambda x: jnp.asarray(problem.constraint(x)[0], dtype), starts
