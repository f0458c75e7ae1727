"""Run the benchmarks. Use an otherwise idle machine: a busy one distorts timings badly."""

import argparse
import importlib
import os
import platform

import jax

from experiments import report

NAMES = ["similarity", "memory"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMES, help="run just this one")
    parser.add_argument("--seeds", type=report.count, default=5, help="instances of each size")
    options = parser.parse_args()
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device}")
    # Each is imported only when it runs, so that the memory benchmark needs no peer.
    if options.only != "memory":
        importlib.import_module("experiments.benchmarks.similarity").main(options.seeds)
    if options.only != "similarity":
        importlib.import_module("experiments.benchmarks.memory").main()


if __name__ == "__main__":
    main()
