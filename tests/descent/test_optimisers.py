"""Every optimiser of optax under `rbo.riemannian`: it finds the minimum, or is refused by name."""

import numpy as np
import optax
import scipy.linalg

import jaxopt_rbo as rbo

MATRIX, START = np.random.default_rng(0).normal(size=(5, 3)), {"w": np.eye(5, 3)}
SOLUTION, STEPS = scipy.linalg.polar(MATRIX)[0], 2000
STIEFEL, RATE = rbo.Stiefel(), optax.cosine_decay_schedule(0.05, STEPS)
