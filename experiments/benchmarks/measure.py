"""Ways to take a measurement."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from experiments.report import timed


def fastest(run: Callable[[], object], repeats: int = 5) -> float:
    """The seconds of the fastest of several runs."""
    return min(timed(run)[1] for _ in range(repeats))


def in_new_process[Result](fn: Callable[..., Result], *args: Any) -> Result:
    """Call `fn` where nothing has been compiled or allocated yet."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()
