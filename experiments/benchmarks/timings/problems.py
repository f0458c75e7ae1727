"""Problems whose solutions are known, in a small size and a large one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_rbo as rbo
from experiments.benchmarks.parametrisations import definite, orthonormal


class Instance(NamedTuple):
    start: Any
    free_start: Any
    """The same point in the peer's unconstrained variables."""
    data: tuple[Any, ...]
    """`grad` is taken in the first of these."""
    solution: Any


def _distance(seen: Any, instance: Instance, first: Any) -> float:
    return float(
        np.linalg.norm(seen - instance.solution) / np.linalg.norm(first - instance.solution)
    )


@dataclasses.dataclass(frozen=True)
class Problem:
    job: str
    fn: Any
    make: Callable[[int, np.random.Generator], Instance]
    sizes: tuple[int, int]
    manifold: rbo.Manifold | None = None
    point: Callable[[Any], Any] = lambda free: free
    view: Callable[[Any], Any] = lambda x: x
    """What the objective sees of a point."""
    accuracy: tuple[float, float] = 1e-3, 1e-6
    """The error to reach, in float32 and in float64."""

    def error(self, x: Any, instance: Instance) -> float:
        """The distance to the solution, as a share of the start's."""
        if self.job == "infer":
            return _nats_short(*x, *instance.data)
        return _distance(self.view(x), instance, self.view(instance.start))


def _huber(r: Array) -> Array:
    return jnp.sum(r**2 / (1 + jnp.sqrt(1 + r**2)))


def regression(x: Array, target: Array, rows: Array) -> Array:
    return _huber(rows @ (x - target))


