"""The contract tests and the main timings on whatever device JAX sees, written to one file."""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

# The process that starts the others must leave the accelerator's memory to them.
lazy import jax

lazy from experiments.benchmarks.timings import jobs, table

ROOT = Path(__file__).parents[2]
TESTS = ["tests/manifolds/test_contract.py", "tests/test_contract.py"]


def timings() -> None:
    """Print the device, and then a row for each job as it ends."""
    device = jax.devices()[0]
    kind = "a CPU, not an accelerator" if device.platform == "cpu" else "an accelerator"
    print(f"JAX {jax.__version__} sees {jax.device_count()} of {device.device_kind}: {kind}.\n")
    rows = (
        row
        for job in jobs.JOBS.items()
        for row in table.measure(*job, {(True, "float32"): ("jit",)})
    )
    # Our objectives get exact products, so those of the peers must too.
    jax.config.update("jax_default_matmul_precision", "highest")
    for count, row in enumerate(rows):
        if not count:
            print(*row.record(), sep="\t")
        print(*row.record().values(), sep="\t", flush=True)


def section(title: str, arguments: list[str], seconds: float) -> tuple[str, bool]:
    """The output of a Python process, and whether it succeeded in time."""
    command = [sys.executable, "-u", *arguments]
    try:
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=seconds, check=False)
        output, passed = (
            ended.stdout + (ended.stderr if ended.returncode else b""),
            not ended.returncode,
        )
        outcome = "passed" if passed else "FAILED"
    except subprocess.TimeoutExpired as late:
        output, passed, outcome = late.stdout or b"", False, f"STOPPED after {seconds:.0f} s"
    return f"## {title}: {outcome}\n\n```\n{output.decode(errors='replace').strip()}\n```\n", passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results/device-check.md"))
    parser.add_argument("--seconds", type=float, default=470, help="the limit for all of it")
    options, began = parser.parse_args(), time.monotonic()
    # One process at a time, since each takes most of an accelerator's memory.
    timed = section(
        "Timings", ["-c", f"from {__spec__.name} import timings; timings()"], options.seconds / 2
    )
    left = options.seconds - (time.monotonic() - began)
    tested = section(
        "Contract tests", ["-m", "pytest", "-q", "--tb=short", "--one-case", *TESTS], left
    )
    machine = f"Python {platform.python_version()}, {os.cpu_count()} cores"
    head = f"# Device check\n\n{machine}; {time.monotonic() - began:.0f} s in all.\n"
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join([head, timed[0], tested[0]]), encoding="utf-8")
    print(options.output.read_text(encoding="utf-8"), f"Written to {options.output}", sep="\n")
    sys.exit(0 if timed[1] and tested[1] else 1)


if __name__ == "__main__":
    main()
