"""The Jacobian of residuals: a matrix for few unknowns, and only products for many."""

import abc

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo._jaxprs.products import with_quick_products
from jaxopt_rbo._jaxprs.staging import stage
from jaxopt_rbo.descent.autodiff import NO_RULE
from jaxopt_rbo.descent.objective import Objective
from jaxopt_rbo.descent.state import State
from jaxopt_rbo.linalg.branching import fori_loop
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.linalg.dense import divide, matmul, noise, norm
from jaxopt_rbo.linalg.factorisations import inverse_root
from jaxopt_rbo.loop.squares import SumOfSquares
from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.manifolds.packing import Leaves

_ALWAYS_DENSE, _MOST_COLUMNS, _MOST_ENTRIES = 16, 512, 2**24
_MOST_PRODUCTS = 5000
_FIRST_PROBES, _PROBES = 16, 4
_FADING = 0.8
"""Scales that never fell would hold an unknown back long after its column has shrunk."""


class Residuals(Objective):
    """The objective of a sum of squares, which also gives its residuals as one real vector."""

    def __init__(self, statement: Statement) -> None:
        super().__init__(statement)
        (squares,) = statement.objectives
        assert isinstance(squares, SumOfSquares)
        self._vectors = stage(lambda _, x: squares.vectors(self.layout.rebuild(x)), [], self.start)

    def plain(self, x: Leaves) -> Array:
        return self._vectors.finish(self._vectors.data, [], x)[0].astype(self.dtype)

    def weights(self, x: Leaves) -> Array | None:
        weights = self._vectors.finish(self._vectors.data, [], x)[1]
        return None if weights is None else weights.astype(self.dtype)

    def linearized(self, state: State, scales: Array, damping: Array) -> Jacobian:
        size, count = scales.size, self._vectors.output[0].size
        fits = size <= _MOST_COLUMNS and size * count <= _MOST_ENTRIES
        kind = _Dense if fits or size <= _ALWAYS_DENSE else _MatrixFree
        return kind(self, state, scales, damping)


class Jacobian(abc.ABC):
    """J at one point, in frame coordinates, with a robust loss's weights there held still.

    Attributes:
        residuals: those at the point.
        scales: D, which follows the norms of the columns. A column of zeros keeps its last.
        products: the columns formed, or the products with `J^T J` taken so far.
    """

    is_dense: bool
    residuals: Array
    scales: Array
    products: Array

    def __init__(self, oracle: Residuals, state: State, scales: Array, damping: Array) -> None:
        self._oracle, self._state, self._damping = oracle, state, damping
        self._weights = oracle.weights(state.x.point)

    def residuals_at(self, x: Leaves) -> Array:
        plain = self._oracle.plain(x)
        return plain if self._weights is None else self._weights * plain

    @property
    def units(self) -> Array:
        return 1 / jnp.where(self.scales > 0, self.scales, 1)

    @abc.abstractmethod
    def times(self, m: Array) -> Array: ...

    @abc.abstractmethod
    def transposed(self, residuals: Array) -> Array: ...

    @abc.abstractmethod
    def newton(self, gradient: Array, wanted: Array | bool = True) -> Array:
        """The solution of `(J^T J + damping D^2) step = -gradient`, if it is wanted."""


class _Dense(Jacobian):
    """D holds the greatest norm that each column has had (Moré, 1978), fading with each step."""

    is_dense = True

    def __init__(self, oracle: Residuals, state: State, scales: Array, damping: Array) -> None:
        super().__init__(oracle, state, scales, damping)
        x = state.x
        directions = jax.vmap(x.project)(jnp.eye(len(scales), dtype=x.dtype))
        try:
            self.residuals, push = jax.linearize(self.residuals_at, x.point)
            columns = jax.vmap(lambda m: push(x.tangent(m)))(directions)
        except NO_RULE:
            self.residuals = self.residuals_at(x.point)
            columns = jax.vmap(x.gradient, out_axes=1)(jax.jacrev(self.residuals_at)(x.point))
        self._columns = columns = jnp.where(jnp.isfinite(columns), columns, 0)
        # A coordinate that lies mostly in the normal space has a short column for that reason.
        norms = divide(jax.vmap(norm)(columns), jax.vmap(norm)(directions))
        self.scales = jnp.where(norms > 0, jnp.maximum(_FADING * scales, norms), scales)
        self._factor = inverse_root(self.units[:, None] * columns, damping) * self.units[None]
        self.products = jnp.int32(len(scales))

    def times(self, m: Array) -> Array:
        return matmul(m, self._columns)

    def transposed(self, residuals: Array) -> Array:
        return matmul(self._columns, residuals)

    def newton(self, gradient: Array, wanted: Array | bool = True) -> Array:
        return -matmul(matmul(self._factor, gradient), self._factor)


class _MatrixFree(Jacobian):
    """The norms in D are running estimates from random residuals, and precondition CG."""

    is_dense = False

    def __init__(self, oracle: Residuals, state: State, scales: Array, damping: Array) -> None:
        super().__init__(oracle, state, scales, damping)
        self.residuals, self._pull = with_quick_products(
            lambda point: jax.vjp(self.residuals_at, point), state.x.point
        )
        # Transposing the reverse pass also works through a `custom_vjp`.
        self._push = jax.vjp(self._pull, self.residuals)[1]

        def probed(k: Array, total: Array) -> Array:
            seed = state.counts.hessian_products + k
            return jnp.hypot(total, self.transposed(noise(self.residuals.size, scales.dtype, seed)))

        is_first = jnp.all(scales == 0)
        self.products = jnp.where(is_first, _FIRST_PROBES, _PROBES).astype(jnp.int32)
        fresh = fori_loop(jnp.int32(0), self.products, probed, jnp.zeros_like(scales))
        mean = jnp.hypot((_FIRST_PROBES - _PROBES) ** 0.5 * scales, fresh) / _FIRST_PROBES**0.5
        self.scales = jnp.where((fresh > 0) & (fresh < jnp.inf), mean, scales)

    def times(self, m: Array) -> Array:
        return with_quick_products(lambda u: self._push((u,))[0], self._state.x.tangent(m))

    def transposed(self, residuals: Array) -> Array:
        x, (euclidean,) = self._state.x, with_quick_products(self._pull, residuals)
        return x.flatten(frame.pull(e) for frame, e in zip(x.frames, euclidean, strict=True))

    def newton(self, gradient: Array, wanted: Array | bool = True) -> Array:
        state, units = self._state, self.units
        solve = cg(
            lambda m: self.transposed(self.times(m)) + self._damping * m / units / units,
            -gradient,
            rtol=0.1,
            max_steps=jnp.where(wanted, _MOST_PRODUCTS, 0),
            project=state.x.project,
            precondition=lambda r: units * (units * r),
            units=units,
        )
        self.products += solve.products
        return solve.x
