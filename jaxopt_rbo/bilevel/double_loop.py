"""The double loop of the published methods: descend on y, estimate the hypergradient, step on x."""

from typing import NamedTuple

import optax
from jax import Array
from jaxtyping import PyTree

from jaxopt_rbo.bilevel.estimator import Inner, InnerMemory, Visit
from jaxopt_rbo.bilevel.oracles import Oracles
from jaxopt_rbo.bilevel.outer_loop import OuterLoop
from jaxopt_rbo.descent.flat_rule import step_in_chart
from jaxopt_rbo.manifolds.chart import Chart
from jaxopt_rbo.manifolds.layout import variables_of, zero_coordinates


class DoubleLoopMemory(NamedTuple):
    inner: InnerMemory
    outer: optax.OptState


class DoubleLoop(OuterLoop):
    """See `double_loop`."""

    inner: Inner
    outer: optax.GradientTransformation

    @property
    def shares_lower_problem(self) -> bool:
        return self.inner.warm_start

    @property
    def takes_fresh_starts(self) -> bool:
        return True

    @property
    def is_stochastic(self) -> bool:
        return getattr(self.inner.estimator, "random", False)

    def empty_memory(self, x: PyTree, y: PyTree) -> DoubleLoopMemory:
        inner = self.inner.empty_memory(variables_of(y), zero_coordinates(y, x))
        return DoubleLoopMemory(inner, self.outer.init(x))

    def visit(
        self,
        oracles: Oracles,
        x: Chart,
        y: Chart,
        memory: DoubleLoopMemory,
        step: Array,
        enabled: Array,
    ) -> tuple[Visit, Array]:
        found = self.inner.visit(oracles, x, y, memory.inner, step, enabled)
        h = found.estimate
        pending, outer = step_in_chart(
            self.outer, memory.outer, oracles.x_layout, x, h.value, h.gradient, None, step
        )
        return found._replace(memory=DoubleLoopMemory(found.memory, outer)), pending
