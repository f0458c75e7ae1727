"""A job, its instances, and how far a point is from solving one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxopt_rbo as rbo


class Instance(NamedTuple):
    start: Any
    free_start: Any
    """The same point in the peer's unconstrained variables."""
    data: tuple[Any, ...]
    """`grad` is taken in the first of these."""
    lower_start: Any = None
    least: Any = None
    span: Any = None
    """What a gap to the least value is measured against."""


@dataclasses.dataclass(frozen=True)
class Problem:
    call: str
    """One of "minimize", "solve" and "minimax"."""
    fn: Any
    make: Callable[[bool, np.random.Generator], Instance]
    """The small or the large size."""
    manifold: rbo.Manifold | None = None
    point: Callable[[Any], Any] = lambda free: free
    view: Callable[[Any], Any] = lambda x: x
    """What the objective sees of a point."""
    accuracy: tuple[float, float] = 1e-4, 1e-8
    """The error to reach, in float32 and in float64."""

    def solve(self, instance: Instance, steps: Any = None, tol: Any = None) -> rbo.Solution:
        start, limits = instance.start, {"max_steps": steps, "tol": tol}
        if self.call == "minimize":
            return rbo.minimize(self.fn, start, instance.data, manifold=self.manifold, **limits)
        call = getattr(rbo, self.call)
        return call(self.fn, start, instance.lower_start, instance.data, **limits)

    def instance(self, large: bool, seed: int) -> Instance:
        """With the least value that a long run in float64 finds."""
        with jax.enable_x64(True):
            instance = jax.device_get(self.make(large, np.random.default_rng(seed)))
            least = float(self._long_run(instance, 3000 if self.call == "minimize" else 40).value)
        return instance._replace(least=least, span=self.value(instance.start, instance) - least)

    def value(self, x: Any, instance: Instance) -> float:
        """The objective in float64, with any inner problem solved."""
        instance = instance._replace(start=np.asarray(x, float), least=None, span=None)
        with jax.enable_x64(True):
            if self.call == "minimize":
                return float(self._objective(instance.start, *instance.data))
            return float(self._long_run(instance, 0).value)

    def error(self, x: Any, instance: Instance) -> float:
        return (self.value(x, instance) - instance.least) / instance.span

    @functools.cached_property
    def _objective(self) -> Callable[..., Any]:
        return jax.jit(self.fn)

    @functools.cached_property
    def _long_run(self) -> Callable[..., rbo.Solution]:
        return jax.jit(functools.partial(self.solve, tol=0.0))


def in_dtype(instance: Instance, dtype: str) -> Instance:
    """What a solver is given: the floats in this dtype, and nothing of the answer."""

    def cast(a: Any) -> np.ndarray:
        return np.asarray(a, dtype if np.asarray(a).dtype.kind == "f" else None)

    return jax.tree.map(cast, instance._replace(least=None, span=None))
