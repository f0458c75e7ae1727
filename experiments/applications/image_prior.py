"""Learn orthonormal filters for denoising from 24 patches, and apply them to unseen photographs."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import dct
from skimage import color, data, restoration, transform
from skimage.util import img_as_float32, view_as_windows

import jaxopt_rbo as rbo
from experiments import report

NOISE, WIDTH = 0.1, 5
TRAIN, TEST = ("astronaut", "coffee", "rocket", "coins"), ("camera", "chelsea", "text")


class Prior(NamedTuple):
    mixing: Array
    """Each column combines the cosine filters, all but the constant one."""
    log_weights: Array
    log_scales: Array

    @property
    def width(self) -> int:
        return math.isqrt(len(self.mixing) + 1)

    @property
    def filters(self) -> Array:
        waves = dct(np.eye(self.width, dtype=np.float32), norm="ortho")
        return np.kron(waves, waves)[:, 1:] @ self.mixing


def energy(prior: Prior, images: Array, noisy: Array, _: Array | None = None) -> Array:
    """A field of experts (Roth and Black, 2005), plus the distance to the noisy images."""
    width = prior.width
    rows, columns = (size - width + 1 for size in images.shape[1:])
    # On a CPU, one product with the shifted images is several times quicker than a convolution.
    shifted = [images[:, i : i + rows, j : j + columns] for i, j in np.ndindex(width, width)]
    filters = prior.filters * jnp.exp(-prior.log_scales)
    penalties = jnp.log1p((filters.T @ jnp.stack(shifted).reshape(width**2, -1)) ** 2).sum(1)
    return jnp.sum((images - noisy) ** 2) / 2 + jnp.exp(prior.log_weights) @ penalties


def error(prior: Prior, images: Array, _: Array, clean: Array) -> Array:
    """Without the margins, which fewer filters cover."""
    inside = slice(prior.width - 1, 1 - prior.width)
    return jnp.mean((images - clean)[:, inside, inside] ** 2)


def cosine_prior(width: int = WIDTH) -> Prior:
    ones = jnp.ones(width**2 - 1, jnp.float32)
    return Prior(jnp.diag(ones), -8 * ones, -3 * ones)


def learn(start: Prior, noisy: np.ndarray, clean: np.ndarray) -> rbo.Solution:
    problem = rbo.Bilevel(error, energy, x_manifold={"mixing": rbo.Stiefel()})
    return rbo.solve(problem, start, noisy, (noisy, clean), max_steps=500)


def denoised(prior: Prior, noisy: Array) -> Array:
    padded = jnp.pad(noisy, WIDTH, "reflect")[None]
    sol = rbo.minimize(
        lambda images: energy(prior, images, padded), padded, tol=0.01, max_steps=300
    )
    return sol.x[0, WIDTH:-WIDTH, WIDTH:-WIDTH]


def photograph(name: str) -> np.ndarray:
    """In grey, at half its size."""
    image = img_as_float32(getattr(data, name)())
    return transform.rescale(color.rgb2gray(image) if image.ndim == 3 else image, 0.5)


def patches(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    windows = [view_as_windows(photograph(name), size) for name in TRAIN] * count
    return np.stack([w[rng.integers(len(w)), rng.integers(w.shape[1])] for w in windows[:count]])


def with_noise(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return images + NOISE * rng.standard_normal(images.shape, np.float32)


def psnr(method: Callable[[np.ndarray], Array], noisy: list, clean: list) -> float:
    errors = [np.mean((method(a) - b) ** 2) for a, b in zip(noisy, clean, strict=True)]
    return float(np.mean(-10 * np.log10(errors)))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options = report.seeds_for(__doc__, "image_prior", argv)
    scores, unseen = collections.defaultdict(list), [photograph(name) for name in TEST]
    for seed in range(options.seeds):
        rng = np.random.default_rng(seed)
        clean = patches(rng, 24, 40)
        sol = learn(cosine_prior(), with_noise(clean, rng), clean)
        print(f"Seed {seed}: {sol.status} after {sol.steps} steps")
        noisy = [with_noise(image, rng) for image in unseen]
        variations = [
            lambda image, weight=weight: restoration.denoise_tv_chambolle(image, weight, eps=1e-5)
            for weight in np.geomspace(0.04, 0.16, 9)
        ]
        methods = {
            # Its weight is chosen on the test images themselves.
            "total variation": max(variations, key=lambda method: psnr(method, noisy, unseen)),
            "learned prior": lambda image, prior=sol.x: denoised(prior, image),
        }
        for name, method in methods.items():
            scores[name].append(psnr(method, noisy, unseen))

    figure, (left, middle, right) = report.panels(3)
    report.dots(left, scores, "PSNR in dB")
    shown = [noisy[0], methods["total variation"](noisy[0]), methods["learned prior"](noisy[0])]
    report.picture(middle, np.hstack([image[20:170, 70:170] for image in shown]).clip(0, 1))
    middle.set(title="Noisy, total variation and learned")
    tiles = np.pad(
        np.asarray(sol.x.filters).T.reshape(4, 6, WIDTH, WIDTH), [(0, 0)] * 2 + [(1, 0)] * 2
    )
    report.picture(right, np.block([list(row) for row in tiles]))
    right.set(title="The filters")
    means = report.print_scores("PSNR on unseen photographs, in dB", scores)
    report.save(figure, options.figure)
    return means


if __name__ == "__main__":
    main()
