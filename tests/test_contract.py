"""What every family of solvers promises, in one call and in a user's own loop; in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo

START, TARGET = {"w": np.float32([0.5, -1, 2])}, np.float32([1, 2, 3])


def loss(x, target):
    return jnp.sum((x["w"] - target) ** 2)


PROBLEM = rbo.Bilevel(lambda x, y, target: loss(y, target), lambda x, y, _: loss(y, x["w"]))
RULES = {
    "dog": lambda: rbo.dog(0.1),
    "adanorm": rbo.adanorm,
    "kronecker_ngd": lambda: rbo.kronecker_ngd(0.1),
}
EVALUATING = {
    "lbfgs": rbo.lbfgs,
    "trust_region": rbo.trust_region,
    "structured_newton": lambda: rbo.structured_newton(rbo.natural.Heisenberg(1, 1)),
    "its fixed step": lambda: rbo.structured_newton(learning_rate=0.3),
    "slgh": lambda: rbo.slgh(t_learning_rate=1e-3),
    "zo_slgh": lambda: rbo.zo_slgh(t_learning_rate=1e-3),
    "zo_adamm": lambda: rbo.homotopy.zo_adamm(0.1),
    "xnes": rbo.xnes,
    "structured_nes": lambda: rbo.structured_nes(rbo.natural.Lower(1)),
}
BILEVEL = {
    "implicit_lbfgs": rbo.implicit_lbfgs,
    "adarhd": rbo.adarhd,
    "adaptive_soba": rbo.adaptive_soba,
}
CALLS = {
    "minimize": lambda target, key: rbo.minimize(loss, START, (target,)),
    "solve": lambda target, key: rbo.solve(PROBLEM, START, START, (target,)),
    "search": lambda target, key: rbo.search(
        loss, START, (target,), bounds=(-5, 5), key=key, budget=500
    ),
    "infer": lambda target, key: rbo.infer(
        lambda x: -loss(x, target), START, key=key, structure=rbo.natural.Probed(1, 1)
    ),
    "a mixture": lambda target, key: rbo.infer(
        lambda x: -loss(x, target), START, key=key, components=2
    ),
}


@pytest.mark.parametrize("name", [*RULES, *EVALUATING, *BILEVEL])
def test_in_a_chain_under_jit_vmap_and_scan(name):
    tx = optax.chain((RULES | EVALUATING | BILEVEL)[name](), optax.identity())
    start = (START, START) if name in BILEVEL else START

    def run(target):
        def step(carry, _):
            params, state = carry
            updates = (
                jax.grad(loss)(params, target) if name in RULES else optax.tree.zeros_like(params)
            )
            updates, state = tx.update(
                updates, state, params, value_fn=loss, problem=PROBLEM, args=(target,)
            )
            return (optax.apply_updates(params, updates), state), None

        # A scan refuses a state whose dtypes or shapes change.
        end = jax.lax.scan(step, (start, tx.init(start)), length=40)[0][0]
        return loss(end[0] if name in BILEVEL else end, target)

    ends = jax.jit(jax.vmap(run))(np.stack([TARGET, TARGET]))
    assert ends.dtype == np.float32
    assert ends[0] == ends[1] < 0.8 * loss(START, TARGET)


@pytest.mark.parametrize("name", CALLS)
def test_in_one_call_with_nan_data_in_one_lane(name):
    key = jax.random.key(0)
    lanes = jax.jit(jax.vmap(CALLS[name], (0, None)))(
        np.stack([TARGET, np.nan * TARGET, TARGET]), key
    )
    assert_array_equal(lanes.status[1], rbo.Status.NON_FINITE)
    assert lanes.x["w"].dtype == lanes.value.dtype == np.float32
    assert np.isfinite(lanes.x["w"]).all()
    assert_array_equal(lanes.x["w"][0], lanes.x["w"][2])
    assert_allclose(lanes.x["w"][0], TARGET, atol=0.05)
