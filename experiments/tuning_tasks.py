"""Twelve tasks of tuning a scikit-learn model, each with 2 to 8 real parameters.

A task's loss is on held-out rows. A noisy task draws its split, or its model's seed, at each call.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ElasticNet, Ridge, SGDClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import PolynomialFeatures, scale
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

Rows = tuple[np.ndarray, np.ndarray]
Range = tuple[float, float, bool]
"""A parameter's bounds, and whether it is on a log scale."""


class Task(NamedTuple):
    loss: Callable[[np.ndarray, int], float]
    """From the parameters and a seed."""
    ranges: list[Range]
    is_noisy: bool = False


@functools.cache
def _data(name: str) -> Rows:
    if name == "digits":
        pixels, labels = datasets.load_digits(return_X_y=True)
        return pixels[:400], labels[:400]
    if name == "cancer":
        features, labels = datasets.load_breast_cancer(return_X_y=True)
        return scale(features), labels
    if name == "friedman":
        features, targets = datasets.make_friedman1(300, 8, noise=0.5, random_state=0)
    else:
        features, targets = datasets.load_diabetes(return_X_y=True)
    if name == "products":
        features = PolynomialFeatures(2, include_bias=False).fit_transform(scale(features))
    return scale(features), scale(targets)


def _held_out(model: Any, rows: Rows, split: int = 0) -> float:
    """The share of errors, or for a regression the share of the variance that is left."""
    features, targets = rows
    train, test = np.array_split(np.random.default_rng(split).permutation(len(targets)), 2)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(features[train], targets[train])
    return float(1 - model.score(features[test], targets[test]))


def _weighted(weights: np.ndarray) -> Rows:
    features, targets = _data("friedman")
    return features[:, : len(weights)] * weights, targets


def svc(x: np.ndarray, seed: int) -> float:
    return _held_out(SVC(C=x[0], gamma=x[1]), _data("digits"))


def svr(x: np.ndarray, seed: int) -> float:
    return _held_out(SVR(C=x[0], gamma=x[1], epsilon=x[2], max_iter=5000), _data("friedman"))


def elastic_net(x: np.ndarray, seed: int) -> float:
    return _held_out(ElasticNet(x[0], l1_ratio=x[1], max_iter=200), _data("products"))


def kernel_ridge(x: np.ndarray, seed: int) -> float:
    return _held_out(KernelRidge(x[0], kernel="rbf", gamma=1.0), _weighted(x[1:]))


def neighbours(x: np.ndarray, seed: int) -> float:
    return _held_out(KNeighborsRegressor(weights="distance"), _weighted(x))


def polynomial_svr(x: np.ndarray, seed: int) -> float:
    model = SVR(kernel="poly", C=x[0], gamma=x[1], coef0=x[2], epsilon=x[3], max_iter=2000)
    return _held_out(model, _data("diabetes"))


def weighted_svc(x: np.ndarray, seed: int) -> float:
    model = SVC(C=x[0], gamma=x[1], class_weight={0: x[2], 1: 1.0})
    return _held_out(model, _data("cancer"), seed)


def random_features(x: np.ndarray, seed: int) -> float:
    features, targets = _data("friedman")
    lifted = RBFSampler(gamma=x[0], random_state=seed).fit_transform(features)
    return _held_out(Ridge(x[1]), (lifted, targets))


def sgd(x: np.ndarray, seed: int) -> float:
    rates = {
        "learning_rate": "invscaling",
        "eta0": x[2],
        "power_t": x[3],
        "max_iter": 3,
        "tol": None,
    }
    model = SGDClassifier(
        penalty="elasticnet", alpha=x[0], l1_ratio=x[1], random_state=seed, **rates
    )
    return _held_out(model, _data("cancer"), seed)


def tree(x: np.ndarray, seed: int) -> float:
    sizes = {"min_samples_leaf": x[0], "min_samples_split": x[1], "max_features": x[2]}
    return _held_out(
        DecisionTreeRegressor(ccp_alpha=x[3], random_state=seed, **sizes), _data("friedman")
    )


def boosting(x: np.ndarray, seed: int) -> float:
    sizes = {"subsample": x[1], "min_samples_leaf": x[2], "max_features": x[3], "ccp_alpha": x[4]}
    model = GradientBoostingRegressor(
        n_estimators=10, learning_rate=x[0], random_state=seed, **sizes
    )
    return _held_out(model, _data("friedman"))


def network(x: np.ndarray, seed: int) -> float:
    adam = {"learning_rate_init": x[0], "beta_1": 1 - x[1], "beta_2": 1 - x[2], "epsilon": x[3]}
    model = MLPRegressor(hidden_layer_sizes=16, alpha=x[4], max_iter=25, random_state=seed, **adam)
    return _held_out(model, _data("friedman"))


def _logs(low: float, high: float) -> Range:
    return low, high, True


_COST, _WIDTH, _SHARE = _logs(1e-3, 1e3), _logs(1e-6, 10), (0.05, 1.0, False)
TASKS = {
    "SVC": Task(svc, [_COST, _WIDTH]),
    "elastic net": Task(elastic_net, [_logs(1e-4, 10), _SHARE]),
    "SVR": Task(svr, [_COST, _WIDTH, _logs(1e-3, 2)]),
    "polynomial SVR": Task(polynomial_svr, [_COST, _logs(1e-4, 1), (0, 3, False), _logs(1e-3, 2)]),
    "kernel ridge": Task(kernel_ridge, [_logs(1e-6, 10), *[_logs(0.01, 3)] * 6]),
    "neighbours": Task(neighbours, [(0.01, 1, False)] * 8),
    "random features": Task(random_features, [_WIDTH, _logs(1e-8, 100)], True),
    "weighted SVC": Task(weighted_svc, [_COST, _WIDTH, _logs(0.05, 20)], True),
    "SGD": Task(sgd, [_logs(1e-7, 1), _SHARE, _logs(1e-5, 10), _SHARE], True),
    "tree": Task(tree, [_logs(0.005, 0.4), _logs(0.01, 0.8), _SHARE, _logs(1e-5, 0.3)], True),
    "boosting": Task(
        boosting,
        [_logs(0.01, 1.5), (0.2, 1, False), _logs(0.005, 0.4), _SHARE, _logs(1e-6, 0.1)],
        True,
    ),
    "network": Task(
        network,
        [_logs(1e-4, 1), _logs(0.01, 0.9), _logs(1e-4, 0.5), _logs(1e-9, 0.1), _logs(1e-5, 100)],
        True,
    ),
}
