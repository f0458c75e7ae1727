"""`rbo.search` beside random search and Optuna's default sampler, on twelve tuning tasks.

Every method starts from the same random point. The peers answer with their best trial. A noisy
task's answer is judged by the mean of ten fresh runs.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np
import optuna
from scipy.stats import rankdata

import jaxopt_rbo as rbo
from experiments import report
from experiments.tuning_tasks import TASKS, Task

BUDGETS = (10, 20, 50, 200)
_JUDGING_SEEDS = range(10)

Loss = Callable[[np.ndarray], float]


def _drawn(task: Task, seed: int) -> np.ndarray:
    """Uniform points; the first is every method's start."""
    low, high, is_log = np.transpose(task.ranges)
    shares = np.random.default_rng(seed).uniform(size=(BUDGETS[-1], len(low)))
    ratio = high / np.where(is_log, low, 1)
    return np.where(is_log, low * ratio**shares, low + (high - low) * shares)


def _loss(task: Task, seed: int) -> Loss:
    seeds = itertools.count(1000 * (seed + 1))
    return lambda x: task.loss(x, next(seeds))


def _best_trials(points: np.ndarray, values: list[float]) -> list[np.ndarray]:
    return [points[np.argmin(values[:budget])] for budget in BUDGETS]


def ours(task: Task, seed: int) -> list[np.ndarray]:
    (low, high, is_log), start = np.transpose(task.ranges), _drawn(task, seed)[0]
    options = {"bounds": (low, high), "log_scale": is_log > 0, "key": jax.random.key(seed)}
    return [
        np.asarray(rbo.search(_loss(task, seed), start, budget=n, **options).x) for n in BUDGETS
    ]


def random_search(task: Task, seed: int) -> list[np.ndarray]:
    points = _drawn(task, seed)
    return _best_trials(points, list(map(_loss(task, seed), points)))


def tpe(task: Task, seed: int) -> list[np.ndarray]:
    loss, points = _loss(task, seed), []

    def objective(trial: optuna.Trial) -> float:
        ranges = enumerate(task.ranges)
        points.append([trial.suggest_float(str(k), a, b, log=log) for k, (a, b, log) in ranges])
        return loss(np.array(points[-1]))

    optuna.logging.disable_default_handler()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({str(k): value for k, value in enumerate(_drawn(task, seed)[0])})
    study.optimize(objective, BUDGETS[-1])
    return _best_trials(np.array(points), [trial.values[0] for trial in study.trials])


METHODS = {"ours": ours, "Optuna": tpe, "random": random_search}


def losses(method: str, name: str, seeds: int) -> np.ndarray:
    """By seed and budget."""
    task = TASKS[name]

    def judged(x: np.ndarray) -> float:
        return float(np.mean([task.loss(x, k) for k in (_JUDGING_SEEDS if task.is_noisy else [0])]))

    return np.array([list(map(judged, METHODS[method](task, seed))) for seed in range(seeds)])


def print_tables(found: np.ndarray) -> None:
    """From losses by method, task, seed and budget."""
    medians, ranks = np.median(found, 2), rankdata(found, axis=0).mean((1, 2))
    rows = [
        [name, len(task.ranges), "yes" if task.is_noisy else "no"]
        + [" / ".join(f"{loss:.3f}" for loss in three) for three in medians[:, k].T]
        for k, (name, task) in enumerate(TASKS.items())
    ]
    rows.append(
        ["mean rank", "", "", *(" / ".join(f"{r:.2f}" for r in three) for three in ranks.T)]
    )
    rows.append(["tasks worse than random", "", "", *np.sum(medians[0] > medians[2], 0)])
    header = ["task", "parameters", "noisy", *(f"budget {budget}" for budget in BUDGETS)]
    report.print_table(f"Median held-out loss: {' / '.join(METHODS)}", header, rows)


def main(seeds: int) -> None:
    jax.config.update("jax_enable_x64", True)
    print_tables(np.array([[losses(m, name, 2 * seeds) for name in TASKS] for m in METHODS]))
