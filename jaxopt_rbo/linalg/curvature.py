"""The one curvature model: an approximate inverse Hessian, built from products.

It is dense while that is cheap, and a diagonal beyond. Either way the Hessian is equilibrated
first, so that the units of each unknown drop out. Where products are dear, each large leaf also
gets a `Kronecker` model within those units.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jaxopt_rbo.linalg import kronecker
from jaxopt_rbo.linalg.branching import cond, fori_loop, scan, when, while_loop
from jaxopt_rbo.linalg.cg import Operator
from jaxopt_rbo.linalg.costs import FREE, Cost
from jaxopt_rbo.linalg.dense import divide, dot, eye_like, matmul, noise, norm, solve_lower, sym
from jaxopt_rbo.linalg.kronecker import Kronecker

DENSE_LIMIT = 128
"""The most unknowns for which a dense model is built without first trying CG."""

_BATCH = 64
_PROBES, _ROUNDS = 6, 12
_BALANCED = 30.0
"""Rows whose norms lie within this factor of each other need no scaling."""
_FEW_HELD = 0.1
_WEAK = 16
"""An eigenvalue below this many times the products' error is as good as zero."""


class Hessian(NamedTuple):
    """Products with a symmetric operator on the range of `project`."""

    product: Callable[[Array], tuple[Array, PyTree]]
    """The product, not yet projected, and the calls that it took."""
    project: Operator
    no_calls: PyTree
    error: ArrayLike
    """The relative error of a product."""
    batches: bool = True
    """Whether several products are quicker together."""
    held: Array | None = None
    """Coordinates that `project` zeroes now. They may come free, so a model needs their units."""

    @classmethod
    def of(
        cls, operator: Operator, project: Operator, dtype: DTypeLike, held: Array | None = None
    ) -> Hessian:
        """For exact products, each of which is one call."""
        eps = float(jnp.finfo(dtype).eps)
        return cls(lambda m: (operator(m), jnp.int32(1)), project, jnp.int32(0), eps, True, held)

    def released(self) -> Hessian:
        """On the held coordinates too. An infinite curvature at a bound counts as 0."""
        if (held := self.held) is None:
            return self

        def project(m: Array) -> Array:
            return jnp.where(held, jnp.where(jnp.isfinite(m), m, 0), self.project(m))

        return self._replace(project=project, held=None)

    def times(self, rows: Array) -> tuple[Array, PyTree]:
        """The projected product with each row, and the calls of all."""

        def one(row: Array) -> tuple[Array, PyTree]:
            product, calls = self.product(self.project(row))
            return self.project(product), calls

        # Equal batches bound the memory and leave no remainder to compile a second time.
        count, groups = len(rows), -(-len(rows) // _BATCH)
        if not self.batches:
            products, calls = jax.lax.map(one, rows)
        elif groups == 1:
            products, calls = jax.vmap(one)(rows)
        else:
            padded = jnp.pad(rows, ((0, -count % groups), (0, 0)))
            products, calls = jax.lax.map(jax.vmap(one), padded.reshape(groups, -1, rows.shape[1]))
        total = jax.tree.map(lambda column: column.sum(dtype=jnp.int32), calls)
        return products.reshape(-1, rows.shape[1])[:count], total

    def matrix(self, size: int, dtype: DTypeLike) -> tuple[Array, PyTree]:
        """The whole matrix, given a like curvature on the null space of `project`."""
        identity = jnp.eye(size, dtype=dtype)
        rows, calls = self.released().times(identity)
        own = jnp.abs(jnp.diagonal(rows))
        if self.held is not None:
            rows = jnp.where(self.held[:, None] | self.held[None], 0, rows)
        projection = jax.vmap(self.project)(identity)
        share, diagonal = jnp.diagonal(projection), jnp.abs(jnp.diagonal(rows))
        largest = jnp.where(jnp.any(diagonal > 0), diagonal.max(), 1)
        weights = jnp.where(share > 0.01, divide(diagonal, share), largest)
        if self.held is not None:
            weights = jnp.where(self.held & (own > 0), own, weights)
        normal = identity - projection
        padding = jax.vmap(lambda row: row - self.project(row))(normal * weights[None])
        rows += padding
        # Of two estimates of an entry that disagree, the larger is the error of its product.
        bound = 2 * jnp.minimum(jnp.abs(rows), jnp.abs(rows.T))
        return jnp.clip(sym(rows), -bound, bound), calls


class Curvature(NamedTuple):
    """The inverse Hessian as `W^T W`, or `W K W`. It is the identity until it has been built."""

    factor: Array
    """W: a matrix, or a diagonal."""
    built: Array
    leaves: tuple[Kronecker, ...] = ()
    """K, beside a diagonal."""

    @classmethod
    def identity(
        cls,
        shapes: Sequence[tuple[int, ...]],
        dtype: DTypeLike,
        dense_limit: int = DENSE_LIMIT,
        cost: Cost = FREE,
    ) -> Curvature:
        """For a point with leaves of these shapes, and an objective of this cost."""
        size, no = sum(map(math.prod, shapes)), jnp.bool_(False)
        if size <= dense_limit:
            return cls(jnp.eye(size, dtype=dtype), no)
        return cls(jnp.ones(size, dtype), no, kronecker.identities(shapes, cost, dtype))

    @property
    def is_dense(self) -> bool:
        return self.factor.ndim == 2

    def price(self, cost: Cost) -> int:
        """About how many gradients take as long as a build, whose products run in batches."""
        if self.is_dense:
            return math.ceil(cost.of(len(self.factor)) / cost.of())
        products = (1 + self._groups) * cost.of(_PROBES)
        return math.ceil((products + sum(leaf.arithmetic for leaf in self.leaves)) / cost.of())

    @property
    def _groups(self) -> int:
        return max(1, *(math.ceil(leaf.products / _PROBES) for leaf in self.leaves))

    def apply(self, r: Array) -> Array:
        if not self.is_dense:
            return self.factor * self._within_units(self.factor * r)
        return cond(self.built, lambda: matmul(matmul(self.factor, r), self.factor), lambda: r)

    def length(self, r: Array) -> Array:
        """The root of `<r, apply(r)>`, for a model that is not dense."""
        r = self.factor * r
        return jnp.sqrt(dot(r, self._within_units(r))) if self.leaves else norm(r)

    def _within_units(self, r: Array) -> Array:
        for leaf in self.leaves:
            r = leaf.apply(r)
        return r

    def units(self) -> Array:
        """For each unknown, a move that changes the value about as much as any other's does."""
        if not self.is_dense:
            return self.factor
        ones = jnp.ones_like(self.factor[0])
        return cond(self.built, lambda: jnp.abs(self.factor).max(0), lambda: ones)

    def rebuilt(self, hessian: Hessian) -> tuple[Curvature, PyTree]:
        """The model at what should be a minimum, and the calls made.

        A dense Hessian with negative curvature leaves the identity, so that CG meets that as it is.
        """
        model, _, calls = self.rebuilt_with_shift(hessian, None)
        return model, calls

    def rebuilt_with_shift(
        self, hessian: Hessian, shift: Array | None
    ) -> tuple[Curvature, Array, PyTree]:
        """The same for `H + shift / units^2`; and those units, which equilibrate H."""
        if self.is_dense:
            matrix, calls = hessian.matrix(len(self.factor), self.factor.dtype)
            diagonal = jnp.abs(jnp.diagonal(matrix))
            diagonal = jnp.where(diagonal > 0, diagonal, diagonal.mean())
            units = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 1)
            matrix = matrix if shift is None else matrix + jnp.diag(shift * diagonal)
            model = Curvature(inverse_factor(matrix), self.built)
        else:
            model, _, calls = self.equilibrated(hessian)
            units = jnp.where(jnp.isfinite(model.factor), model.factor, 1)
        usable = jnp.all(jnp.isfinite(model.factor))
        factor = jnp.where(usable, model.factor, self.factor)
        return Curvature(factor, usable | (not self.is_dense), model.leaves), units, calls

    def equilibrated(
        self, hessian: Hessian, fits: Array | None = None
    ) -> tuple[Curvature, Array, PyTree]:
        """The next model that is not dense, the Hessian's rows of zeros, and the calls made.

        Where `fits` is false, it is only a diagonal.
        """
        if hessian.held is not None:
            # The bases are for all coordinates, and say little about a face that holds many.
            is_wide = hessian.held.mean(dtype=self.factor.dtype) < _FEW_HELD
            hessian, fits = hessian.released(), is_wide if fits is None else fits & is_wide
        units, flat, calls, last = _equilibrate(
            hessian, self.factor, _BALANCED, _ROUNDS, self.leaves
        )

        def group(calls: PyTree, seed: Array) -> tuple[PyTree, Array]:
            products, more = hessian.times(_probes(units, seed))
            return jax.tree.map(jnp.add, calls, more), units[None] * products

        def fit(carry: PyTree) -> PyTree:
            calls, more = scan(group, carry[1], _ROUNDS + 1 + jnp.arange(self._groups))
            sample = jnp.concatenate([last, jax.lax.collapse(more[:-1], 0, 2)])
            fitted = (
                leaf.fitted(sample[: max(leaf.products, _PROBES)], more[-1]) for leaf in self.leaves
            )
            return tuple(fitted), calls

        leaves = tuple(leaf.forgotten() for leaf in self.leaves)
        if leaves:
            leaves, calls = (
                fit((leaves, calls)) if fits is None else when(fits, fit, (leaves, calls))
            )
        return Curvature(units, jnp.bool_(True), leaves), flat, calls


