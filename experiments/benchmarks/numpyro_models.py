"""`rbo.infer` beside NumPyro's full-rank guide and NUTS, on twelve models.

The guide takes 20,000 one-sample steps of Adam, at the best of three rates that fade to a
hundredth. Its ELBO less 0.5 is the target, and all fits are judged on 20,000 fresh draws. We run
with the defaults from ten starts in each dtype. Times and errors are for float64.
"""

import functools
import sys
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import optax
from jax import Array
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

import jaxopt_rbo as rbo
from experiments import report
from experiments.numpyro_models import MODELS, posterior_of, start_of
from experiments.posteriors import Posterior

STEPS, RATES, SLACK = 20_000, (0.003, 0.02, 0.1), 0.5


class Peer(NamedTuple):
    elbo: float
    seconds: float
    first_call: float


class _Fitted(NamedTuple):
    q: Any

    def sample(self, key: Array, n: int) -> Array:
        return self.q.sample(key, (n,))

    def log_prob(self, x: Array) -> Array:
        return self.q.log_prob(x)


def guide_fit(posterior: Posterior) -> Peer:
    hidden = numpyro.handlers.block(posterior.log_density)

    def model() -> None:
        support = numpyro.distributions.constraints.real_vector
        flat = numpyro.distributions.ImproperUniform(support, (), (posterior.size,))
        numpyro.factor("density", hidden(numpyro.sample("w", flat)))

    guide = autoguide.AutoMultivariateNormal(model, init_loc_fn=numpyro.infer.init_to_feasible)
    start = SVI(model, guide, optax.adam(lambda _: 0.0), Trace_ELBO())
    state = start.init(jax.random.key(0))

    @jax.jit
    def fit(rate: float) -> Any:
        adam = optax.adam(lambda step: rate * 0.01 ** (step / STEPS))
        svi = SVI(model, guide, adam, Trace_ELBO())
        svi.constrain_fn = start.constrain_fn
        end, _ = jax.lax.scan(lambda s, _: svi.stable_update(s), state, length=STEPS)
        return svi.get_params(end)

    fits, seconds = zip(*(report.timed(functools.partial(fit, r)) for r in RATES), strict=True)
    elbos = [posterior.elbo(_Fitted(guide.get_posterior(params))) for params in fits]
    return Peer(np.nanmax(elbos), min(seconds), seconds[0])


def nuts_moments(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    kernel = NUTS(potential_fn=lambda w: -posterior.log_density(w), target_accept_prob=0.95)
    chain = MCMC(kernel, num_warmup=500, num_samples=2000, progress_bar=False)
    chain.run(jax.random.key(0), init_params=jax.numpy.zeros(posterior.size))
    return np.mean(chain.get_samples(), 0), np.std(chain.get_samples(), 0)


def our_fit(posterior: Posterior, seed: int, max_steps: int | None = None) -> rbo.Solution:
    start, key = start_of(posterior, seed), jax.random.key(seed)
    return rbo.infer(posterior.log_density, start, key=key, max_steps=max_steps)


def gradients_to(target: float, posterior: Posterior, seed: int) -> int:
    """Those of the shortest run that reaches this ELBO, among lengths that grow by half."""
    steps = 0
    while True:
        sol = our_fit(posterior, seed, steps)
        is_near = sol.value > target - 3 * np.asarray(sol.value_error)
        if sol.status != rbo.Status.MAX_STEPS or (
            is_near and posterior.elbo(sol.distribution) >= target
        ):
            return int(sol.counts.gradients)
        steps = max(steps * 3 // 2, 6)


def row(name: str, starts: int, peer: Peer, moments: tuple[np.ndarray, np.ndarray]) -> list[Any]:
    posterior = posterior_of(MODELS[name])
    _, first = report.timed(lambda: our_fit(posterior, 0))
    fits, seconds = zip(
        *(report.timed(functools.partial(our_fit, posterior, k)) for k in range(starts)),
        strict=True,
    )
    with jax.enable_x64(False):
        single = posterior_of(MODELS[name])
        singles = [our_fit(single, seed) for seed in range(starts)]
    widened = [jax.tree.map(lambda a: np.asarray(a, float), s.distribution) for s in singles]
    gains = np.array([posterior.elbo(q) for q in [s.distribution for s in fits] + widened])
    gains -= peer.elbo
    passed = (gains >= -SLACK) & np.array([sol.converged for sol in (*fits, *singles)])
    needed = [gradients_to(peer.elbo - SLACK, posterior, seed) for seed in range(min(starts, 3))]
    in_all = [sol.counts.gradients for sol in fits]
    (mean, spread), q = moments, fits[0].distribution
    ratios = np.sqrt(q.variance) / spread
    return [
        name,
        posterior.size,
        f"{passed.sum()}/{len(passed)}",
        f"{np.median(gains):+.2f} ({gains.min():+.2f})",
        " / ".join(f"{np.median(n) / STEPS:.3f}" for n in (needed, in_all)),
        f"{peer.seconds / np.median(seconds):.1f} ({peer.first_call / first:.1f})",
        f"{np.median([sol.pareto_k for sol in fits]):.1f}",
        f"{np.sqrt(np.mean(((q.mean - mean) / spread) ** 2)):.2f}",
        f"{np.median(ratios):.2f} ({ratios.min():.2f})",
    ]


HEADER = [
    "model",
    "unknowns",
    "converged and on target",
    "ELBO above the guide's (worst)",
    "share of its gradients: to the target / in all",
    "ratio of times (first calls)",
    "Pareto k",
    "error of the means",
    "spread over NUTS's (least)",
]


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, model in MODELS.items():
        posterior = posterior_of(model)
        rows.append(row(name, 2 * seeds, guide_fit(posterior), nuts_moments(posterior)))
        print(*rows[-1], sep="\t", file=sys.stderr)
        jax.clear_caches()
    report.print_table("Twelve NumPyro models", HEADER, rows)
