"""Whether a point is a minimum: SciPy's trust regions try to improve on it, in float64."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
from jax import Array

from experiments.benchmarks import cutest

TOLERANCES = {"float64": 1e-6, "float32": 1e-3}
DENSE_SIZE, ITERATIONS, PRODUCTS = 100, 100, 3000


class Judgement(NamedTuple):
    value: float
    best: float
    """The least value that the judge found."""
    rounding: float = 0.0
    """The change in that value which rounding its point explains."""
    start: float = 0.0
    """The value at the problem's start."""

    def is_right(self, dtype: str) -> bool:
        if not np.isfinite([self.value, self.best]).all():
            return False
        if abs(self.best) <= self._zero("float64") and abs(self.value) <= self._zero(dtype):
            return True
        return self.value - self.best <= TOLERANCES[dtype] * abs(self.best) + self.rounding

    def _zero(self, dtype: str) -> float:
        """A minimum of zero has no scale of its own, so it borrows the start's rounding error."""
        scale = float(np.finfo(dtype).eps) * abs(self.start)
        return TOLERANCES[dtype] * scale if np.isfinite(scale) else 0.0


class _Spent(Exception):
    """The judge has used all its Hessian products."""


@functools.cache
def _programs(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The value with the gradient, and a small problem's Hessian or a large one's product."""
    problem = cutest.load(name, "float64")

    def objective(x: Array) -> Array:
        return problem.objective(x, jax.numpy.ones_like(x))

    def product(x: Array, v: Array) -> Array:
        return jax.jvp(jax.grad(objective), (x,), (v,))[1]

    second = jax.hessian(objective) if problem.start.size <= DENSE_SIZE else product
    return jax.jit(jax.value_and_grad(objective)), jax.jit(second)


class _Search:
    """Remembers its best point, so that a search that breaks down still counts."""

    def __init__(self, name: str, x: np.ndarray):
        self.first, self.second = _programs(name)
        self.x, self.best, self.products = x, self.value(x), 0
        self.bounds = cutest.bounds(name, "float64") or (-np.inf, np.inf)

    def value(self, x: np.ndarray) -> float:
        return float(self.first(x)[0])

    def evaluate(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """At the nearest point within the bounds."""
        x = np.clip(x, *self.bounds)
        value, gradient = map(np.asarray, self.first(x))
        if not np.isfinite(value):
            return np.inf, np.zeros_like(x)
        if value < self.best:
            self.x, self.best = x, float(value)
        return float(value), _finite(gradient)

    def change_bounds(self) -> None:
        """Trust regions know no bounds, so L-BFGS-B tries whether others should be active."""
        options = {"ftol": 0, "gtol": 0, "maxiter": 10 * ITERATIONS}
        bounds = scipy.optimize.Bounds(*self.bounds)
        scipy.optimize.minimize(self.evaluate, self.x, jac=True, bounds=bounds, options=options)

    def descend(self, units: np.ndarray, radius: float) -> None:
        """On the unknowns that no bound holds."""
        start, slope, (low, high) = self.x, self.evaluate(self.x)[1], self.bounds
        free = ~(((start <= low) & (slope >= 0)) | ((start >= high) & (slope <= 0)))
        if not free.any():
            return
        first = (start / units)[free]

        def whole(z: np.ndarray, held: np.ndarray = start) -> np.ndarray:
            x = held.copy()
            x[free] = z * units[free]
            return x

        def evaluate(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.evaluate(whole(z))
            return value, (gradient * units)[free]

        def hessian(z: np.ndarray) -> np.ndarray:
            matrix = np.asarray(self.second(whole(z))) * np.outer(units, units)
            return _finite(matrix[np.ix_(free, free)])

        def product(z: np.ndarray, v: np.ndarray) -> np.ndarray:
            self.products += 1
            if self.products > PRODUCTS:
                raise _Spent
            return _finite(np.asarray(self.second(whole(z), whole(v, 0 * start))) * units)[free]

        method: dict[str, Any] = {"method": "trust-exact", "hess": hessian}
        if units.size > DENSE_SIZE:
            method = {"method": "trust-ncg", "hessp": product}
        options = {"gtol": 0, "maxiter": ITERATIONS}
        radii = {"initial_trust_radius": radius, "max_trust_radius": np.inf}
        # SciPy raises on overflow, and UnboundLocalError if no factorisation succeeds.
        with contextlib.suppress(_Spent, ValueError, ArithmeticError, UnboundLocalError):
            scipy.optimize.minimize(evaluate, first, jac=True, options=options | radii, **method)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, 0.0)


def judge(name: str, x: np.ndarray, dtype: str) -> Judgement:
    """Judge a point of a CUTEst problem, which a solver found in `dtype`."""
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        search = _Search(name, np.asarray(x, float))
        if not np.isfinite(value := search.best):
            return Judgement(value, np.nan)
        if cutest.bounds(name, "float64") is not None:
            search.change_bounds()
        search.descend(np.ones(x.size), 1.0)
        if x.size <= DENSE_SIZE and search.best != 0:
            # Again with a unit diagonal, since a round region misses gains in badly scaled valleys.
            diagonal = _finite(np.abs(np.diagonal(search.second(search.x))))
            search.descend(np.where(diagonal > 0, diagonal, 1) ** -0.5, abs(search.best) ** 0.5)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (16, x.size))
        nearby = np.clip(search.x * (1 + 10 * float(np.finfo(dtype).eps) * signs), *search.bounds)
        changes = np.array([search.value(point) - search.best for point in nearby])
        start = search.value(cutest.load(name, "float64").start)
        return Judgement(value, search.best, float(np.abs(_finite(changes)).max()), start)