class Factorisation(NamedTuple):
    factor: Array
    """W, with `W^T W` the inverse of the Hessian whose eigenvalues are made positive."""
    units: Array
    """The diagonal that equilibrates the Hessian."""
    spectrum: Array
    """The equilibrated curvature along each row of W, beside the greatest; all 1 if definite."""
    weak: Array
    """The rows of W along which the curvature is lost in the error of the products."""


def inverse_factor(matrix: Array) -> Array:
    """W with `W^T W` the inverse; NaN unless the matrix is positive semidefinite."""
    # The shift is relative to each diagonal entry, so that it survives any scaling of the unknowns.
    diagonal, eps = jnp.diagonal(matrix), jnp.finfo(matrix.dtype).eps
    shift = jnp.where(diagonal == 0, diagonal.mean(), 4 * len(matrix) ** 0.5 * eps * diagonal)
    return _inverse_cholesky(matrix + jnp.diag(shift))


def _inverse_cholesky(matrix: Array) -> Array:
    return solve_lower(jnp.linalg.cholesky(matrix, symmetrize_input=False), eye_like(matrix))


def factorise(matrix: Array, error: ArrayLike, units: Array) -> Factorisation:
    """Equilibrate a Hessian and invert it: by Cholesky if it is safely definite, else by `eigh`.

    Args:
        matrix: the Hessian.
        error: the relative error of its entries.
        units: what to take for an unknown with no curvature at all.
    """
    diagonal = jnp.abs(jnp.diagonal(matrix))
    units = jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), units)
    floor = jnp.asarray(_WEAK * error, matrix.dtype)

    def scaled(units: Array) -> Array:
        return units[:, None] * matrix * units[None]

    def by_eigenvalues() -> Factorisation:
        # Entries off the diagonal can dwarf it here, so balance whole rows.
        def balance(_: Array, units: Array) -> Array:
            return units * jax.lax.rsqrt(jnp.maximum(jnp.abs(scaled(units)).max(1), 1))

        balanced = fori_loop(0, 4, balance, units)
        values, vectors = jnp.linalg.eigh(scaled(balanced), symmetrize_input=False)
        largest = jnp.maximum(jnp.abs(values).max(), 1)
        roots = jax.lax.rsqrt(jnp.maximum(jnp.abs(values), floor / 4 * largest))
        factor, spectrum = roots[:, None] * vectors.T * balanced[None], values / largest
        return Factorisation(factor, balanced, spectrum, jnp.abs(spectrum) <= floor)

    inverse = _inverse_cholesky(scaled(units))
    ones = jnp.ones_like(units)
    definite = Factorisation(inverse * units[None], units, ones, ones < 0)
    # The trace of the inverse bounds the least eigenvalue.
    return cond(floor * jnp.sum(inverse**2) < 0.25, lambda: definite, by_eigenvalues)


