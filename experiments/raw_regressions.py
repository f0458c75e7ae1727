"""600 small regressions in float32, whose columns and targets nobody has standardised.

The data are arguments of the two losses, so a solver compiles only two programs for all of them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

ROWS, COLUMNS = 200, 8
KINDS = ("plain", "scale2", "scale4", "scale6", "scale10", "year", "income", "collinear", "offset")
PROBLEMS = (
    *(("squares", kind) for kind in (*KINDS, "big", "tiny")),
    *(("logistic", kind) for kind in KINDS),
)
SEEDS = range(30)
TOLERANCE = 1e-3
"""A fit is right if its `loss` is within this share of the `least`."""


class Data(NamedTuple):
    matrix: np.ndarray
    targets: np.ndarray
    offset: np.ndarray
    """A constant in the objective, which costs its value some digits."""


def squares(x: Array, matrix: Array, targets: Array, offset: Array) -> Array:
    return jnp.mean((matrix @ x - targets) ** 2) + offset


def logistic(x: Array, matrix: Array, targets: Array, offset: Array) -> Array:
    scores = matrix @ x
    return jnp.mean(jnp.logaddexp(0, scores) - targets * scores) + offset


OBJECTIVES = {"squares": squares, "logistic": logistic}


def start() -> np.ndarray:
    return np.zeros(COLUMNS, np.float32)


def make(model: str, kind: str, seed: int) -> Data:
    """The arguments of `OBJECTIVES[model]`."""
    rng = np.random.default_rng(seed)
    standard = rng.normal(size=(ROWS, COLUMNS))
    standard[:, 0] = 1
    scores = standard @ rng.normal(size=COLUMNS)
    matrix, offset = standard.copy(), 0.0
    if kind.startswith("scale"):
        decades = int(kind.removeprefix("scale"))
        matrix[:, 1:] *= 10 ** rng.uniform(-decades / 2, decades / 2, COLUMNS - 1)
    elif kind == "year":
        matrix[:, 1] = 2000 + 10 * standard[:, 1]
    elif kind == "income":
        matrix[:, 1:3] = [5e4, 40] + standard[:, 1:3] * [2e4, 10]
    elif kind == "collinear":
        matrix[:, 2] = standard[:, 1] + 10 ** rng.uniform(-3, -1) * standard[:, 2]
    elif kind == "offset":
        offset = 10 ** rng.uniform(2, 6)
    if model == "squares":
        targets = scores + 0.3 * rng.normal(size=ROWS)
    else:
        targets = (rng.random(ROWS) < 1 / (1 + np.exp(-0.6 * scores))).astype(float)
    if kind == "big":
        targets = targets + 10 ** rng.uniform(2, 4)
    elif kind == "tiny":
        targets = targets * 10 ** rng.uniform(-9, -4)
    return Data(*(np.asarray(part, np.float32) for part in (matrix, targets, offset)))


def loss(model: str, data: Data, x: Array | np.ndarray) -> float:
    """The objective without its offset, in float64."""
    return _loss(model, data.matrix.astype(float) @ np.asarray(x, float), data.targets)


def least(model: str, data: Data) -> float:
    """The least `loss`, by Newton's method on standardised columns."""
    matrix, targets = data.matrix.astype(float), data.targets.astype(float)
    matrix[:, 1:] = (matrix[:, 1:] - matrix[:, 1:].mean(0)) / matrix[:, 1:].std(0)
    if model == "squares":
        return _loss(model, matrix @ np.linalg.lstsq(matrix, targets)[0], targets)
    scores = np.zeros(ROWS)
    for _ in range(20):
        chances = 1 / (1 + np.exp(-scores))
        hessian = matrix.T * (chances * (1 - chances)) @ matrix
        scores -= matrix @ np.linalg.solve(hessian, matrix.T @ (chances - targets))
    return _loss(model, scores, targets)


def _loss(model: str, scores: np.ndarray, targets: np.ndarray) -> float:
    if model == "squares":
        return float(np.mean((scores - targets) ** 2))
    return float(np.mean(np.logaddexp(0, scores) - targets * scores))
