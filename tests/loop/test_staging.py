import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxopt_rbo._jaxprs.staging import stage

DATA = np.random.default_rng(0).normal(size=(5, 3))
X, Y = [jnp.array([0.3, -1.0, 2.0])], [jnp.array([1.0, 0.5, -0.2])]


@jax.jit
def mixed(x, y):
    return jnp.sum(jnp.sin(x) * jnp.cos(y))


def objective(x, y):
    (x,), (y,) = x, y
    gram = jnp.tanh(DATA).T @ DATA
    looped = jax.lax.scan(lambda c, row: (c + jax.nn.relu(row @ y), None), x[0], DATA)[0]
    value = mixed(gram @ x, y) + mixed(y, y) + y[jnp.argmax(x)] + looped
    return value, {"x": x, "y": y, "constant": 2.0, "data": gram}


def test_the_stages_compose_to_the_function_and_its_gradient():
    staged = stage(objective, X, Y)

    def composed(x, y):
        return staged.finish(staged.data, staged.features(staged.data, x), y)

    ours, theirs = (
        jax.value_and_grad(fn, (0, 1), has_aux=True)(X, Y) for fn in (composed, objective)
    )
    jax.tree.map(assert_allclose, ours, theirs)


def test_work_goes_to_the_earliest_stage_even_inside_a_nested_jit():
    staged = stage(lambda x, y: mixed(jnp.tanh(DATA[0]) * x[0], y[0]), X, Y)
    early = str(jax.make_jaxpr(staged.features)(staged.data, X))
    late = str(jax.make_jaxpr(staged.finish)(staged.data, staged.features(staged.data, X), Y))
    assert [word in early for word in ("tanh", "sin", "cos")] == [False, True, False]
    assert [word in late for word in ("tanh", "sin", "cos")] == [False, False, True]


def test_side_effects_run_at_every_evaluation():
    calls = []

    def noisy(x, y):
        jax.debug.callback(lambda: calls.append(1))
        return x[0] @ y[0]

    staged = stage(noisy, X, Y)
    features = staged.features(staged.data, X)
    for _ in range(3):
        staged.finish(staged.data, features, Y)
    jax.effects_barrier()
    assert len(calls) == 3
