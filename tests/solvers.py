"""Every public solver, found in the exports, so that a new one is tested without being listed."""

import functools
import inspect

import jax.numpy as jnp
import optax

import jaxopt_rbo as rbo
from jaxopt_rbo.bilevel.solver import BilevelSolver
from jaxopt_rbo.blackbox.strategy import Strategy
from jaxopt_rbo.descent.adapter import SelfEvaluating
from jaxopt_rbo.descent.flat_rule import module_of


def loss(x, target):
    return jnp.sum((x["w"] - target) ** 2)


_REQUIRED = {
    "learning_rate": 0.1,
    "smoothed": lambda x, t, target: loss(x, target) + 3 * t**2,
    "tx": optax.sgd(0.1, momentum=0.5),
}
_OWN_TESTS = {"hypergradient_link", "wishart_descent"}


def _exported():
    seen = set()
    for module in (rbo, rbo.homotopy, rbo.natural):
        for name in module.__all__:
            factory = getattr(module, name)
            if not inspect.isfunction(factory) or factory in seen or name in _OWN_TESTS:
                continue
            seen.add(factory)
            signature = inspect.signature(factory)
            if signature.return_annotation is optax.GradientTransformationExtraArgs:
                needed = {
                    p.name: _REQUIRED[p.name]
                    for p in signature.parameters.values()
                    if p.default is p.empty and p.kind is not p.VAR_KEYWORD
                }
                label = f"{module.__name__}.{name}".removeprefix("jaxopt_rbo.")
                yield label, functools.partial(factory, **needed)


def _rhgd(estimator):
    return lambda: rbo.rhgd(estimator=estimator)


EXPORTED = dict(_exported())
SOLVERS = EXPORTED | {
    "dog": lambda: rbo.dog(0.1),
    "arrow newton": lambda: rbo.structured_newton(rbo.natural.Heisenberg(1, 1)),
    "fixed-step newton": lambda: rbo.structured_newton(learning_rate=0.3),
    "derivative slgh": lambda: rbo.slgh(t_learning_rate=1e-3),
    "derivative zo_slgh": lambda: rbo.zo_slgh(t_learning_rate=1e-3, estimator="antithetic"),
    "arrow nes": lambda: rbo.structured_nes(rbo.natural.Lower(1)),
    "neumann rhgd": _rhgd("neumann"),
    "unrolled rhgd": _rhgd("unroll"),
}


def kind_of(solver):
    kinds = {"solve": BilevelSolver, "search": Strategy, "minimize": SelfEvaluating}
    return next((k for k, base in kinds.items() if isinstance(module_of(solver), base)), "rule")
