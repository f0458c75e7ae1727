import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments import classifier_robustness, networks, singular_fisher


@pytest.mark.slow
def test_the_low_rank_fisher_matrix_is_singular_and_the_local_one_is_diagonal(tmp_path):
    low_rank, local = singular_fisher.main(["--figure", str(tmp_path / "f.png")])
    assert_allclose(np.linalg.eigvalsh(low_rank), [0, 0.5, 0.5, 1, 2, 2], atol=1e-12)
    assert_allclose(low_rank @ [1, 0, 0, -1, 0, 0], 0, atol=1e-12)
    assert_allclose(local, np.diag([2, 2, 2, 1, 1]), atol=1e-12)


@pytest.mark.slow
def test_every_method_flips_some_digits(tmp_path):
    options = ["--data", "digits", "--images", "4", "--steps", "3000"]
    results = classifier_robustness.main([*options, "--figure", str(tmp_path / "f.png")])
    assert all(success >= 0.25 for success, _, _ in results.values())


def test_a_users_pictures_load_or_the_fault_is_named(tmp_path):
    path, images = tmp_path / "mine.npz", np.arange(160, dtype=np.uint8).reshape(10, 4, 4)
    np.savez(path, images=images, labels=["cat", "dog"] * 5)
    train, test = networks.load_pictures(path)
    assert (train.pixels.shape, len(test.labels), set(train.labels.tolist())) == (
        (8, 4, 4, 1),
        2,
        {0, 1},
    )
    np.savez(path, images=images / 255, labels=np.zeros(10))
    with pytest.raises(ValueError, match="uint8"):
        networks.load_pictures(path)
