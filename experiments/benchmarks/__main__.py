"""Run the benchmarks. Use an otherwise idle machine: a busy one distorts timings badly."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

import jax

from experiments import report

NAMES = [
    "similarity",
    "memory",
    "minimize",
    "adam",
    "karcher_gradient",
    "tuning",
    "stochastic",
    "spdnet_step",
    "newton",
    "evolution",
    "inference",
    "training",
    "search",
    "bbob",
    "sweep",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMES, help="run just this one")
    parser.add_argument("--seeds", type=report.count, default=5, help="instances of each size")
    options = parser.parse_args()
    if options.only is None:
        # A process each, since importing some peers changes JAX's settings.
        for name in NAMES:
            command = [
                "-m",
                "experiments.benchmarks",
                "--only",
                name,
                "--seeds",
                str(options.seeds),
            ]
            subprocess.run([sys.executable, *command], check=True)
        return
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device}")
    importlib.import_module(f"experiments.benchmarks.{options.only}").main(options.seeds)


if __name__ == "__main__":
    main()
