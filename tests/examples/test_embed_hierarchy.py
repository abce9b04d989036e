import sys

import mlx.core as mx
import numpy as np
import pytest

from examples import embed_hierarchy


@pytest.fixture
def embed(tmp_path, monkeypatch):
    """Runs the example on a binary tree of 31 nodes, and returns what it saved."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree").write_text("".join(f"n{i},n{i // 2}\n" for i in range(2, 32)))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["embed", "tree", "--save", "out.npz", *map(str, words)])
        embed_hierarchy.main()
        with np.load("out.npz") as saved:
            return dict(saved)

    return run


def test_the_loss_is_a_cross_entropy_for_each_pair():
    weights = mx.array([[9.0, 1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0, 9.0]])
    is_negative = mx.array([[False, False, False, True, True], [True, False, False, False, False]])
    ancestors, is_pair = mx.array([[1, 2], [2, 1]]), mx.array([[True, True], [True, False]])
    loss = embed_hierarchy.loss(mx.log(weights), is_negative, ancestors, is_pair)
    assert loss.item() == pytest.approx(-np.log([1 / 8, 2 / 9, 7 / 12]).sum())


@pytest.mark.parametrize("manifold", ["ball", "lorentz"])
@pytest.mark.slow
def test_a_small_tree_is_learned_and_saved_in_the_ball(embed, capsys, manifold):
    saved = embed("--manifold", manifold, "--dim", 4)
    assert float(capsys.readouterr().out.split("MAP ")[1].split(",")[0]) > 0.95
    radii = np.linalg.norm(saved["points"], axis=1)
    assert saved["points"].shape == (31, 4) and radii.max() < 1
    assert saved["names"][radii.argmin()] == "n1"


@pytest.mark.parametrize(
    "words",
    [
        ["--manifold", "lorentz"],
        ["--epochs", 4],
        ["--batch", 1],
        ["--negatives", 1],
        ["--rate", 0.1],
        ["--temperature", 1],
        ["--seed", 1],
    ],
    ids=lambda words: words[0],
)
def test_each_flag_changes_the_points(embed, words):
    short = ["--epochs", 3, "--batch", 32]
    assert not np.allclose(embed(*short)["points"], embed(*short, *words)["points"], atol=1e-5)


@pytest.mark.parametrize(
    "words",
    [
        ["--temperature", 0],
        ["--rate", "nan"],
        ["--seed", -1],
        ["--save", "points.txt"],
        ["--save", "absent/points.npz"],
    ],
    ids=str,
)
def test_a_bad_flag_is_named(embed, capsys, words):
    with pytest.raises(SystemExit):
        embed(*words)
    assert f"error: {words[0]}" in capsys.readouterr().err
