"""One side through one interface: compile it, find the steps that it needs, and time those."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.timings.problems import Instance, Problem, in_dtype
from experiments.benchmarks.timings.sides import Side
from experiments.report import timed

LANES = 4
SELF_STOPPING = "call", "grad"
"""Here we run with no settings: that is how we are called, and a derivative needs a verdict."""


class Timing(NamedTuple):
    seconds: float
    """If the accuracy was not reached, those of the longest try."""
    first: float
    steps: int
    """0 if the accuracy was not reached."""
    megabytes: float
    error: float = 0.0
    gradient: Any = None

    @property
    def rank(self) -> float:
        return self.seconds if self.steps else math.inf


def applies(side: Side, interface: str) -> bool:
    if interface == "update":
        return side.stepper is not None
    return interface != "grad" or side.has_derivative


class Program:
    """A side, compiled for one interface."""

    def __init__(
        self, side: Side, interface: str, problem: Problem, lanes: list[Instance], dtype: str
    ) -> None:
        self.side, self.interface, self.problem = side, interface, problem
        self.lanes = lanes if interface == "vmap" else lanes[:1]
        cast = [in_dtype(lane, dtype) for lane in self.lanes]
        given = jax.tree.map(lambda *a: np.stack(a), *cast) if interface == "vmap" else cast[0]
        self.given, self.zero = jax.device_put((given, np.zeros((), dtype)))
        self.megabytes = math.nan
        self.run, self.compiling = timed(self._loop if interface == "update" else self._whole)

    def _compile(self, fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        compiled = jax.jit(fn).lower(*args).compile()
        use: Any = compiled.memory_analysis()
        held = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        self.megabytes = held / 1e6
        return compiled

    def _whole(self) -> Callable[..., Any]:
        run = self.side.run
        if self.interface == "call":
            run(self.given, 1, None)
            return lambda steps, tol: (*run(self.given, None, None), None)

        def plain(instance: Instance, steps: Any, tol: Any) -> Any:
            return *run(instance, steps, tol), None

        def with_gradient(instance: Instance, steps: Any, tol: Any) -> Any:
            def loss(target: Any) -> Any:
                limits = (None, None) if self.side.judges else (steps, tol)
                found = run(instance._replace(data=(target, *instance.data[1:])), *limits)
                seen = self.problem.view(found[0]).ravel()
                return seen @ jnp.sin(jnp.arange(seen.size, dtype=seen.dtype)), found

            gradient, found = jax.grad(loss, has_aux=True)(instance.data[0])
            return *found, gradient

        forms = {"jit": plain, "vmap": jax.vmap(plain, (0, None, None)), "grad": with_gradient}
        compiled = self._compile(forms[self.interface], self.given, np.int32(1), self.zero)
        return lambda steps, tol: compiled(self.given, _count(steps), tol)

    def _loop(self) -> Callable[..., Any]:
        assert self.side.stepper is not None
        init, step, point = self.side.stepper
        # Strong types, as all later states have.
        first = jax.jit(
            lambda it: jax.tree.map(
                lambda a: a.astype(a.dtype) if getattr(a, "weak_type", False) else a, init(it)
            )
        )(self.given)
        data = self.given.data
        step, point = self._compile(step, first, data), jax.jit(point)

        def loop(steps: int, tol: Any) -> Any:
            carry = first
            for _ in range(steps):
                carry = step(carry, data)
            return point(carry), None, None

        return loop

    def _error(self, x: Any) -> float:
        x = jax.device_get(x)
        if self.interface != "vmap":
            return self.problem.error(x, self.lanes[0])
        lanes = (jax.tree.map(lambda a, k=k: a[k], x) for k in range(LANES))
        return float(np.max(list(map(self.problem.error, lanes, self.lanes, strict=True))))

    def _least_steps(self, accuracy: float, patience: float) -> tuple[int, float]:
        """To within about 6%; or 0, and the seconds of the run at which patience ran out."""
        low, high = 0, 1
        while True:
            (x, _, _), seconds = timed(functools.partial(self.run, high, self.zero))
            if (error := self._error(x)) <= accuracy:
                break
            if (seconds > patience and high > 4) or high > 20_000:
                return 0, seconds
            low, high = high, high * (4 if error > accuracy**0.3 else 2)
        while high - low > max(1, high // 16):
            middle = (low + high) // 2
            reached = self._error(self.run(middle, self.zero)[0]) <= accuracy
            low, high = (low, middle) if reached else (middle, high)
        return high, seconds

    def time(self, accuracy: float, patience: float = 1.0) -> Timing:
        """No further steps are tried after a run of `patience` seconds."""
        steps, seconds = (
            (1, 0.0)
            if self.interface in SELF_STOPPING and self.side.judges
            else self._least_steps(accuracy, patience)
        )
        missed = Timing(seconds, self.compiling, 0, self.megabytes)
        if not steps:
            return missed
        run = functools.partial(self.run, steps, self.zero)
        (x, _, gradient), seconds = timed(run)
        error = self._error(x)
        if not (error <= accuracy and (gradient is None or np.isfinite(gradient).all())):
            return missed._replace(seconds=seconds)
        repeats = int(np.clip(0.2 / seconds, 1, 30))
        seconds = min(seconds, *(timed(run)[1] for _ in range(repeats)))
        return Timing(seconds, self.compiling + seconds, steps, self.megabytes, error, gradient)


@functools.cache
def _count(steps: int) -> Any:
    return jax.device_put(np.int32(steps))
