import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxopt_rbo as rbo
from experiments import matrix_similarity, similarity_problem, spd_data, spdnet_robustness


def test_the_closed_form_of_the_benchmarks():
    instance = similarity_problem.make_instance(100, 10, 4, seed=0)
    assert_allclose(similarity_problem.true_grad_norm(instance.w0, instance) ** 2, 0.0101920654)


@pytest.mark.slow
def test_matrix_similarity_command(tmp_path, capsys):
    figure = tmp_path / "out" / "figure.png"
    matrix_similarity.main(["--n", "100", "--d", "10", "--r", "4", "--figure", str(figure)])
    assert capsys.readouterr().out.count("CONVERGED") == 4
    assert figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_spdnet_is_robust_to_the_step_size_and_rhgd_is_not():
    data = spd_data.load()
    default = spdnet_robustness.sweep(data, ["default"], [1], seeds=2, max_steps=300).results
    assert default["test"].min() >= 0.95
    assert default["sol"].converged.all()
    grid = spdnet_robustness.sweep(data, ["AdaRHD-CG", "RHGD"], [0.05, 0.5, 5], 2, max_steps=300)
    assert grid.select(method="AdaRHD-CG").results["validation"].mean(1).min() >= 0.95
    assert grid.select(method="RHGD").results["own"][1:].max() < 0.6
    faults = rbo.Status.LOWER_DIVERGED, rbo.Status.LOWER_NOT_CONVERGED
    assert np.isin(grid.results["sol"].status[1, 1:], faults).all()


def own_data():
    rng = np.random.default_rng(0)
    labels = np.repeat(["left", "right"], 60)
    roots = rng.normal(size=(120, 4, 20))
    roots[:60, 0] *= 4
    return {"C": roots @ roots.mT / 200, "y": labels}


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-10])
def test_a_users_own_file(unit, tmp_path, capsys):
    np.savez(tmp_path / "mine.npz", C=unit * own_data()["C"], y=own_data()["y"])
    options = ["--methods", "RHGD", "--rates", "0.1", "--seeds", "1", "--max-steps", "50"]
    spdnet_robustness.main(
        ["--data", str(tmp_path / "mine.npz"), "--figure", str(tmp_path / "f.png"), *options]
    )
    row = next(line for line in capsys.readouterr().out.splitlines() if "default" in line)
    assert float(row.split()[4]) >= 0.9


def test_integer_test_flags_and_column_labels_read_like_clean_ones(tmp_path):
    clean = dict(np.load(spd_data.VOWELS))
    messy = clean | {"y": clean["y"][:, None] + 1.0, "is_test": clean["is_test"].astype(int)}
    np.savez(tmp_path / "messy.npz", **messy)
    ours, theirs = spd_data.load(tmp_path / "messy.npz").split(0), spd_data.load().split(0)
    assert [len(part.labels) for part in ours] == [135, 135, 370]
    for a, b in zip(ours, theirs, strict=True):
        assert_array_equal(a.labels, b.labels)
        assert_array_equal(a.matrices, b.matrices)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: {"X": d["C"], "y": d["y"]}, "lacks C"),
        (lambda d: d | {"C": d["C"].T}, "N x n x n"),
        (lambda d: d | {"C": -d["C"]}, "C[0] has a negative eigenvalue"),
        (lambda d: d | {"C": np.triu(d["C"])}, "C[0] is not symmetric"),
        (lambda d: d | {"C": d["C"] * np.nan}, "NaN"),
        (lambda d: d | {"y": d["y"][1:]}, "one entry for each"),
        (lambda d: d | {"y": np.arange(120) / 7}, "class labels"),
        (lambda d: d | {"y": np.arange(120)}, "each class needs 3"),
        (lambda d: d | {"is_test": np.arange(120)}, "is_test must hold booleans"),
    ],
)
def test_bad_files_are_named(change, words, tmp_path, capsys):
    np.savez(tmp_path / "bad.npz", **change(own_data()))
    with pytest.raises(SystemExit):
        spdnet_robustness.main(["--data", str(tmp_path / "bad.npz")])
    assert words in capsys.readouterr().err
