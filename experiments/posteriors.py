"""Posteriors of three models of real data, and a mixture of Student-t densities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from sklearn.datasets import load_diabetes, load_wine

from experiments.landscapes import breast_cancer, logistic


class Posterior(NamedTuple):
    log_density: Callable[..., Array]
    size: int
    args: tuple[Any, ...]

    def elbo(self, q: Any) -> float:
        """That of a distribution with `sample(key, n)` and `log_prob(x)`, from 20,000 points."""
        return float(_elbo(self.log_density, self.args, q))


@eqx.filter_jit
def _elbo(log_density: Callable[..., Array], args: tuple[Any, ...], q: Any) -> Array:
    points = q.sample(jax.random.key(99), 20_000)
    return jax.lax.map(
        lambda w: log_density(w, *args) - q.log_prob(w), points, batch_size=1000
    ).mean()


def cancer_density(w: Array, signed: Array) -> Array:
    return -logistic(w, signed)


def diabetes_density(w: Array, features: Array, targets: Array) -> Array:
    """Student-t regression; the noise's and the prior's scales are unknown, and log-normal."""
    weights, log_noise, log_prior = w[:-2], w[-2], w[-1]
    residuals = (features @ weights - targets) * jnp.exp(-log_noise)
    fit = jax.scipy.stats.t.logpdf(residuals, 4).sum() - len(targets) * log_noise
    prior = jax.scipy.stats.norm.logpdf(weights, 0, jnp.exp(log_prior)).sum()
    return fit + prior + jax.scipy.stats.norm.logpdf(w[-2:]).sum()


def wine_density(w: Array, features: Array, labels: Array) -> Array:
    """Softmax regression with a standard normal prior."""
    logs = jax.nn.log_softmax(features @ w.reshape(-1, 3))
    return jnp.sum(logs * labels) + jax.scipy.stats.norm.logpdf(w).sum()


def standardised(a: np.ndarray) -> np.ndarray:
    return (a - a.mean(0)) / a.std(0)


def real_posteriors() -> dict[str, Posterior]:
    """Scikit-learn's breast cancer, diabetes (Efron et al., 2004) and wine (Forina et al.) data."""
    diabetes = tuple(map(standardised, load_diabetes(return_X_y=True)))
    features, labels = load_wine(return_X_y=True)
    wine = np.column_stack([standardised(features), np.ones(len(labels))]), np.eye(3)[labels]
    return {
        "breast cancer": Posterior(cancer_density, 31, (jnp.asarray(breast_cancer(True)),)),
        "diabetes": Posterior(diabetes_density, 12, jax.device_put(diabetes)),
        "wine": Posterior(wine_density, 42, jax.device_put(wine)),
    }


def student_density(w: Array, means: Array, whiteners: Array) -> Array:
    """An equal mixture of Student-t densities with two degrees of freedom; normalised."""
    count, size = means.shape
    squared = jnp.sum(jnp.einsum("cij,cj->ci", whiteners, w - means) ** 2, -1)
    logs = jnp.log(jnp.diagonal(whiteners, 0, 1, 2)).sum(-1) - (size / 2 + 1) * jnp.log1p(
        squared / 2
    )
    return (
        jax.nn.logsumexp(logs, b=1 / count) + gammaln(size / 2 + 1) - size / 2 * jnp.log(2 * jnp.pi)
    )


def student_mixture(size: int, count: int, seed: int) -> Posterior:
    rng = np.random.default_rng(seed)
    means, roots = rng.uniform(-5, 5, (count, size)), rng.normal(size=(count, size, size))
    scales = 0.9 / size * roots.mT @ roots + np.eye(size)
    whiteners = np.linalg.inv(np.linalg.cholesky(scales))
    return Posterior(student_density, size, jax.device_put((means, whiteners)))
