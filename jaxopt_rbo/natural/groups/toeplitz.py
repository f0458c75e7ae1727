"""Upper-triangular Toeplitz matrices, which multiply as truncated power series do."""

import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.linalg.branching import fori_loop
from jaxopt_rbo.linalg.dense import beside
from jaxopt_rbo.natural.groups.base import Factor


class Series(Factor):
    first_row: Array

    @property
    def size(self) -> int:
        return self.first_row.shape[-1]

    def _spectrum(self, v: Array) -> Array:
        return jnp.fft.rfft(v, 2 << (self.size - 1).bit_length())

    def _signal(self, spectrum: Array) -> Array:
        return jnp.fft.irfft(spectrum)[..., : self.size]

    def identity(self) -> Series:
        return Series(jnp.zeros_like(self.first_row).at[0].set(1))

    def apply(self, v: Array) -> Array:
        return self._signal(self._spectrum(beside(self.first_row, v)).conj() * self._spectrum(v))

    def apply_transposed(self, v: Array) -> Array:
        return self._signal(self._spectrum(beside(self.first_row, v)) * self._spectrum(v))

    def compose(self, other: Series) -> Series:
        # The transform's rounding is relative to the largest entry, and could zero the diagonal.
        diagonal = self.first_row[0] * other.first_row[0]
        return Series(other.apply_transposed(self.first_row).at[0].set(diagonal))

    def inverse(self) -> Series:
        def refine(k: Array, guess: Series) -> Series:
            """Newton's step doubles the entries that are right; the others could overflow."""
            better = guess * 2 - guess.compose(self.compose(guess))
            return Series(jnp.where(jnp.arange(self.size) < 2 << k, better.first_row, 0))

        start = self.identity() * (1 / self.first_row[0])
        return fori_loop(0, self.size.bit_length(), refine, start)

    def log_det(self) -> Array:
        return self.size * jnp.log(jnp.abs(self.first_row[0]))

    def variances(self) -> Array:
        return jnp.cumsum(self.first_row**2)

    def outer(self, u: Array, v: Array) -> Series:
        cross = jnp.sum(self._spectrum(u).conj() * self._spectrum(v), 0)
        lengths = jnp.arange(self.size, 0, -1, dtype=self.dtype).at[0].multiply(2)
        return Series(self._signal(cross.real) / lengths)

    def bound(self) -> Array:
        return jnp.max(jnp.abs(self._spectrum(self.first_row)))
