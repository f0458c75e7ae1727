"""A short tour: matrix similarity, then an SPD network on real speech data."""

from collections.abc import Sequence

import jax

from experiments import matrix_similarity, report, spd_data, spdnet_robustness
from experiments.similarity_problem import make_instance


def main(argv: Sequence[str] | None = None) -> None:
    options = report.parser_for(__doc__, "demo.png").parse_args(argv)
    figure, (left, right) = report.panels(2)

    with jax.enable_x64(True):
        methods = matrix_similarity.solvers(learning_rate=1.0)
        methods = {name: methods[name] for name in ("default", "AdaRHD-CG")}
        instance = make_instance(n=100, d=50, r=20, seed=0)
        outcomes = matrix_similarity.compare(instance, methods, tol=1e-3, max_steps=3000)
        matrix_similarity.draw(left, outcomes, "Matrix similarity")

    results = spdnet_robustness.sweep(
        spd_data.load(), ["AdaRHD-CG", "RHGD"], rates=[0.05, 0.5, 5], seeds=1, max_steps=300
    )
    spdnet_robustness.draw(right, results)
    report.save(figure, options.figure)


if __name__ == "__main__":
    main()
