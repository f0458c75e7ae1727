"""What a run returns."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxopt_rbo.loop.status import Status


class Counts(NamedTuple):
    """Oracle calls made, those of line searches and of the final certificate included."""

    upper_gradients: Array
    lower_gradients: Array
    hessian_products: Array
    cross_products: Array

    @classmethod
    def zero(cls) -> "Counts":
        return cls(*[jnp.int32(0)] * len(cls._fields))

    def plus(self, **calls: ArrayLike) -> "Counts":
        added = {name: getattr(self, name) + jnp.int32(n) for name, n in calls.items()}
        return self._replace(**added)


class History(NamedTuple):
    """The solver's own estimates after 0, 1, ..., `max_steps` steps, along the first axis.

    Rows after the run has stopped repeat its last estimates.
    """

    value: Array
    grad_norm: Array
    counts: Counts
    aux: PyTree


class Solution(eqx.Module):
    """The result of a run.

    Attributes:
        x: the last good point, in the structure of the start.
        y: the lower solution at that x.
        value: the objective there.
        grad_norm: the norm of its Riemannian gradient.
        lower_grad_norm: the norm of the lower objective's gradient in y.
        linear_residual: the norm of the residual of the linear system behind the hypergradient.
        steps: the outer steps taken.
        status_code: `status` as an integer array.
        counts: the oracle calls made.
        aux: the objective's second output, with `has_aux=True`.
        history: one row a step, with `history=True`.
    """

    x: PyTree
    y: PyTree
    value: Array
    grad_norm: Array
    lower_grad_norm: Array
    linear_residual: Array
    steps: Array
    status_code: Array
    counts: Counts
    aux: PyTree
    history: History | None

    @property
    def converged(self) -> Array:
        """Whether the gradient, and every inner solve behind it, was checked at this point."""
        return self.status_code == Status.CONVERGED

    @property
    def status(self) -> Status | Array:
        """Why the run stopped: a `Status`, or an array of them under `jit` or for a batch."""
        code = self.status_code
        return code if isinstance(code, jax.core.Tracer) or code.ndim else Status(int(code))

    @property
    def message(self) -> str:
        """What the status means and what to try; for a batch, a line for each status in it."""
        if not self.status_code.ndim:
            return Status(int(self.status_code)).message
        codes, lanes = np.unique(self.status_code, return_counts=True)
        statuses = [Status(code) for code in codes]
        return "\n".join(f"{n} x {s}: {s.message}" for n, s in zip(lanes, statuses, strict=True))
