"""A way to solve a problem, whether ours or a peer's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.benchmarks.timings.problems import Instance


class Stepper(NamedTuple):
    init: Callable[[Instance], Any]
    step: Callable[[Any, tuple[Any, ...]], Any]
    point: Callable[[Any], Any]


class Side(NamedTuple):
    name: str
    run: Callable[[Instance, Any, Any], tuple[Any, Any]] | None
    """From the steps and a tolerance to the point, and to the gradient norm if it has one."""
    stepper: Stepper | None = None
    has_derivative: bool = False
    accuracy: float | None = None
    """In place of the problem's, for a method whose noise or bias fades only slowly."""
