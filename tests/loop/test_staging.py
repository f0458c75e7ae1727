import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


EITHER_WAY = pytest.mark.parametrize("off", [(), ("staging",)], ids=["on", "off"])


@EITHER_WAY
def test_the_stages_compose_to_the_function_and_its_gradient(off, without):
    with without(*off):
        staged = stage(objective, X, Y)

    def composed(x, y):
        return staged.finish(staged.data, staged.features(staged.data, x), y)

    ours, theirs = (
        jax.value_and_grad(fn, (0, 1), has_aux=True)(X, Y) for fn in (composed, objective)
    )
    jax.tree.map(assert_allclose, ours, theirs)


def test_work_goes_to_the_earliest_stage_even_inside_a_nested_jit():
    staged = stage(lambda x, y: mixed(jnp.tanh(DATA[0]) * x[0], y[0]), X, Y)
    (datum,), (feature,) = staged.data, staged.features(staged.data, X)
    assert_allclose(datum, np.tanh(DATA[0]))
    assert_allclose(feature, np.sin(datum * X[0]))
    assert_allclose(staged.finish(staged.data, [2 * feature], Y), 2 * feature @ np.cos(Y[0]))


def test_switched_off_it_hoists_what_is_closed_over_and_computes_nothing_early(without):
    row = jnp.asarray(DATA[0])
    with without("staging"):
        staged = stage(lambda x, y: mixed(jnp.tanh(row) * x[0], y[0]), X, Y)
    assert_allclose(staged.data, [row])
    assert_allclose(staged.features(staged.data, X), X)
    assert_allclose(staged.finish([2 * row], X, Y), mixed(jnp.tanh(2 * row) * X[0], Y[0]))


@EITHER_WAY
def test_it_knows_which_arguments_have_a_gradient(off, without):
    rounded = jax.jit(lambda a: jnp.round(a).sum())
    with without(*off):
        assert stage(lambda x, y: rounded(x[0]) + y[0][0], X, Y).has_gradient == (False, True)
        assert stage(lambda x, y: x[0][0] + rounded(y[0]), X, Y).has_gradient == (True, False)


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
