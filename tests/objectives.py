"""Objectives for which JAX lacks some derivatives."""

import jax
import jax.numpy as jnp
import numpy as np


def misfit(w, matrix, targets):
    return jnp.sum((matrix @ w - targets) ** 2)


def decayed(k):
    """Only forward mode can differentiate this."""
    carry = jax.lax.while_loop(
        lambda c: c[0] < 100, lambda c: (c[0] + 1, c[1] * (1 - k / 100)), (0, jnp.ones_like(k))
    )
    return carry[1]


@jax.custom_vjp
def opaque(x, matrix, targets):
    """`misfit`, with a gradient that NumPy computes."""
    return misfit(x, matrix, targets)


def _opaque_backward(inputs, cotangent):
    def slope(x, a, b):
        return 2 * np.asarray(a).T @ (np.asarray(a) @ np.asarray(x) - np.asarray(b))

    return cotangent * jax.pure_callback(slope, inputs[0], *inputs), None, None


opaque.defvjp(lambda *inputs: (misfit(*inputs), inputs), _opaque_backward)