def equilibrate(
    hessian: Hessian, units: Array, spread: float = _BALANCED, rounds: int = _ROUNDS
) -> tuple[Array, Array, PyTree]:
    """Units in which the rows of the Hessian have norms near 1, as random products estimate them.

    Args:
        hessian: the products.
        units: a first guess. A row of zeros keeps its own.
        spread: stop after a round in which the norms lay within this factor of each other.
        rounds: the most rounds. Each halves the orders of magnitude that remain.

    Returns:
        The units, which rows are zero, and the calls made.
    """
    return _equilibrate(hessian, units, spread, rounds, ())[:3]


def _equilibrate(
    hessian: Hessian, units: Array, spread: float, rounds: int, leaves: Sequence[Kronecker]
) -> tuple[Array, Array, PyTree, Array]:
    """Also the last round's products in the new units, if there are leaves to fit to them."""
    width, kept = math.log(spread), _PROBES if leaves else 0

    def improve(carry: PyTree) -> PyTree:
        done, _, last, units, _, calls, _ = carry
        probes = _probes(units, 1 + done)
        products, more = hessian.times(probes)
        norms = units * jnp.abs(products).mean(0)
        if leaves:
            # A row that lies mostly in the normal space is short for that reason alone.
            norms = divide(norms, jnp.abs(jax.vmap(hessian.project)(probes)).mean(0) / units)
        flat = norms == 0
        logs = jnp.log(jnp.where(flat, norms.max(), norms))
        # Within the noise of the estimate, equal units stay equal, and eigenvalues stay clustered.
        change = jnp.where(jnp.abs(logs - logs.mean()) < width / 2, logs.mean(), logs)
        for leaf in leaves:
            change = leaf.pooled(logs, change, width / 2)
        logs = change if leaves else logs
        units = jnp.where(flat, units, units * jnp.exp(-change / 2))
        # A spread that does not shrink is the error of the products.
        goes_on = (jnp.ptp(logs) > width) & (jnp.ptp(logs) < 0.75 * last) & (done + 1 < rounds)
        sample = (units * jnp.exp(-logs.mean() / 2))[None] * products[:kept]
        calls = jax.tree.map(jnp.add, calls, more)
        return done + 1, goes_on, jnp.ptp(logs), units, flat, calls, sample

    unknown, none = jnp.full((), jnp.inf, units.dtype), jnp.zeros((kept, len(units)), units.dtype)
    start = jnp.int32(0), jnp.bool_(True), unknown, units, units < 0, hessian.no_calls, none
    return while_loop(lambda carry: carry[1], improve, start)[3:]


def _probes(units: Array, seed: Array) -> Array:
    return noise(_PROBES * len(units), units.dtype, seed).reshape(_PROBES, -1) * units[None]
