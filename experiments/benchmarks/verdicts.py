"""How often a minimiser is right, and how often it says so when it is not.

The peers' outcomes are kept under results/verdicts, so only our solver runs a second time.
"""

import argparse
import json
import statistics
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import threadpoolctl

from experiments import raw_regressions, report
from experiments.benchmarks import cutest
from experiments.benchmarks.judge import Judgement, judge
from experiments.benchmarks.minimisers import MINIMISERS, Objective, Run

RESULTS = Path(__file__).parents[2] / "results"
PROBLEMS_IN_MEMORY = 20


class Case(NamedTuple):
    objective: Objective
    start: np.ndarray
    args: tuple
    judge: Callable[[np.ndarray], Judgement]
    bounds: tuple[np.ndarray, np.ndarray] | None = None


class Outcome(NamedTuple):
    size: int
    run: Run
    judgement: Judgement


def regression_names() -> list[str]:
    problems, seeds = raw_regressions.PROBLEMS, raw_regressions.SEEDS
    return [f"{model}-{kind}-{seed}" for model, kind in problems for seed in seeds]


def regression(name: str, dtype: str) -> Case:
    model, kind, seed = name.split("-")
    data = raw_regressions.make(model, kind, int(seed))

    def compare(x: np.ndarray) -> Judgement:
        return Judgement(raw_regressions.loss(model, data, x), raw_regressions.least(model, data))

    return Case(raw_regressions.OBJECTIVES[model], raw_regressions.start(), tuple(data), compare)


def in_units(name: str, dtype: str, decades: int = 0) -> Case:
    """A CUTEst problem, with each unknown in a unit up to so many decades from its own."""
    objective, start = cutest.load(name, dtype)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    units = (10 ** rng.uniform(-decades, decades, start.size)).astype(dtype)
    bounds = (sides := cutest.bounds(name, dtype)) and (sides[0] / units, sides[1] / units)
    return Case(objective, start / units, (units,), lambda x: judge(name, x * units, dtype), bounds)


def in_random_units(name: str, dtype: str) -> Case:
    return in_units(name, dtype, decades=4)


class ProblemSet(NamedTuple):
    title: str
    dtype: str
    names: Callable[[], list[str]]
    case: Callable[[str, str], Case]
    has_bounds: bool = False


PLAIN_SETS = {
    "raw": ProblemSet("regressions with raw columns", "float32", regression_names, regression),
    "small": ProblemSet("small CUTEst problems", "float64", cutest.small, in_units),
    "single": ProblemSet("small CUTEst problems", "float32", cutest.small, in_units),
    "units": ProblemSet(
        "small CUTEst problems in random units", "float64", cutest.small, in_random_units
    ),
    "large": ProblemSet("large CUTEst problems", "float64", cutest.large, in_units),
}
BOUNDED_SETS = {
    key: ProblemSet(f"{size} CUTEst problems with bounds{how}", dtype, names, case, True)
    for key, size, how, dtype, names, case in (
        ("bounded", "small", "", "float64", cutest.small_bounded, in_units),
        ("bounded-single", "small", "", "float32", cutest.small_bounded, in_units),
        (
            "bounded-units",
            "small",
            ", in random units",
            "float64",
            cutest.small_bounded,
            in_random_units,
        ),
        ("bounded-large", "large", "", "float64", cutest.large_bounded, in_units),
    )
}
SETS = PLAIN_SETS | BOUNDED_SETS


def attempt(solver: str, problems: ProblemSet, name: str) -> Outcome:
    minimiser, case = MINIMISERS[solver], problems.case(name, problems.dtype)
    tol = minimiser.tolerances.get(problems.dtype)
    try:
        with jax.enable_x64(problems.dtype == "float64"):
            job = case.objective, case.start, jax.device_put(case.args), tol
            x, run = minimiser.run(*job, case.bounds) if case.bounds else minimiser.run(*job)
    except Exception as error:
        status = f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
        return Outcome(case.start.size, Run(False, status), Judgement(np.nan, np.nan))
    return Outcome(case.start.size, run, case.judge(np.asarray(x)))


class Ledger:
    """A peer's outcomes on a set, one line of JSON each, so that shards can share the file."""

    def __init__(self, solver: str, key: str, fresh: bool):
        self.path: Path | None = None
        self.kept: dict[str, Outcome] = {}
        if (tol := MINIMISERS[solver].tolerances.get(SETS[key].dtype)) is not None:
            self.path = RESULTS / "verdicts" / f"{solver}-{key}-{tol:g}.jsonl"
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not fresh:
                for name, size, run, found in map(json.loads, self.path.read_text().splitlines()):
                    self.kept[name] = Outcome(size, Run(*run), Judgement(*found))

    def add(self, name: str, outcome: Outcome) -> None:
        self.kept[name] = outcome
        if self.path is not None:
            with self.path.open("a") as file:
                file.write(json.dumps([name, *outcome]) + "\n")


