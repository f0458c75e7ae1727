"""A lasso with a weight for each kind of feature, tuned by the gradient of cross-validation.

The data is the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004): ten measurements,
to which we add their squares and products. It needs scikit-learn.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LassoCV
from sklearn.model_selection import PredefinedSplit, train_test_split
from sklearn.preprocessing import PolynomialFeatures, scale

import jaxopt_rbo as rbo

FOLDS, SPLITS = 5, 10


def error(model: dict[str, Array], inputs: Array, targets: Array, rows: Array) -> Array:
    """The mean squared error of each fold's model on its own rows, averaged over the folds."""
    residuals = model["w"] @ inputs.T + model["b"][:, None] - targets
    return jnp.mean(jnp.mean(residuals**2, axis=1, where=rows))


def features() -> tuple[NDArray, NDArray, NDArray]:
    """The inputs, the targets, and each column's kind: a measurement, a product or a square."""
    measurements, targets = load_diabetes(return_X_y=True)
    expansion = PolynomialFeatures(include_bias=False).fit(measurements)
    kinds = expansion.powers_.sum(1) + expansion.powers_.max(1) - 2
    kept = expansion.powers_[:, 1] < 2  # The square of a binary column only repeats it.
    return scale(expansion.transform(measurements))[:, kept], scale(targets), kinds[kept]


def main() -> None:
    inputs, targets, kinds = features()

    def penalty(log_weights: Array, *data: Array) -> rbo.L1:
        return rbo.L1({"w": jnp.exp(log_weights)[kinds]})

    problem = rbo.Bilevel(
        upper=lambda _, models, x, y, held: error(models, x, y, held),
        lower=lambda _, models, x, y, held: FOLDS * error(models, x, y, ~held) / 2,
        y_penalty=penalty,
    )
    start = {"w": np.zeros((FOLDS, len(kinds))), "b": np.zeros(FOLDS)}
    errors = []
    for seed in range(SPLITS):
        x, test_x, y, test_y = train_test_split(inputs, targets, test_size=0.3, random_state=seed)
        folds = np.arange(len(y)) % FOLDS
        sol = rbo.solve(
            problem, np.full(3, -4.0), start, (x, y, np.eye(FOLDS, dtype=bool)[:, folds])
        )
        prediction = test_x @ sol.y["w"].mean(0) + sol.y["b"].mean()
        peer = LassoCV(cv=PredefinedSplit(folds), max_iter=100_000).fit(x, y)
        errors.append([np.mean((p - test_y) ** 2) for p in (peer.predict(test_x), prediction)])
        print(f"split {seed}: {sol.status}, weights {np.exp(sol.x).round(3)}")
    single, weighted = np.mean(errors, 0)
    print(f"test error, as a share of the variance: LassoCV {single:.3f}, weighted {weighted:.3f}")


if __name__ == "__main__":
    main()
