"""Measure the figures of the manual, and write them into it.

Use an otherwise idle machine: a busy one distorts timings badly.
"""

import argparse
import importlib
import importlib.util
import os
import platform
import runpy
import subprocess
import sys

import jax

from experiments import report
from experiments.benchmarks import figures


def run(command: str, seeds: int) -> None:
    name, *options = command.split()
    benchmark = f"experiments.benchmarks.{name}"
    if "." not in name and importlib.util.find_spec(benchmark):
        importlib.import_module(benchmark).main(seeds)
    else:
        sys.argv[1:] = options
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    machine = f"Python {platform.python_version()}, JAX {jax.__version__}, {device}"
    figures.publish(command, report.PRINTED, machine)


def main() -> None:
    commands, parser = figures.commands(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=commands, help="run just this one")
    parser.add_argument("--seeds", type=report.count, default=5, help="instances of each size")
    options = parser.parse_args()
    if options.only is not None:
        return run(options.only, options.seeds)
    # A process each, since importing some peers changes JAX's settings.
    for command in commands:
        chosen = ["--only", command, "--seeds", str(options.seeds)]
        subprocess.run([sys.executable, "-m", "experiments.benchmarks", *chosen], check=True)


if __name__ == "__main__":
    main()
