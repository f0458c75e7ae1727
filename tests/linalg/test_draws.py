import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxopt_rbo.linalg.draws import normal, seed_at, seed_from


def test_draws_are_normal_and_unrelated_across_entries_steps_and_keys():
    def stream(key):
        steps = jnp.arange(400)
        return jax.vmap(lambda t: normal(seed_at(seed_from(key), t), (500,), float))(steps)

    draws = np.asarray(jax.vmap(stream)(jax.vmap(jax.random.key)(jnp.arange(5))))
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    for axis in range(3):
        for a in (draws, (draws**2 - 1) / 2**0.5):
            assert abs(np.mean(a * np.roll(a, 1, axis))) < 4 / draws.size**0.5
    # The Marchenko-Pastur edge, which any pattern in the matrix would pass.
    assert np.linalg.norm(draws[0], 2) < 1.02 * (400**0.5 + 500**0.5)
