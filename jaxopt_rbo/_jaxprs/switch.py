"""The environment variable `JAXOPT_RBO_PASSES`, which turns passes off.

Unset, all are on. It may be "off" or empty, or list those that stay on, as in "staging,lanes".
Set it before the first call: JAX keeps the programs that it has traced.
"""

import os

import jax

from jaxopt_rbo.linalg.meshes import may_be_sharded

VARIABLE = "JAXOPT_RBO_PASSES"
PASSES = ("staging", "products", "lanes", "packing", "columns")
_FOR_CPU = ("products", "lanes", "columns")
"""Where lanes do not run in turn, each would hold its own copy of the columns."""
_FOR_ONE_DEVICE = ("lanes", "packing", "columns")
"""Joining sharded leaves, or running sharded lanes in turn, would gather them."""


def is_on(name: str) -> bool:
    """Whether this pass applies. Those that work round XLA's CPU backend apply only there."""
    if name in _FOR_ONE_DEVICE and may_be_sharded():
        return False
    if name in ("products", "columns") and not jax.sharding.get_abstract_mesh().empty:
        return False  # It would trace each product again, under a mesh that may not be its own.
    return name in chosen() and (name not in _FOR_CPU or jax.default_backend() == "cpu")


def chosen() -> set[str]:
    """The passes that the environment leaves on."""
    setting = os.environ.get(VARIABLE, ",".join(PASSES))
    names = {name.strip() for name in setting.split(",")} - {""}
    if names == {"off"}:
        return set()
    if not names.issubset(PASSES):
        raise ValueError(
            f'{VARIABLE} must be "off", or list some of {",".join(PASSES)}; got {setting!r}.'
        )
    return names
