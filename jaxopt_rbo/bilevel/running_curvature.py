"""Step sizes for y, from Hessian products on the batches as they go by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.bilevel.oracles import Lower
from jaxopt_rbo.descent.precision import Precision
from jaxopt_rbo.linalg.branching import fori_loop, when
from jaxopt_rbo.linalg.cg import cg
from jaxopt_rbo.linalg.dense import divide, dot, noise, norm
from jaxopt_rbo.manifolds.chart import Chart

_PROBE_EVERY, _SEARCH_EVERY = 16, 128
_SEARCH_STEPS = 12
_FIRST_ROUNDS = 5
"""These start afresh, and each halves the orders of magnitude between the units of y."""
_FLOOR = 0.1
_SURPRISE = 25


class RunningCurvature(NamedTuple):
    rows: Array
    """For each coordinate, a curvature that equilibrates the Hessian."""
    floor: Array
    """What is added to each, where the Hessian is indefinite."""
    greatest: Array
    """The greatest equilibrated eigenvalue that recent batches have shown."""
    usual: Array
    """The mean squared norm of an equilibrated gradient."""
    last_negative: Array
    """The last step that found negative curvature, or -1."""

    @classmethod
    def unknown(cls, like: Array) -> RunningCurvature:
        zero = jnp.zeros((), like.dtype)
        return cls(jnp.ones_like(like), zero, zero, zero, jnp.int32(-1))

    @property
    def diagonal(self) -> Array:
        return self.rows + self.floor

    def rates(self) -> Array:
        """A step size for each coordinate; together they are half of what is stable."""
        return divide(1 / self.diagonal, self.greatest)

    def is_indefinite(self, step: Array) -> Array:
        """Whether about the last half of the run has seen negative curvature."""
        return (self.last_negative >= 0) & (step // 2 <= self.last_negative + _SEARCH_EVERY)

    def measured(
        self, y: Chart, lower: Lower, step: Array, enabled: Array
    ) -> tuple[RunningCurvature, Array]:
        """With what this step's batch shows, and the Hessian products that it took."""
        probes = jnp.minimum(step, _PROBE_EVERY) + step // _PROBE_EVERY

        def probe(carry: tuple[RunningCurvature, Array]) -> tuple[RunningCurvature, Array]:
            old, products = carry
            units, signs = jax.lax.rsqrt(old.diagonal), noise(old.rows.size, y.dtype, 1 + step)
            image = y.project(lower.hessian(y.project(units * signs)))
            share = 1 / jnp.clip(probes + 2 - _FIRST_ROUNDS, 1, 20).astype(y.dtype)
            rows = jnp.hypot(jnp.sqrt(1 - share) * old.rows, jnp.sqrt(share) * image / units)
            # A network's idle unit shows no curvature until it wakes.
            typical = jnp.where(rows.mean() > 0, rows.mean(), 1)
            floor = jnp.where(old.is_indefinite(step), _FLOOR * typical, 0)
            old = old._replace(rows=jnp.where(rows > 0, rows, typical), floor=floor)
            units = jax.lax.rsqrt(old.diagonal)

            def power(_: Array, p: Array) -> Array:
                return units * y.project(lower.hessian(y.project(units * divide(p, norm(p)))))

            a, b = units * image, units * lower.gradient
            seen = norm(fori_loop(0, 2, power, divide(a, norm(a)) + divide(b, 2 * norm(b))))
            greatest = jnp.maximum(seen, jnp.where(share < 1, 0.9, 0) * old.greatest)
            new = old._replace(greatest=greatest), products + 3
            return when((step % _SEARCH_EVERY == 0) | (step == _FIRST_ROUNDS), search, new)

        def search(carry: tuple[RunningCurvature, Array]) -> tuple[RunningCurvature, Array]:
            old, precision = carry[0], Precision.of(y.dtype)
            solve = cg(
                lower.hessian,
                jnp.sqrt(old.diagonal) * noise(old.rows.size, y.dtype, ~step),
                rtol=precision.gradient,
                max_steps=_SEARCH_STEPS,
                project=y.project,
                precondition=lambda r: r / old.diagonal,
            )
            negative = solve.least_curvature < -precision.last_digits * old.greatest
            last_negative = jnp.where(negative, step, old.last_negative)
            return old._replace(last_negative=last_negative), carry[1] + solve.products

        due = enabled & ((step < _PROBE_EVERY) | (step % _PROBE_EVERY == 0))
        new, products = when(due, probe, (self, jnp.int32(0)))
        return new._guarded(lower.gradient, step), products

    def _guarded(self, gradient: Array, step: Array) -> RunningCurvature:
        """A rare feature can miss every probe, but its first gradient gives its curvature away."""
        known = step > _FIRST_ROUNDS
        least = jnp.minimum(gradient * divide(gradient, _SURPRISE * self.usual), self.rows.max())
        rows = jnp.maximum(self.rows, jnp.where(known, least, 0))
        share = jnp.where(known, 0.1, 1).astype(rows.dtype)
        usual = self.usual + share * (dot(gradient, gradient / (rows + self.floor)) - self.usual)
        return self._replace(rows=rows, usual=usual)
