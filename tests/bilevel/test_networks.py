"""Networks at the lower level. Each x is judged by training a fresh network with it."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import jaxopt_rbo as rbo
from experiments.applications import digit_network as net
from experiments.applications import distillation, example_weights, image_prior, weight_decay

KEY = jax.random.key(0)


def digits(noise):
    rng, (pixels, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    images = net.Images(jnp.asarray(pixels / 16, np.float32), jnp.asarray(labels))
    train, clean, test = map(images.at, np.split(rng.permutation(len(labels)), [1000, 1200]))
    wrong = rng.random(1000) < noise
    train = train._replace(labels=(train.labels + wrong * rng.integers(1, 10, 1000)) % 10)
    return net.Data(train, clean, test, wrong)


def init(key):
    first, second = jax.random.split(key)
    return [
        (0.17 * jax.random.normal(first, (64, 48), "f4"), jnp.zeros(48, "f4")),
        (0.14 * jax.random.normal(second, (48, 10), "f4"), jnp.zeros(10, "f4")),
    ]


def afresh(lower, x, data, steps=2000):
    return net.trained(lower, x, data, 0, steps, init)[0]


NOISY = digits(0.4)
WEIGHTS = rbo.Bilevel(net.clean_loss, example_weights.weighted)
STACKED = rbo.LevelBatches(np.arange(200).reshape(2, 100), np.arange(1000).reshape(10, 100))


@pytest.mark.parametrize(
    "options",
    [
        {"batches": NOISY.batches()},
        {"batches": STACKED, "tol": 1e-3},
        {"batches": NOISY.batches(), "solver": rbo.damped_soba(optax.adam(1e-3))},
    ],
    ids=["sampled", "stacked", "the user's optimiser"],
)
def test_weights_find_the_wrong_labels(options):
    start = np.zeros(1000, np.float32)
    sol = rbo.solve(WEIGHTS, start, init(KEY), (NOISY,), key=KEY, **options)
    assert sol.status.name in ("SETTLED", "MAX_STEPS", "LOWER_LAGGING")
    assert roc_auc_score(NOISY.wrong, -sol.x) > 0.93
    before, after = (afresh(WEIGHTS.lower, x, NOISY) for x in (start, sol.x))
    assert net.accuracy(after, NOISY.test) > 0.9 > 0.8 > net.accuracy(before, NOISY.test)


def test_without_batches_a_network_goes_on_damped():
    problem = rbo.Bilevel(
        lambda x, y: net.clean_loss(x, y, jnp.arange(200), NOISY),
        lambda x, y: WEIGHTS.lower(x, y, jnp.arange(500), NOISY),
    )
    start = np.zeros(500, np.float32), init(KEY)
    sol = rbo.solve(problem, *start, history=True)
    assert sol.status == rbo.Status.DAMPED
    assert not sol.converged
    assert roc_auc_score(NOISY.wrong[:500], -sol.x) > 0.85
    assert sol.history.value[-1] < sol.history.value[1] / 2


@pytest.mark.parametrize("start", [-10, -7, -4])
def test_weight_decay_comes_near_the_best_of_a_grid(start):
    def loss(log_decay):
        network = afresh(weight_decay.decayed, np.float32(log_decay), NOISY, 6000)
        return net.losses(network, NOISY.clean).mean()

    problem = rbo.Bilevel(net.clean_loss, weight_decay.decayed)
    sol = rbo.solve(
        problem, np.float32(start), init(KEY), (NOISY,), batches=NOISY.batches(), key=KEY
    )
    assert sol.status == rbo.Status.SETTLED
    assert_allclose(sol.value, net.losses(sol.y, NOISY.clean).mean(), rtol=0.15)
    assert loss(sol.x) < 1.15 * min(map(loss, (-7, -6, -5))) < min(loss(-10), loss(-4))


@pytest.mark.parametrize("solver", [None, rbo.unrolling(optax.adam(1e-2))])
def test_distilled_images_beat_the_class_means(solver):
    data = digits(0)
    classes = [data.train.pixels[data.train.labels == label] for label in range(10)]
    real, means = (
        jnp.stack([pick(c) for c in classes]) for pick in (lambda c: c[0], lambda c: c.mean(0))
    )
    # Without a penalty, an idle unit has a gradient of zero, where Adam has no derivative.
    fit = lambda x, y, *_: net.losses(y, net.Images(x, jnp.arange(10))).mean()  # noqa: E731
    sol = rbo.solve(
        rbo.Bilevel(distillation.on_real, fit),
        real,
        init,
        (data,),
        batches=rbo.LevelBatches(data.train.draw, None),
        key=KEY,
        solver=solver,
        max_steps=1000,
    )
    ours, theirs = (net.accuracy(afresh(fit, x, data), data.test) for x in (sol.x, means))
    assert ours > theirs + (0.02 if solver is None else 0)


@pytest.mark.parametrize(("steps", "last"), [(12, 12), (12, 4), (7, 7)])
def test_unrolling_differentiates_the_last_steps_from_a_fresh_start(steps, last):
    problem = rbo.Bilevel(lambda x, y: (y, y), lambda x, y: (y - x) ** 2 / 2)
    solver = rbo.unrolling(optax.sgd(0.1), optax.sgd(0.0), steps=steps, last=last)
    options = {"solver": solver, "key": KEY, "max_steps": 400, "history": True, "has_aux": True}
    sol = rbo.solve(problem, 0.0, jax.random.normal, **options)
    assert_allclose(sol.grad_norm, 1 - 0.9**last)
    assert_allclose(np.std(sol.history.aux), 0.9**steps, rtol=0.15)


def test_unrolling_holds_few_steps_in_memory():
    def temporaries(steps):
        problem = rbo.Bilevel(lambda x, y: y.sum(), lambda x, y: jnp.cosh(x * y).sum())
        solver = rbo.unrolling(optax.sgd(0.1), steps=steps)
        run = jax.jit(lambda x: rbo.solve(problem, x, np.ones(10_000), solver=solver).x)
        return run.lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(400) < 6 * temporaries(16)


def test_a_learned_image_prior_improves_on_its_start():
    rng = np.random.default_rng(0)
    clean, unseen = (image_prior.patches(rng, 8, 16) for _ in range(2))
    start = image_prior.cosine_prior(3)
    sol = image_prior.learn(start, image_prior.with_noise(clean, rng), clean)
    noisy = image_prior.with_noise(unseen, rng)
    before, after = (
        image_prior.psnr(
            lambda image, prior=prior: image_prior.denoised(prior, image), noisy, unseen
        )
        for prior in (start, sol.x)
    )
    assert after > before + 0.5
    assert rbo.Stiefel().contains(sol.x.mixing)


def in_equinox():
    class Model(eqx.Module):
        first: eqx.nn.Linear
        norm: eqx.nn.BatchNorm
        last: eqx.nn.Linear

        def __init__(self):
            self.first, self.last = eqx.nn.Linear(64, 32, key=KEY), eqx.nn.Linear(32, 10, key=KEY)
            self.norm = eqx.nn.BatchNorm(32, "rows", mode="batch")

    def apply(model, state, pixels, key):
        def one(row, state):
            return model.norm(model.first(row), state, inference=key is None)

        hidden, state = jax.vmap(one, (0, None), (0, None), "rows")(pixels, state)
        hidden = eqx.nn.Dropout(0.1)(jax.nn.relu(hidden), key=key, inference=key is None)
        return jax.vmap(model.last)(hidden), state

    return apply, *eqx.nn.make_with_state(Model)()


def in_linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, pixels, testing):
            hidden = nn.relu(nn.BatchNorm(testing)(nn.Dense(32)(pixels)))
            return nn.Dense(10)(nn.Dropout(0.1)(hidden, testing))

    def apply(params, state, pixels, key):
        rngs = {} if key is None else {"dropout": key}
        variables = {"params": params, **state}
        return Model().apply(variables, pixels, key is None, rngs=rngs, mutable=["batch_stats"])

    state = Model().init(KEY, NOISY.clean.pixels, True)
    return apply, state.pop("params"), state


def in_nnx():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(64, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.relu
    model = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(32, 10, rngs=rngs))
    graph, params, state = nnx.split(model, nnx.Param, ...)

    def apply(params, state, pixels, key):
        model = nnx.merge(graph, params, state, copy=True)
        (model.eval if key is None else model.train)()
        return model(pixels), nnx.split(model, nnx.Param, ...)[2]

    return apply, params, state


def with_state(apply):
    # Far from standard, so that stale statistics are of no use.
    def fit(y, state, images, key):
        outputs, state = apply(y, state, 20 * images.pixels + 10, key)
        return optax.softmax_cross_entropy_with_integer_labels(outputs, images.labels), state

    def lower(x, y, state, batch):
        losses, state = fit(y, state, NOISY.train.at(batch[0]), batch[1])
        return jnp.mean(jax.nn.sigmoid(x[batch[0]]) * losses), state

    def draw(key):
        first, second = jax.random.split(key)
        return NOISY.train.draw(first), second

    upper = lambda x, y, state, key: fit(y, state, NOISY.clean, key)[0].mean()  # noqa: E731
    return rbo.Bilevel(upper, lower), rbo.LevelBatches(lambda key: key, draw)


@pytest.mark.parametrize("make", [in_equinox, in_linen, in_nnx])
def test_batch_norm_and_dropout(make):
    apply, y0, state = make()
    problem, batches = with_state(apply)
    start = np.zeros(1000, np.float32)
    sol = rbo.solve(problem, start, y0, batches=batches, key=KEY, model_state=state, max_steps=3000)

    def accuracy(state):
        outputs, _ = apply(sol.y, state, 20 * NOISY.test.pixels + 10, None)
        return np.mean(outputs.argmax(-1) == NOISY.test.labels)

    assert accuracy(sol.model_state) > 0.8 > 0.7 > accuracy(state)
    assert roc_auc_score(NOISY.wrong, -sol.x) > 0.85


@pytest.mark.parametrize("make", [in_equinox, in_linen, in_nnx])
def test_statistics_inside_y_are_refused(make):
    _, *y0 = make()
    value = lambda x, y, batch: x * optax.tree.norm(eqx.filter(y[0], eqx.is_array))  # noqa: E731
    with pytest.raises(ValueError, match="model_state="):
        rbo.solve(rbo.Bilevel(value, value), 1.0, y0, batches=np.zeros(2))


@pytest.mark.parametrize(
    ("y0", "lower", "options", "message"),
    [
        (
            {"w": 0.0, "mean": 0.0},
            lambda x, y, _: (y["w"] - x) ** 2,
            {},
            "y0.mean cannot be learned",
        ),
        (0.0, lambda x, y, *_: (y - x) ** 2, {"model_state": 0.0}, "must return a pair"),
        (0.0, lambda x, y, *_: ((y - x) ** 2, [y]), {"model_state": 0.0}, "structure and shapes"),
        (0.0, None, {"model_state": 0.0, "solver": rbo.adarhd()}, "needs rbo.damped_soba"),
        (jax.random.normal, None, {}, "pass key="),
        (jax.random.normal, None, {"key": KEY, "solver": rbo.damped_soba()}, "needs rbo.unrolling"),
        (lambda key: jnp.zeros(2), None, {"key": KEY}, "y0 ignores its key"),
    ],
)
def test_misuse_is_named(y0, lower, options, message):
    upper = lambda x, y, *_: optax.tree.sum(y)  # noqa: E731
    with pytest.raises((TypeError, ValueError), match=message):
        rbo.solve(rbo.Bilevel(upper, lower or upper), 1.0, y0, batches=np.zeros(2), **options)


def test_a_training_that_cannot_reach_raw_targets_lags():
    def fit(y, inputs, targets):
        return jnp.mean((net.logits(y, inputs) - targets) ** 2)

    inputs = NOISY.clean.pixels
    problem = rbo.Bilevel(
        lambda x, y: fit(y, inputs, 1e4), lambda x, y: fit(y, inputs[:5], 1e4 + x)
    )
    sol = rbo.solve(problem, np.zeros((5, 10), "f4"), init, key=KEY, max_steps=600)
    assert sol.value > 0.5e8
    assert sol.status == rbo.Status.LOWER_LAGGING
