"""Twelve standard Bayesian models, written in NumPyro.

The eight schools are from Rubin (1981), and the breast cancer and diabetes data from scikit-learn.
All other data are simulated. The constants of `rbo.infer` were chosen on the first four models.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import plate, sample
from numpyro.infer.util import initialize_model
from sklearn.datasets import load_breast_cancer, load_diabetes

from experiments.posteriors import Posterior, standardised

Model = Callable[[], None]


def eight_schools(centred: bool) -> None:
    effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", 8):
        if centred:
            theta = sample("theta", dist.Normal(mu, tau))
        else:
            theta = mu + tau * sample("z", dist.Normal())
        sample("y", dist.Normal(theta, errors), obs=effects)


def poisson_mixed() -> None:
    """600 counts in 60 groups, each with a correlated intercept and slope; non-centred."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(60), 10)
    design = np.column_stack([np.ones(600), rng.normal(size=600)])
    truth = rng.multivariate_normal([1, 0.3], [[0.5, 0.14], [0.14, 0.16]], 60)
    counts = rng.poisson(np.exp(np.sum(design * truth[group], 1)))
    fixed = sample("fixed", dist.Normal(0, 5).expand([2]).to_event())
    spreads = sample("spreads", dist.HalfNormal(2).expand([2]).to_event())
    root = sample("root", dist.LKJCholesky(2, 2.0))
    z = sample("z", dist.Normal().expand([60, 2]).to_event())
    effects = fixed + z @ (spreads[:, None] * root).T
    sample("y", dist.Poisson(jnp.exp(jnp.sum(design * effects[group], 1))).to_event(), obs=counts)


def logistic() -> None:
    features, labels = _data(load_breast_cancer)
    weights = sample("weights", dist.Normal(0, 2.5).expand([30]).to_event())
    logits = features @ weights + sample("intercept", dist.Normal(0, 5))
    sample("y", dist.Bernoulli(logits=logits).to_event(), obs=labels)


def stochastic_volatility() -> None:
    rng = np.random.default_rng(1)
    returns = 0.01 * np.exp(np.cumsum(0.12 * rng.normal(size=200))) * rng.standard_t(8, 200)
    step, freedom = sample("step", dist.Exponential(10)), sample("nu", dist.Exponential(0.1))
    walk = sample("walk", dist.GaussianRandomWalk(step, 200))
    sample("y", dist.StudentT(freedom, 0, 0.01 * jnp.exp(walk)).to_event(), obs=returns)


def varying_intercepts() -> None:
    """A centred hierarchy like that of the radon study: 900 readings in 85 unequal groups."""
    rng = np.random.default_rng(2)
    group, floor = rng.choice(85, 900, p=rng.dirichlet(np.ones(85))), rng.integers(2, size=900)
    readings = rng.normal(1.5, 0.35, 85)[group] - 0.7 * floor + 0.75 * rng.normal(size=900)
    mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfCauchy(1))
    slope, noise = sample("slope", dist.Normal(0, 10)), sample("noise", dist.HalfCauchy(1))
    levels = sample("levels", dist.Normal(mu, tau).expand([85]).to_event())
    sample("y", dist.Normal(levels[group] + slope * floor, noise).to_event(), obs=readings)


def horseshoe() -> None:
    features, targets = _data(load_diabetes)
    overall, noise = sample("overall", dist.HalfCauchy(0.1)), sample("noise", dist.HalfNormal(1))
    with plate("features", 10):
        weights = overall * sample("local", dist.HalfCauchy(1)) * sample("z", dist.Normal())
    sample("y", dist.Normal(features @ weights, noise).to_event(), obs=standardised(targets))


def gaussian_process() -> None:
    """A latent process at 40 sites, whitened, under Poisson counts."""
    sites = np.linspace(0, 10, 40)
    counts = np.random.default_rng(3).poisson(np.exp(1.5 + np.sin(sites)))
    length, height = sample("length", dist.InverseGamma(5, 8)), sample("height", dist.HalfNormal(2))
    kernel = jnp.exp(-(((sites[:, None] - sites) / length) ** 2) / 2) + 1e-3 * jnp.eye(40)
    z = sample("z", dist.Normal().expand([40]).to_event())
    rates = jnp.exp(sample("level", dist.Normal(0, 3)) + height * jnp.linalg.cholesky(kernel) @ z)
    sample("y", dist.Poisson(rates).to_event(), obs=counts)


