import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxopt_rbo as rbo


def bowl(x):
    return jnp.sum(x**2), x


@pytest.fixture(scope="module")
def grid():
    def run(name, rate, seed):
        start, solver = 1.0 + seed * jnp.ones(2), optax.sgd(rate, 0.5 if name == "_b" else None)
        return rbo.minimize(bowl, start, solver=solver, max_steps=20, has_aux=True, history=True)

    return rbo.sweep(run, name=["$a$", "_b"], rate=[0.1, 0.25, 9.0], seed=range(3))


def test_curves_are_medians_in_bands_and_labels_stay_text(grid):
    ax = rbo.plot.convergence(grid.select(rate=0.25), ax=Figure().add_subplot())
    assert_allclose(ax.lines[0].get_ydata()[:3], [8, 2, 0.5])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 18
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$a\$", " _b"]
    with pytest.raises(ValueError, match="history=True"):
        rbo.plot.convergence(grid.results.replace(history=None), ax=ax)


def test_curves_of_your_own():
    grid = rbo.sweep(
        lambda rate, seed: {"loss": seed * rate ** jnp.arange(30)}, rate=[0.5, 9.0], seed=[1, 2, 6]
    )
    ax = rbo.plot.convergence(grid, lambda result: result["loss"], ax=Figure().add_subplot())
    assert_allclose(ax.lines[0].get_ydata(), 2 * 0.5 ** np.arange(30))
    assert ax.get_ylim()[1] == 200


def test_a_map_marks_failures_and_keeps_them_out_of_its_colours(grid):
    ax = rbo.plot.robustness(grid, ax=Figure().add_subplot())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("rate", "name")
    assert_allclose(ax.images[0].get_array()[:, :2], np.median(grid.results.value, -1)[:, :2])
    assert ax.images[0].get_array().mask[:, 2].all()
    assert [(text.get_position(), text.get_text()) for text in ax.texts] == [
        ((2, k), "3/3\nfailed") for k in (0, 1)
    ]
    assert ax.images[0].norm.vmax < 1
    ax.figure.draw_without_rendering()


def test_a_path_lies_over_contours(grid):
    points = grid.select(name="_b", rate=0.1, seed=1).results.history.aux
    ax = rbo.plot.path(bowl, {"heavy ball": points}, ax=Figure().add_subplot())
    assert_allclose(ax.lines[0].get_xydata(), points)
    ring = ax.collections[0].get_paths()[2].vertices
    assert_allclose(np.sum(ring**2, 1), ax.collections[0].levels[2], rtol=0.02)


def test_a_solution_prints_its_verdict(grid):
    one = grid.select(name="$a$", rate=0.25, seed=0).results
    assert "MAX_STEPS" in str(one)
    assert one.message in str(one)
    assert {str(one.steps), str(one.counts.gradients)} <= set(str(one).split())
    assert "6 x DIVERGED" in str(grid.results)


def test_progress_shows_from_inside_jit_and_vmap_and_costs_nothing_when_off(capsys):
    def run(start, progress=True):
        return rbo.minimize(
            jnp.square, start, solver=optax.sgd(1e-4), max_steps=1000, progress=progress
        ).x

    assert not jax.make_jaxpr(lambda start: run(start, False))(1.0).effects
    assert_allclose(jax.jit(jax.vmap(run))(jnp.array([1.0, 2])), np.array([1, 2]) * 0.9998**1000)
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert "1000/1000" in shown
    assert shown.count("\n") == 1
    rbo.sweep(lambda a: a, a=range(7), progress=True)
    assert "7/7" in capsys.readouterr().err