def _rows(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """A matrix of norm 1, whose columns differ threefold in scale."""
    rows = rng.normal(size=(count, size)) * np.geomspace(1, 3, size)
    return rows / np.linalg.norm(rows, 2)


def _make_regression(size: int, rng: np.random.Generator) -> Instance:
    target = rng.normal(size=size)
    return Instance(np.zeros(size), np.zeros(size), (target, _rows(4 * size, size, rng)), target)


def _smoothed_base(y: Array, rows: Array) -> Array:
    return _huber(y.size**0.5 * (rows @ y)) / y.size + y @ y / 4


def _make_bilevel(size: int, rng: np.random.Generator) -> Instance:
    """x is the slope at which the lower objective's minimum lies on the target."""
    target, rows = rng.normal(size=size) * 2 / size**0.5, _rows(size // 2, size, rng)
    solution = jax.grad(_smoothed_base)(target, rows)
    return Instance(np.zeros(size), np.zeros(size), (target, rows), solution)


BILEVEL = rbo.Bilevel(
    lambda x, y, target, rows: jnp.sum((y - target) ** 2) / 2,
    lambda x, y, target, rows: _smoothed_base(y, rows) - x @ y,
)


def saddle(x: Array, y: Array, target: Array, rows: Array) -> Array:
    return (x - target) @ y - _smoothed_base(y, rows)


def _make_saddle(size: int, rng: np.random.Generator) -> Instance:
    instance = _make_bilevel(size, rng)
    return instance._replace(solution=instance.data[0])


def logistic_density(x: Array, centre: Array, mixing: Array) -> Array:
    z = mixing @ (x - centre)
    return -jnp.sum(jax.nn.softplus(z) + jax.nn.softplus(-z))


def _make_posterior(size: int, rng: np.random.Generator) -> Instance:
    mixing = np.linalg.qr(rng.normal(size=(size, size)))[0] * np.geomspace(1, 3, size)
    return Instance(np.zeros(size), np.zeros(size), (rng.normal(size=size), mixing), np.zeros(0))


def _nats_short(mean: Any, root: Any, centre: Any, mixing: Any) -> float:
    """How far a Gaussian's ELBO is below the best, for each unknown, by quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)

    def energy(shift: Any, width: Any) -> Any:
        z = np.multiply.outer(width, nodes) + np.reshape(shift, (-1, 1))
        return 2 * np.logaddexp(z / 2, -z / 2) @ weights / weights.sum()

    widths, mixed = np.linspace(1.5, 2, 500), np.asarray(mixing @ root, float)
    least = np.min(energy(0, widths) - np.log(widths))
    mean_energy = energy(mixing @ (mean - centre), np.linalg.norm(mixed, axis=1)).mean()
    return float(mean_energy - np.linalg.slogdet(mixed)[1] / len(mean) - least)


def _nearest(
    manifold: rbo.Manifold,
    point: Callable[[Any], Any],
    shape: Callable[[int], tuple[int, int]],
    sizes: tuple[int, int],
    view: Callable[[Any], Any] = lambda x: x,
) -> Problem:
    """The point of a manifold that is nearest to a target on it, in a weighted norm."""

    def fn(x: Array, target: Array, weights: Array) -> Array:
        return jnp.sum(weights * (view(x) - target) ** 2) / 2

    def make(size: int, rng: np.random.Generator) -> Instance:
        free, shift = rng.normal(size=(2, *shape(size)))
        target, start = view(point(free)), free + 0.3 * shift
        weights = np.exp(rng.uniform(-1.5, 1.5, target.shape))
        return Instance(point(start), start, (target, weights), target)

    return Problem("minimize", fn, make, sizes, manifold, point, view)


def _unit_rows(free: Array) -> Array:
    return free / jnp.linalg.norm(free, axis=-1, keepdims=True)


def _spd(free: Array) -> Array:
    return definite(free / (2 * len(free) ** 0.5))


def _correlation(free: Array) -> Array:
    rows = _unit_rows(jnp.tril(free, -1) / (2 * len(free) ** 0.5) + jnp.eye(len(free)))
    return rows @ rows.T


def _rotation(free: Array) -> Array:
    return orthonormal(jnp.eye(len(free)) + free / (3 * len(free) ** 0.5))


def _coupling(free: Array) -> Array:
    def scale(matrix: Array, _: None) -> tuple[Array, None]:
        matrix /= matrix.sum(0)
        return matrix / matrix.sum(1, keepdims=True), None

    return jax.lax.scan(scale, jnp.exp(free / 2), length=20)[0]


def _hyperboloid(free: Array) -> Array:
    space = free / free.shape[1] ** 0.5
    return jnp.concatenate([jnp.sqrt(1 + jnp.sum(space**2, 1, keepdims=True)), space], 1)


def _ball(free: Array) -> Array:
    return _hyperboloid(free)[:, 1:] / (1 + _hyperboloid(free)[:, :1])


def _low_rank(free: Array) -> Array:
    left, right = jnp.split(free, 2)
    return left @ right.T / math.sqrt(free.shape[1])


def _projector(x: Any) -> Any:
    return x @ x.T


def _generalized(kind: Any, size: int, **options: Any) -> Problem:
    metric = np.eye(size) + 0.5 * 0.7 ** np.abs(np.subtract.outer(*[np.arange(size)] * 2))
    unmix = np.linalg.inv(np.linalg.cholesky(metric)).T

    def point(free: Array) -> Array:
        return jnp.asarray(unmix) @ orthonormal(free)

    return _nearest(kind(metric), point, _tall, (size, size), **options)


def _tall(size: int) -> tuple[int, int]:
    return size, max(size // 10, 3)


def _square(size: int) -> tuple[int, int]:
    return size, size


def _sized(sizes: tuple[int, int], make: Callable[[int], Problem]) -> Callable[[int], Problem]:
    return lambda large: make(sizes[large])


def _fixed(problem: Problem) -> Callable[[int], Problem]:
    return lambda large: problem


_TALL, _SQUARE = (14, 350), (7, 110)
_rowwise = functools.partial(_nearest, shape=_tall, sizes=(30, 600))
_definite = functools.partial(_nearest, point=_spd, shape=_square, sizes=_SQUARE)

MANIFOLDS: dict[str, Callable[[int], Problem]] = {
    "Euclidean": _fixed(_rowwise(rbo.Euclidean(), jnp.asarray)),
    "Positive": _fixed(_rowwise(rbo.Positive(), lambda free: jnp.exp(free / 3))),
    "Sphere": _fixed(_rowwise(rbo.Sphere(), _unit_rows)),
    "Simplex": _fixed(_rowwise(rbo.Simplex(), lambda free: jax.nn.softmax(free / 3))),
    "PoincareBall": _fixed(_rowwise(rbo.PoincareBall(), _ball)),
    "Lorentz": _fixed(_rowwise(rbo.Lorentz(), _hyperboloid)),
    "Stiefel": _fixed(_nearest(rbo.Stiefel(), orthonormal, _tall, _TALL)),
    "Grassmann": _fixed(_nearest(rbo.Grassmann(), orthonormal, _tall, _TALL, _projector)),
    "GeneralizedStiefel": _sized(_TALL, lambda n: _generalized(rbo.GeneralizedStiefel, n)),
    "GeneralizedGrassmann": _sized(
        _TALL, lambda n: _generalized(rbo.GeneralizedGrassmann, n, view=_projector)
    ),
    "SpecialOrthogonal": _fixed(_nearest(rbo.SpecialOrthogonal(), _rotation, _square, _SQUARE)),
    "SPD": _fixed(_definite(rbo.SPD())),
    "SPDLogEuclidean": _fixed(_definite(rbo.SPDLogEuclidean())),
    "SPDBuresWasserstein": _fixed(_definite(rbo.SPDBuresWasserstein())),
    "Correlation": _fixed(_definite(rbo.Correlation(), point=_correlation)),
    "Couplings": _fixed(_definite(rbo.Couplings(rows=1), point=_coupling)),
    "FixedRank": _sized(
        _TALL,
        lambda n: _nearest(
            rbo.FixedRank(_tall(n)[1]), _low_rank, lambda n: (2 * n, _tall(n)[1]), (n, n)
        ),
    ),
}
PROBLEMS = MANIFOLDS | {
    "regression": _fixed(Problem("minimize", regression, _make_regression, (17, 400))),
    "bilevel": _fixed(Problem("solve", BILEVEL, _make_bilevel, (14, 700))),
    "saddle": _fixed(Problem("minimax", saddle, _make_saddle, (14, 700))),
    "black box": _fixed(
        Problem("search", regression, _make_regression, (7, 70), accuracy=(1e-2, 1e-3))
    ),
    "posterior": _fixed(
        Problem("infer", logistic_density, _make_posterior, (7, 70), accuracy=(5e-3, 5e-3))
    ),
}
"""Each is a function of whether the size is the large one, since some manifolds depend on that."""
