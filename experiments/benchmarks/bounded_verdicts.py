"""`verdicts`, on CUTEst's problems with bounds."""

from experiments.benchmarks import verdicts


def main(seeds: int) -> None:
    verdicts.measure(verdicts.parse(["--sets", *verdicts.BOUNDED_SETS]))
