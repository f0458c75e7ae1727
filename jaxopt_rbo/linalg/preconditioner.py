"""Preconditioners that CG builds for itself once it turns out to be slow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxopt_rbo.linalg.cg import CGFlag, CGResult, Operator
from jaxopt_rbo.linalg.dense import divide, matmul, noise, solve_lower, sym

DENSE_LIMIT = 1024
"""The most unknowns for which the operator is formed and factorised."""

_PROBES_PER_ROUND = (4, 4, 8, 16)
EQUILIBRATION_PRODUCTS = sum(_PROBES_PER_ROUND)


class Preconditioner(NamedTuple):
    """An approximate inverse `W^T W`, kept while the operator drifts and rebuilt when it is due.

    It starts as the identity, so an easy system never pays for one. W is an inverse Cholesky
    factor up to `DENSE_LIMIT` unknowns and a diagonal scaling beyond.
    """

    factor: Array
    built: Array
    fresh: Array
    """Whether it was built from the present operator."""
    due: Array
    condition: Array
    """The preconditioned condition number, as far as recent solves have seen it."""
    fresh_condition: Array

    @classmethod
    def identity(cls, size: int, dtype: DTypeLike) -> "Preconditioner":
        factor = jnp.eye(size, dtype=dtype) if size <= DENSE_LIMIT else jnp.ones(size, dtype)
        no, one = jnp.bool_(False), jnp.ones((), dtype)
        return cls(factor, no, no, no, one, one)

    @property
    def is_dense(self) -> bool:
        return self.factor.ndim == 2

    @property
    def cost(self) -> int:
        """The products that a build takes."""
        return len(self.factor) if self.is_dense else EQUILIBRATION_PRODUCTS

    @property
    def patience(self) -> int:
        """The CG steps that take about as long as a build, whose products may run in batches."""
        return max(10, self.cost // 8) if self.is_dense else self.cost

    def max_steps(self) -> Array:
        """A cap for CG that gives up early while a build could still help."""
        settled = self.fresh if self.is_dense else self.built
        return jnp.where(settled, min(10 * len(self.factor) + 50, 20_000), 2 * self.patience)

    def trusted(self) -> "Preconditioner":
        """Never due and never impatient, for use beside a preconditioner that the caller has."""
        return self._replace(built=jnp.bool_(True), fresh=jnp.bool_(True))

    def apply(self, r: Array) -> Array:
        if not self.is_dense:
            return self.factor**2 * r
        return jax.lax.cond(
            self.built, lambda: matmul(matmul(self.factor, r), self.factor), lambda: r
        )

    def observe(self, result: CGResult) -> "Preconditioner":
        """Learn from a solve whether a rebuild is due."""
        seen = jnp.where(result.flag <= CGFlag.UNFINISHED, result.condition, 1)
        condition = jnp.maximum(seen, 0.9 * self.condition)
        slow = (result.products > self.patience) & (seen > 4 * self.fresh_condition)
        stuck = (result.flag == CGFlag.UNFINISHED) | (result.flag == CGFlag.SINGULAR)
        return self._replace(
            due=self.due | (~self.fresh & (slow | stuck)),
            condition=condition,
            fresh_condition=jnp.where(self.fresh, condition, self.fresh_condition),
        )

    def rebuild(self, operator: Operator, project: Operator) -> "Preconditioner":
        """Build from an operator on the range of `project`. A failed build changes nothing."""
        if self.is_dense:
            factor, _ = inverse_factor(operator, project, len(self.factor), self.factor.dtype)
        else:
            factor = equilibrate(lambda m: project(operator(project(m))), self.factor)
        factor = jnp.where(jnp.all(jnp.isfinite(factor)), factor, self.factor)
        yes, one = jnp.bool_(True), jnp.ones_like(self.condition)
        return Preconditioner(factor, yes, yes, ~yes, one, one)


def inverse_factor(
    operator: Operator, project: Operator, size: int, dtype: DTypeLike
) -> tuple[Array, int]:
    """W with `W^T W` the operator's inverse, NaN unless that is definite; and the products."""
    identity = jnp.eye(size, dtype=dtype)
    # Equal batches bound the memory and leave no remainder to compile a second time.
    batches = -(-size // 64)
    units = jnp.eye(batches * -(-size // batches), size, dtype=dtype)
    rows = jax.lax.map(
        jax.vmap(lambda m: project(operator(project(m)))), units.reshape(batches, -1, size)
    )
    matrix = sym(rows.reshape(-1, size)[:size])
    typical = jnp.trace(matrix) / size
    matrix += typical * (identity - jax.vmap(project)(identity))
    # The shift is relative to each diagonal entry, so that it survives any scaling of the unknowns.
    diagonal = jnp.diagonal(matrix)
    shift = 4 * size**0.5 * jnp.finfo(matrix.dtype).eps * diagonal
    matrix += jnp.diag(jnp.where(diagonal == 0, typical, shift))
    return solve_lower(jnp.linalg.cholesky(matrix), identity), len(units)


def equilibrate(operator: Operator, previous: Array) -> Array:
    """Scale rows and columns towards equal norms, which products with random signs estimate."""
    counts = jnp.array(_PROBES_PER_ROUND)

    def one_round(k: Array, scale: Array) -> Array:
        def add_probe(j: Array, norms: Array) -> Array:
            signs = jnp.sign(noise(len(scale), scale.dtype, seed=1 + j + k * counts[-1]))
            return jnp.hypot(norms, scale * operator(scale * signs))

        norms = jax.lax.fori_loop(0, counts[k], add_probe, jnp.zeros_like(scale))
        return scale * jnp.where(norms == 0, 1, jnp.sqrt(divide(jnp.mean(norms), norms)))

    return jax.lax.fori_loop(0, len(counts), one_round, previous)
