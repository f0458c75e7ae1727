"""Progress bars, driven from inside a compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_rbo.extras import import_extra
from jaxopt_rbo.linalg.branching import greatest_of_lanes
from jaxopt_rbo.loop.solution import Report

_OPEN: list[Any] = []
"""The bar of the run in progress."""


def open_bar(total: int, unit: str, done: int = 0) -> Any:
    tqdm = import_extra("tqdm.auto", "progress").tqdm
    return tqdm(total=total, unit=unit, initial=int(done), smoothing=0.1)


def announce(old: Report | None, new: Report, total: Array) -> None:
    """Tell the host about eight times for each doubling of the steps; with no `old`, of the end."""
    import_extra("tqdm.auto", "progress")
    facts = new.steps, total, -jnp.where(jnp.isnan(new.value), jnp.inf, new.value)
    steps, total, negated = map(greatest_of_lanes, jax.lax.stop_gradient(facts))
    show = functools.partial(jax.debug.callback, _show, steps, total, old is not None, -negated)
    if old is None:
        return show()
    stride = jnp.minimum(1 << jnp.maximum(28 - jax.lax.clz(steps), 0), total // 100 + 1)
    return jax.lax.cond(
        (steps > greatest_of_lanes(old.steps)) & (steps % stride == 0), show, lambda: None
    )


def _show(steps: np.ndarray, total: np.ndarray, running: np.ndarray, value: np.ndarray) -> None:
    if not _OPEN or steps < _OPEN[0].n:
        _OPEN[:] = [open_bar(int(total), "step")]
    bar = _OPEN[0]
    bar.set_postfix(value=f"{float(value):.6g}", refresh=False)
    bar.update(max(int(steps), 0) - bar.n)
    if not running:
        _OPEN.clear()
        bar.close()
