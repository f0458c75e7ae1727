"""The Fisher matrix of a low-rank-plus-diagonal Gaussian is singular; in local coordinates, not."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments import report


def fisher(covariance: Callable[[Array], Array], at: np.ndarray) -> np.ndarray:
    """`tr(S dC_i S dC_j) / 2` for the precision S."""
    slopes = jax.jacfwd(covariance)(at)
    whitened = np.einsum("ab,bci->aci", np.linalg.inv(covariance(jnp.asarray(at))), slopes)
    return np.einsum("abi,baj->ij", whitened, whitened) / 2


def low_rank(theta: Array) -> Array:
    """`Diag(d^2) + u u^T`, with theta = (d, u)."""
    return jnp.diag(theta[:3] ** 2) + jnp.outer(theta[3:], theta[3:])


def local(eta: Array) -> Array:
    """The same family around the same point, as `Upper(1)` moves in it."""
    m = jnp.diag(eta[:3]).at[0, 1:].set(eta[3:])
    factor = jnp.diag(jnp.array([0.5**0.5, 1, 1])) @ (jnp.eye(3) + m + m @ m / 2)
    return jnp.linalg.inv(factor @ factor.T)


def main(argv: Sequence[str] | None = None) -> list[np.ndarray]:
    options = report.parser_for(__doc__, "singular_fisher.png").parse_args(argv)
    matrices = {
        "In (d, u)": fisher(low_rank, np.array([1.0, 1, 1, 1, 0, 0])),
        "In the local coordinates of Upper(1)": fisher(local, np.zeros(5)),
    }
    figure, panels = report.panels(2)
    for panel, (title, matrix) in zip(panels, matrices.items(), strict=True):
        panel.imshow(matrix, cmap="Blues", vmin=0, vmax=4)
        for (i, j), entry in np.ndenumerate(matrix.round(4) + 0):
            panel.text(j, i, f"{entry:g}", ha="center", va="center")
        panel.set(title=title)
        panel.grid(False)
    rows = [[name, np.linalg.eigvalsh(matrix).round(4) + 0] for name, matrix in matrices.items()]
    report.print_table("The Fisher matrix at u = (1, 0, 0), d = 1", ["", "eigenvalues"], rows)
    report.save(figure, options.figure)
    return list(matrices.values())


if __name__ == "__main__":
    main()
