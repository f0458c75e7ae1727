"""One outer step of RHGD on an SPD network of sizes 400, 100, 20, 5, in float32.

Each level has 87 synthetic matrices of 7 classes, as many as the AdaRHD paper uses. The peer is the
same step in eager PyTorch with Geoopt, and also computes the features only once.
"""

import functools
import time

import geoopt
import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import jaxopt_rbo as rbo
from experiments import report, spdnet_robustness
from experiments.benchmarks.measure import fastest
from experiments.spd_data import Samples

SIZES, COUNT, CLASSES = (400, 100, 20, 5), 87, 7
RATE, LOWER_STEPS, CG_STEPS = 0.05, 20, 10


def _features(weights: list[Tensor], matrices: Tensor) -> Tensor:
    for layer, weight in enumerate(weights, 1):
        values, vectors = torch.linalg.eigh((matrices @ weight).mT @ weight)
        values = values.log() if layer == len(weights) else values.clamp(min=1e-4)
        matrices = vectors * values[:, None] @ vectors.mT
    return matrices[:, *np.triu_indices(SIZES[-1])]


def torch_step(weights: list[Tensor], head: Tensor, sets: list[list[Tensor]]) -> list[Tensor]:
    weights = [weight.detach().requires_grad_() for weight in weights]
    train, validation = (_features(weights, matrices) for matrices, _ in sets)

    def lower(features: Tensor, head: Tensor) -> Tensor:
        return (
            cross_entropy(features @ head, sets[0][1]) + spdnet_robustness.RIDGE * (head**2).sum()
        )

    head = head.detach().requires_grad_()
    for _ in range(LOWER_STEPS):
        (gradient,) = torch.autograd.grad(lower(train.detach(), head), head)
        head = (head - RATE * gradient).detach().requires_grad_()
    value = cross_entropy(validation @ head, sets[1][1])
    (residual,) = torch.autograd.grad(value, head, retain_graph=True)
    (gradient,) = torch.autograd.grad(lower(train, head), head, create_graph=True)
    v, direction = torch.zeros_like(head), residual
    for _ in range(CG_STEPS):
        (product,) = torch.autograd.grad(gradient, head, direction, retain_graph=True)
        squared = (residual**2).sum()
        alpha = squared / (direction * product).sum()
        v, residual = v + alpha * direction, residual - alpha * product
        direction = residual + (residual**2).sum() / squared * direction
    slopes = torch.autograd.grad(value - (gradient * v).sum(), weights)
    stiefel = geoopt.EuclideanStiefel()
    with torch.no_grad():
        return [
            stiefel.retr(w, -RATE * stiefel.egrad2rgrad(w, e))
            for w, e in zip(weights, slopes, strict=True)
        ]


def main(seeds: int) -> None:
    rng = np.random.default_rng(0)
    roots = rng.standard_normal((2, COUNT, SIZES[0], SIZES[0]), np.float32)
    sets = [Samples(r @ r.mT / SIZES[0], rng.integers(0, CLASSES, COUNT)) for r in roots]
    net = rbo.nn.SPDNet(SIZES, key=jax.random.key(0))
    head = rng.standard_normal((net.out_features, CLASSES), np.float32)
    tx = rbo.rhgd(RATE, LOWER_STEPS, linear_tol=0, max_linear_steps=CG_STEPS)
    params, data = jax.device_put(((net, head), tuple(sets)))
    ours = functools.partial(
        tx.update,
        None,
        tx.init(params),
        params,
        problem=spdnet_robustness.PROBLEM,
        args=data,
        has_aux=True,
    )
    weights = [torch.tensor(np.asarray(weight)) for weight in jax.tree.leaves(net)]
    tensors = [[torch.from_numpy(array) for array in samples] for samples in sets]
    peer = functools.partial(torch_step, weights, torch.from_numpy(head), tensors)

    ((moves, _), _), first = report.timed(ours)
    for move, old, new in zip(jax.tree.leaves(moves), weights, peer(), strict=True):
        if np.linalg.norm(move - (new - old).numpy()) > 0.05 * np.linalg.norm(move):
            raise RuntimeError("The two steps differ.")
    theirs = fastest(peer)
    time.sleep(0.5)  # PyTorch's threads spin for a while after their last call.
    later = fastest(ours)
    report.print_table(
        "One outer step of an SPD network",
        ["first call ms", "ms", "PyTorch ms", "ratio"],
        [
            [
                *(f"{1e3 * seconds:.0f}" for seconds in (first, later, theirs)),
                f"{theirs / later:.1f}",
            ]
        ],
    )
