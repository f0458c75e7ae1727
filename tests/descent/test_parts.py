import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxopt_rbo.descent.lbfgs import Pairs
from jaxopt_rbo.descent.line_search import Bracket, Trial, Wolfe
from jaxopt_rbo.descent.rules import AdaNorm


def test_lbfgs_equals_dense_bfgs_on_the_pairs_that_it_keeps():
    rng = np.random.default_rng(0)
    hessian, steps, gradient = (
        np.diag(np.arange(1.0, 7)),
        rng.normal(size=(5, 6)),
        rng.normal(size=6),
    )
    pairs = Pairs.empty(3, 6, float)
    for s in steps:
        pairs = pairs.push(s, hessian @ s, True).push(s, -s, True).push(s, s, False)
    y = hessian @ steps[-1]
    inverse = np.eye(6) * (steps[-1] @ y) / (y @ y)
    for s in steps[-3:]:
        y = hessian @ s
        left = np.eye(6) - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
    assert_allclose(pairs.direction(gradient, 1.0), -inverse @ gradient)


@pytest.mark.parametrize("first", [1e-3, 1.0, 100.0])
def test_line_search_ends_at_a_weak_wolfe_point(first):
    fn = jax.value_and_grad(lambda t: -3 * t - jnp.log(2 - t))
    search, start = Bracket.start(float)._replace(step_size=jnp.float64(first)), fn(0.0)
    for _ in range(20):
        size = search.step_size
        value, slope = fn(size)
        trial = Trial(value - start[0], size * start[1], size * slope, False, 0.0, np.True_)
        accepted, search = Wolfe().step(search, trial)
        if accepted:
            break
    assert accepted
    assert value < start[0]
    assert slope >= 0.9 * start[1]


def test_adanorm_accumulates_over_all_leaves_before_it_steps():
    rule, gradient = AdaNorm(jnp.array(1e-9)), {"a": jnp.array([3e6]), "b": jnp.array([4e6])}
    first, state = rule.update(gradient, rule.init(gradient))
    second, _ = rule.update(gradient, state)
    assert_allclose([first["a"], first["b"]], [[-0.6], [-0.8]])
    assert_allclose(second["b"], -0.8 / np.sqrt(2))
