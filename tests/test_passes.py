"""The switch that turns the passes off, which must change no result."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxopt_rbo._jaxprs import switch
from jaxopt_rbo._jaxprs.products import with_quick_products
from tests.pages import ROOT


@pytest.mark.parametrize(
    ("setting", "backend", "expected"),
    [
        (None, "cpu", ["staging", "products", "lanes", "packing", "columns"]),
        (None, "gpu", ["staging", "packing"]),
        ("off", "cpu", []),
        ("", "cpu", []),
        ("lanes, staging", "cpu", ["staging", "lanes"]),
        ("lanes,staging", "tpu", ["staging"]),
    ],
)
def test_which_passes_apply(setting, backend, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.delenv("JAXOPT_RBO_PASSES", raising=False)
    if setting is not None:
        monkeypatch.setenv("JAXOPT_RBO_PASSES", setting)
    assert list(filter(switch.is_on, switch.PASSES)) == expected


@pytest.mark.parametrize("setting", ["lane", "on", "off,lanes"])
def test_a_misspelt_setting_is_refused(setting, monkeypatch):
    monkeypatch.setenv("JAXOPT_RBO_PASSES", setting)
    with pytest.raises(ValueError, match=f"JAXOPT_RBO_PASSES.*{setting}"):
        switch.is_on("staging")


def test_a_second_reverse_pass_keeps_the_matrix_first():
    matrix, v = np.random.default_rng(0).normal(size=(5, 4)), np.arange(4.0)

    def product(v):
        return jax.vjp(jax.grad(lambda w: jnp.sum((matrix @ w) ** 2) / 2), v)[1](v)[0]

    assert_allclose(with_quick_products(product, v), matrix.T @ matrix @ v)
    vector_first = "([0], [1])"
    assert vector_first in str(jax.make_jaxpr(product)(v))
    assert vector_first not in str(jax.make_jaxpr(lambda v: with_quick_products(product, v))(v))


def test_steered_products_equal_the_plain_ones_that_remain_when_it_is_off(without):
    rng = np.random.default_rng(0)
    stack, inputs = rng.normal(size=(2, 5, 4)), (rng.normal(size=(4, 3)), rng.normal(size=3))
    gradient = jax.grad(lambda w, v: jnp.sum(jnp.tanh(stack @ w) @ v), (0, 1))
    jax.tree.map(assert_allclose, with_quick_products(gradient, *inputs), gradient(*inputs))
    with without("products"):
        assert with_quick_products(lambda a: a, stack) is stack


# Each family, batches, derivatives, `vmap`, many leaves, and what `has_gradient` refuses.
SUBSET = [
    "bilevel/test_derivatives.py::test_derivatives_in_args_and_closures_under_vmap",
    "bilevel/test_presets.py::test_first_steps_equal_a_transcription[riesbo]",
    "bilevel/test_presets.py::test_counts_equal_the_calls_really_made[default]",
    "descent/test_batches.py",
    "descent/test_implicit.py::test_karcher_mean_at_repeated_eigenvalues",
    "homotopy/test_solvers.py::test_manifolds_and_minibatches",
    "loop/test_driver.py::test_new_data_and_settings_do_not_compile_again",
    "manifolds/test_packing.py::test_euclidean_leaves_that_name_their_axes_keep_them",
    "test_api.py::test_an_equinox_model_with_activations_is_a_variable",
    "test_contract.py::test_a_lane_depends_only_on_its_own_data_and_key[infer]",
    "test_contract.py::test_a_lane_depends_only_on_its_own_data_and_key[search]",
    "test_misuse.py::test_an_objective_without_a_gradient_is_refused",
]


@pytest.mark.slow
def test_a_part_of_the_suite_passes_with_every_pass_off(sampling):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *sampling,
        *(f"tests/{name}" for name in SUBSET),
    ]
    settings = os.environ | {"JAXOPT_RBO_PASSES": "off"}
    result = subprocess.run(
        command, cwd=ROOT, env=settings, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