def verdict(outcome: Outcome, dtype: str) -> str:
    right = outcome.judgement.is_right(dtype)
    if outcome.run.converged:
        return "right" if right else "FALSE"
    return "unsure" if right else "unsolved"


def describe(solver: str, key: str, name: str, outcome: Outcome) -> str:
    size, run, found = outcome
    return (
        f"{solver} {key:6} {verdict(outcome, SETS[key].dtype):8} {name:21} n={size:<5} "
        f"{run.status:10} steps={run.steps:<5} gradients={run.gradients:<6} "
        f"products={run.products:<6} value={found.value:<15.8g} judge={found.best:.8g}"
    )


def totals(outcomes: Sequence[Outcome], dtype: str) -> list[object]:
    verdicts = [verdict(outcome, dtype) for outcome in outcomes]
    right, false, unsure, unsolved = map(verdicts.count, ("right", "FALSE", "unsure", "unsolved"))
    gradients = [outcome.run.gradients for outcome in outcomes]
    products = sum(outcome.run.products for outcome in outcomes)
    costs = f"{statistics.median(gradients):,.0f}", f"{sum(gradients):,}", f"{products:,}"
    return [right, false, f"{unsure + unsolved} ({unsure})", *costs]


def chosen(names: list[str], options: argparse.Namespace) -> list[str]:
    names = names[::2] if options.half else names
    if options.only:
        patterns = [f"-{part}-" for part in options.only.lower().split(",")]
        names = [name for name in names if any(part in f"-{name}-".lower() for part in patterns)]
    index, count = options.shard
    return names[index::count]


def measure(options: argparse.Namespace) -> None:
    jax.config.update("jax_compilation_cache_dir", str(RESULTS / "jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # SciPy's arrays are tiny, and on a busy machine waiting for threads takes far longer.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    threadpoolctl.threadpool_limits(1)
    warnings.filterwarnings("ignore", "Explicitly requested dtype", module="sif2jax")
    names = {key: chosen(SETS[key].names(), options) for key in options.sets}
    pairs = [(solver, key) for solver in options.solvers for key in names]
    pairs = [(s, key) for s, key in pairs if MINIMISERS[s].takes_bounds or not SETS[key].has_bounds]
    ledgers = {pair: Ledger(*pair, options.fresh) for pair in pairs}
    seconds, compiled = dict.fromkeys(pairs, 0.0), set()
    # Problem by problem, so that the sets and the solvers share compiled programs.
    for name in dict.fromkeys(name for each in names.values() for name in each):
        for solver, key in (pair for pair in pairs if name in names[pair[1]]):
            ledger, began = ledgers[solver, key], time.perf_counter()
            if name not in ledger.kept:
                ledger.add(name, attempt(solver, SETS[key], name))
                compiled.add(name.partition("-")[0])
            seconds[solver, key] += (took := time.perf_counter() - began)
            outcome = ledger.kept[name]
            if options.verbose > (verdict(outcome, SETS[key].dtype) == "right"):
                print(f"{describe(solver, key, name, outcome)} ({took:.1f} s)", flush=True)
        # A process that holds too many programs runs out of memory mappings.
        if len(compiled) >= PROBLEMS_IN_MEMORY:
            jax.clear_caches()
            compiled.clear()
    header = ["solver", "right", "falsely converged", "unsolved (at a minimum)"]
    header += ["median gradients", "all gradients", "Hessian products"]
    for key in filter(names.get, names):
        title, dtype, *_ = SETS[key]
        rows, solvers = [], [solver for solver in options.solvers if (solver, key) in ledgers]
        for solver in solvers:
            outcomes = [ledgers[solver, key].kept[name] for name in names[key]]
            rows.append([MINIMISERS[solver].title, *totals(outcomes, dtype)])
        report.print_table(f"{len(names[key])} {title}, {dtype}", header, rows)
        if options.verbose:
            print("  seconds:", *(f"{each} {seconds[each, key]:.0f}" for each in solvers))


def shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 0 <= index < count:
        raise argparse.ArgumentTypeError(f"must be like 0/2 or 1/2, got {text}")
    return index, count


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(PLAIN_SETS))
    parser.add_argument("--solvers", nargs="+", choices=MINIMISERS, default=list(MINIMISERS))
    parser.add_argument("--half", action="store_true", help="the half to choose constants on")
    parser.add_argument("--only", help="such as BEALE,HELIX or year,logistic-income-3")
    parser.add_argument("--shard", type=shard, default=(0, 1), help="such as 0/2")
    parser.add_argument("--fresh", action="store_true", help="run the peers again")
    parser.add_argument(
        "-v", "--verbose", action="count", default=0, help="list the failures; twice, every run"
    )
    return parser.parse_args(argv)


def main(seeds: int) -> None:
    measure(parse([]))


if __name__ == "__main__":
    measure(parse(None))
