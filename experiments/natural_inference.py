"""`rbo.infer` with each structure: logistic regression, and a mixture of Student-t densities."""

from collections.abc import Sequence

import jax
import numpy as np

import jaxopt_rbo as rbo
from experiments import posteriors, report
from jaxopt_rbo.natural import Diagonal, Full, Lower, Upper


def main(argv: Sequence[str] | None = None) -> dict[tuple[str, str], float]:
    options = report.options_for(__doc__, "natural_inference", argv)
    cancer, students = (
        posteriors.real_posteriors()["breast cancer"],
        posteriors.student_mixture(20, 4, options.seed),
    )
    jobs = {
        "Logistic regression": (cancer, None, [Full(), Lower(10), Lower(5), Upper(5), Diagonal()]),
        "Student-t mixture": (students, 8, [Diagonal(), Upper(5), Full()]),
    }
    figure, panels = report.panels(3)
    rows, losses, key = [], {}, jax.random.key(options.seed)
    for panel, (title, (posterior, components, structures)) in zip(
        panels, jobs.items(), strict=False
    ):
        for structure in structures:
            sol = rbo.infer(
                posterior.log_density,
                np.zeros(posterior.size),
                posterior.args,
                structure=structure,
                components=components,
                scale=5.0 if components else 1.0,
                key=key,
                history=True,
            )
            losses[title, str(structure)] = -posterior.elbo(sol.distribution)
            rows.append(
                [title, structure, f"{losses[title, str(structure)]:.2f}", sol.steps, sol.status]
            )
            assert sol.history is not None
            curve = -sol.history.value[: int(sol.steps) + 1]
            panel.semilogx(np.arange(1, len(curve) + 1), curve, label=str(structure))
        panel.set(title=title, xlabel="step", ylabel="negative ELBO on each step's draws")
        panel.set_yscale("symlog")
        panel.legend(loc="upper right", framealpha=0.8, edgecolor="none")
    points, means = sol.distribution.sample(key, 3000), students.args[0]
    panels[2].scatter(points[:, 0], points[:, 1], s=3, alpha=0.4, label="samples of the fit")
    panels[2].scatter(means[:, 0], means[:, 1], c="black", marker="x", label="true means")
    panels[2].set(title="The full mixture's first two entries", xlim=(-12, 12), ylim=(-12, 12))
    panels[2].legend(frameon=False)
    report.print_table(
        "Inference", ["target", "structure", "negative ELBO", "steps", "status"], rows
    )
    report.save(figure, options.figure)
    return losses


if __name__ == "__main__":
    main()
