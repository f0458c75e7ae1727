import numpy as np
import pytest

from experiments import (
    domain_adaptation,
    hyper_cleaning,
    low_rank_adaptation,
    meta_learning,
    robust_estimation,
    spd_data,
)


def run(experiment, folder):
    scores = experiment.main(["--figure", str(folder / "figure.png")])
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    return scores


@pytest.mark.slow
def test_hyper_cleaning(tmp_path):
    scores = run(hyper_cleaning, tmp_path)
    assert scores["one level: noisy images"] < 0.9
    assert scores["default, 10 steps"] >= scores["oracle: the rightly labelled images"] - 0.01


@pytest.mark.slow
def test_low_rank_adaptation(tmp_path):
    scores = run(low_rank_adaptation, tmp_path)
    assert scores["frozen"] < 0.5
    assert scores["AdaRHD-CG, 200 steps"] >= 0.9


@pytest.mark.slow
def test_meta_learning(tmp_path):
    assert max(run(meta_learning, tmp_path).values()) < 0.08


@pytest.mark.slow
def test_robust_estimates_have_a_better_worst_case(tmp_path):
    scores = run(robust_estimation, tmp_path)
    for case in ("Karcher mean", "covariance"):
        assert scores[f"{case}, rbo.minimax"] < scores[f"{case}, one level: equal weights"] - 1


@pytest.mark.slow
def test_domain_adaptation_lowers_the_cost(tmp_path):
    assert run(domain_adaptation, tmp_path)["default"] > 2


def test_image_sets_become_covariances(tmp_path):
    views = np.random.default_rng(0).integers(0, 10, (6, 5, 3), dtype=np.uint8)
    np.savez(tmp_path / "sets.npz", pixels=views, y=[0, 0, 0, 1, 1, 1])
    expected = np.cov(views[0].T)
    expected += 1e-3 * np.trace(expected) * np.eye(3)
    np.testing.assert_allclose(spd_data.load(tmp_path / "sets.npz").samples.matrices[0], expected)
