"""`rbo.infer` beside NumPyro's matching guide on three real posteriors; float64.

NumPyro takes 5,000 steps of Adam with one sample each, at the best of four rates that fade as
`1 / (1 + t / 200)`. Its final ELBO is the target; both are judged on 20,000 fresh samples. We take
the fewest steps, in multiples of 10, that reach it. A Hessian product counts as two gradients.
Figures are medians over the seeds.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import ImproperUniform, constraints
from numpyro.infer import SVI, Trace_ELBO, autoguide

import jaxopt_rbo as rbo
from experiments import report
from experiments.benchmarks.measure import fastest
from experiments.posteriors import Posterior, real_posteriors

STEPS, RATES = 5000, (0.003, 0.01, 0.03, 0.1)
LOW_RANK = functools.partial(autoguide.AutoLowRankMultivariateNormal, rank=5)
GUIDES = {
    "full": (autoguide.AutoMultivariateNormal, rbo.natural.Full()),
    "rank 5: Probed(5, 0)": (LOW_RANK, rbo.natural.Probed(5, 0)),
    "rank 5: Probed(0, 5)": (LOW_RANK, rbo.natural.Probed(0, 5)),
}


class _Adapter(eqx.Module):
    q: Any

    def sample(self, key: Array, n: int) -> Array:
        return self.q.sample(key, (n,))

    def log_prob(self, x: Array) -> Array:
        return self.q.log_prob(x)


def peer_for(
    posterior: Posterior, make_guide: Any
) -> tuple[Callable[..., Any], Callable[..., float]]:
    """A jitted fit from a rate and a key, and the ELBO of its result."""

    def model() -> None:
        w = numpyro.sample("w", ImproperUniform(constraints.real_vector, (), (posterior.size,)))
        numpyro.factor("density", posterior.log_density(w, *posterior.args))

    guide = make_guide(
        model, init_loc_fn=numpyro.infer.init_to_value(values={"w": np.zeros(posterior.size)})
    )
    start = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    state = start.init(jax.random.key(0))

    @jax.jit
    def fit(rate: float, key: Array) -> Any:
        svi = SVI(model, guide, numpyro.optim.Adam(lambda t: rate / (1 + t / 200)), Trace_ELBO())
        svi.constrain_fn = start.constrain_fn
        return svi.get_params(
            jax.lax.scan(lambda s, _: svi.update(s), state._replace(rng_key=key), length=STEPS)[0]
        )

    def elbo(params: Any) -> float:
        return posterior.elbo(_Adapter(guide.get_posterior(params)))

    return fit, elbo


def compare(posterior: Posterior, make_guide: Any, structure: Any, seeds: int) -> list[str]:
    (fit, elbo), keys = peer_for(posterior, make_guide), jax.random.split(jax.random.key(7), seeds)
    _, their_first = report.timed(lambda: fit(RATES[0], keys[0]))
    target, rate = max((np.median([elbo(fit(rate, key)) for key in keys]), rate) for rate in RATES)
    theirs, start = fastest(lambda: fit(rate, keys[0]), 3), jax.device_put(np.zeros(posterior.size))
    ours = functools.partial(
        rbo.infer, posterior.log_density, start, posterior.args, structure=structure
    )
    _, first = report.timed(ours)

    def measure(key: Array) -> tuple[float, ...]:
        whole, steps = ours(key=key), 10
        while (
            steps < 20_000
            and posterior.elbo(ours(key=key, max_steps=steps, tol=0).distribution) < target
        ):
            steps += 10 * (1 + steps // 100)
        run = functools.partial(ours, key=key, max_steps=steps, tol=0)
        costs = [
            int(sol.counts.gradients + 2 * sol.counts.hessian_products) for sol in (run(), whole)
        ]
        return *costs, fastest(run, 3), posterior.elbo(whole.distribution)

    used, in_all, seconds, final = np.median(list(map(measure, keys)), 0)
    ratios = (f"{ratio:.1f}" for ratio in (theirs / seconds, their_first / first))
    return [f"{target:.2f}", f"{used / STEPS:.2f}", *ratios, f"{final:.2f}", f"{in_all:,.0f}"]


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    rows = [
        [name, family, *compare(posterior, *pair, min(seeds, 3))]
        for name, posterior in real_posteriors().items()
        for family, pair in GUIDES.items()
    ]
    header = ["posterior", "family", "its ELBO", "share of gradients", "ratio", "of first calls"]
    report.print_table("To NumPyro's ELBO", [*header, "our own stop: ELBO", "gradients"], rows)