def item_response() -> None:
    """Two parameters for each of 20 items, and an ability for each of 100 people."""
    rng = np.random.default_rng(4)
    logits = rng.lognormal(0, 0.4, 20) * (rng.normal(size=(100, 1)) - rng.normal(size=20))
    answers = (rng.logistic(size=(100, 20)) < logits).astype(int)
    ability = sample("ability", dist.Normal().expand([100, 1]).to_event())
    spread = sample("spread", dist.HalfNormal(2))
    difficulty = sample("difficulty", dist.Normal(0, spread).expand([20]).to_event())
    sharpness = sample("sharpness", dist.LogNormal(0, 0.5).expand([20]).to_event())
    sample("y", dist.Bernoulli(logits=sharpness * (ability - difficulty)).to_event(), obs=answers)


def poisson() -> None:
    rng = np.random.default_rng(5)
    features, exposure = rng.normal(size=(1000, 12)), rng.uniform(10, 1000, 1000)
    counts = rng.poisson(exposure * np.exp(features @ rng.normal(0, 0.25, 12) - 4))
    weights = sample("weights", dist.Normal().expand([12]).to_event())
    rates = exposure * jnp.exp(features @ weights + sample("intercept", dist.Normal(0, 10)))
    sample("y", dist.Poisson(rates).to_event(), obs=counts)


def negative_binomial() -> None:
    rng = np.random.default_rng(6)
    features = rng.normal(size=(500, 8)) + rng.normal(size=(500, 1))
    counts = rng.poisson(rng.gamma(2, 0.5, 500) * np.exp(2 + features @ rng.normal(0, 0.2, 8)))
    weights = sample("weights", dist.Normal().expand([8]).to_event())
    means = jnp.exp(features @ weights + sample("intercept", dist.Normal(0, 5)))
    shape = sample("shape", dist.Exponential(0.5))
    sample("y", dist.NegativeBinomial2(means, shape).to_event(), obs=counts)


def robust_regression() -> None:
    """Student-t errors around the diabetes scores in their raw units, from 25 to 346."""
    features, targets = _data(load_diabetes)
    weights = sample("weights", dist.Normal(0, 50).expand([10]).to_event())
    means = features @ weights + sample("intercept", dist.Normal(0, 500))
    noise, freedom = sample("noise", dist.HalfNormal(100)), sample("nu", dist.Gamma(2, 0.1))
    sample("y", dist.StudentT(freedom, means, noise).to_event(), obs=targets)


def _data(load: Callable[..., tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    features, targets = load(return_X_y=True)
    return standardised(features), targets


MODELS: dict[str, Model] = {
    "eight schools, centred": functools.partial(eight_schools, True),
    "Poisson mixed": poisson_mixed,
    "logistic": logistic,
    "stochastic volatility": stochastic_volatility,
    "eight schools, non-centred": functools.partial(eight_schools, False),
    "varying intercepts": varying_intercepts,
    "horseshoe": horseshoe,
    "Gaussian process": gaussian_process,
    "item response": item_response,
    "Poisson": poisson,
    "negative binomial": negative_binomial,
    "robust regression": robust_regression,
}


def posterior_of(model: Model) -> Posterior:
    """The density of the unconstrained variables as one vector, in the order of their names."""
    info = initialize_model(jax.random.key(0), model)
    start, unravel = ravel_pytree(info.param_info.z)

    def log_density(w: Array) -> Array:
        return -info.potential_fn(unravel(w))

    return Posterior(log_density, start.size, ())


def start_of(posterior: Posterior, seed: int) -> np.ndarray:
    """Uniform in [-2, 2], as NumPyro and Stan start."""
    return np.random.default_rng(seed).uniform(-2, 2, posterior.size)
