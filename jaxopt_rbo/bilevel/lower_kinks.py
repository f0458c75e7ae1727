"""The bounds and the penalty of y, as functions of x."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxopt_rbo.loop.statement import Statement
from jaxopt_rbo.manifolds.kinks import Kinks, Nonsmooth, penalised
from jaxopt_rbo.manifolds.layout import Layout, variables_of
from jaxopt_rbo.manifolds.packing import Leaves, Packing
from jaxopt_rbo.programs.traced import Traced


class LowerKinks(eqx.Module):
    """It holds all its data, so a derivative rule can take it as an argument."""

    given: Traced | None
    x_layout: Layout
    packing: Packing = eqx.field(static=True)
    forms: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    """Those of the variables of y."""
    dtype: jnp.dtype = eqx.field(static=True)

    @classmethod
    def of(cls, statement: Statement, dtype: jnp.dtype) -> LowerKinks:
        forms = tuple(
            jax.ShapeDtypeStruct(a.shape, a.dtype) for a in variables_of(statement.points[1])
        )
        x_layout = dataclasses.replace(statement.layout(0), manifolds=())
        return cls(statement.nonsmooth[1], x_layout, statement.layout(1).packing, forms, dtype)

    @property
    def bounds_follow_x(self) -> bool:
        return self.given is not None and any(self.given.reads(2 * len(self.forms)))

    def at(self, x: Leaves) -> Kinks | None:
        given = self._nonsmooth(x)
        return given and Kinks.of(given, self.forms, self.packing, self.dtype)

    def bounds(self, x: Leaves) -> tuple[Array, Array]:
        kinks = self.at(x)
        assert kinks is not None
        return kinks.low, kinks.high

    def penalised(self, value: Array, x: Leaves, y: Leaves) -> Array:
        given = self._nonsmooth(x)
        return value if given is None else penalised(value, given, self.packing.unpack(y))

    def _nonsmooth(self, x: Leaves) -> Nonsmooth | None:
        return None if self.given is None else self.given(self.x_layout.rebuild(x))
