"""The paths of SLGH and its baselines on five functions of two variables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxopt_rbo as rbo
from experiments import landscapes, report
from jaxopt_rbo import homotopy


class Toy(NamedTuple):
    fn: Callable[..., Array]
    start: tuple[float, float]
    steps: int
    solvers: dict[str, optax.GradientTransformationExtraArgs]
    window: tuple[float, float, float, float]


def with_closed_form(fn: Callable[..., Array], rate: float, scale: float) -> dict[str, Any]:
    return {
        "descent": rbo.slgh(rate, scale=0, smoothed=fn),
        "ratio 0.995": rbo.slgh(rate, scale=scale, decay=0.995, smoothed=fn),
        "ratio 0.999": rbo.slgh(rate, scale=scale, decay=0.999, smoothed=fn),
        "derivative": rbo.slgh(rate, scale=scale, decay=0.999, t_learning_rate=0.01, smoothed=fn),
        "double loop": homotopy.double_loop(rate, fn, scale=scale, tol=1.0),
    }


def from_values(scale: float, t_rate: float, key: Array | None = None) -> dict[str, Any]:
    shared: dict[str, Any] = {"scale": scale, "t_min": 1e-3, "key": key}
    return {
        "ZOSGD": homotopy.zo_sgd(0.01, key=key),
        "ratio 0.95": rbo.zo_slgh(0.01, decay=0.95, **shared),
        "ratio 0.999": rbo.zo_slgh(0.01, decay=0.999, **shared),
        "derivative": rbo.zo_slgh(0.01, decay=0.999, t_learning_rate=t_rate, **shared),
        "halve every 100": homotopy.zo_gradopt(0.01, patience=100, **shared),
        "halve every 500": homotopy.zo_gradopt(0.01, patience=500, **shared),
    }


def toys(key: Array | None = None) -> dict[str, Toy]:
    rosenbrock, himmelblau, rastrigin = (
        landscapes.smooth_rosenbrock,
        landscapes.himmelblau,
        landscapes.rastrigin,
    )
    return {
        "Rosenbrock": Toy(
            rosenbrock,
            (-3, 2),
            20_000,
            with_closed_form(rosenbrock, 1e-4, 1.5),
            (-3.2, 1.5, -0.5, 3),
        ),
        "Himmelblau": Toy(
            himmelblau, (5, 5), 2000, with_closed_form(himmelblau, 1e-4, 2), (0, 5.5, 0, 5.5)
        ),
        "Rastrigin": Toy(
            rastrigin, (4.3, -3.2), 2000, with_closed_form(rastrigin, 2e-3, 1), (-1, 5, -4, 1)
        ),
        "Ackley": Toy(landscapes.ackley, (5, 5), 1000, from_values(1, 1e-3, key), (-1, 6, -1, 6)),
        "narrow well": Toy(
            landscapes.narrow_well, (15, 0), 1000, from_values(5, 0.01, key), (-8, 17, -8, 8)
        ),
    }


@eqx.filter_jit
def path(fn: Callable[..., Array], start: Array, steps: int, tx: Any) -> Array:
    """The iterates after each step, in an ordinary optax loop."""

    def step(carry: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
        move, state = tx.update(None, carry[1], carry[0], value_fn=fn)
        return (carry[0] + move, state), carry[0] + move

    return jax.lax.scan(step, (start, tx.init(start)), length=steps)[1]


def main(argv: Sequence[str] | None = None) -> None:
    options = report.options_for(__doc__, "homotopy_toys", argv)
    jax.config.update("jax_enable_x64", True)
    (figure, panels), rows = report.panels(3, rows=2), []
    for panel, (name, toy) in zip(panels, toys(jax.random.key(options.seed)).items(), strict=False):
        start = jnp.array(toy.start, float)
        paths = {
            k: np.vstack([start, path(toy.fn, start, toy.steps, tx)])
            for k, tx in toy.solvers.items()
        }
        rbo.plot.path(toy.fn, paths, window=toy.window, ax=panel).set(title=name)
        rows += [
            [name, k, p[-1].round(6), f"{toy.fn(jnp.array(p[-1])):.6g}"] for k, p in paths.items()
        ]
    panels[-1].remove()
    report.print_table("The last iterates", ["function", "method", "point", "value"], rows)
    report.save(figure, options.figure)


if __name__ == "__main__":
    main()
