import json

import numpy as np
import pytest

import refopt
from conformance import cases
from refopt.registry import rules
from tests.support import command


@pytest.mark.parametrize("name", rules())
def test_every_rule_is_explained_within_80_columns(capsys, name):
    status, text = command(capsys, "explain", name.upper())
    assert (
        status == 0 and text.count("new x") == 2 and "…" not in text and "nan" not in text.split()
    )


def test_the_values_come_from_the_real_rule(capsys):
    words = ["explain", "rms-prop", "--x=1", "--grad", "4", "alpha=0.75", "EPS=0", "--steps", 1]
    assert "s [4] w [4] d [2] new x [0.8]" in command(capsys, *words)[1]
    with cases.catalogue()["rmsprop-alpha-reversed"].planted():
        assert "s [12]" in command(capsys, *words)[1]


def test_two_dialects_are_marked_where_they_part(capsys):
    text = command(capsys, "explain", "adam", "--like", "torch", "--like", "mlx")[1]
    assert "c1 0.1 1 ≠" in text and "They part here, in step 1, at c1." in text
    assert (
        "They agree" in command(capsys, "explain", "adam", "--like", "torch", "--like", "refopt")[1]
    )


@pytest.mark.parametrize(
    "words",
    [["muon"], ["twiddle"], ["riemannianadam"], ["RiemannianSGD", "manifold=poincare-ball"]],
)
def test_plots(tmp_path, capsys, words):
    assert command(capsys, "explain", *words, "--plot", tmp_path / "p.png", "--steps", 3)[0] == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["adamm"], "Did you mean Adam"),
        (["adam", "beta=0.5"], "Did you mean betas"),
        (["adam", "eps=-1"], "eps must lie in"),
        (["adam", "--x", "one"], "--x takes numbers"),
        (["adam", "--grad", "1,2,3"], "gradient has shape"),
        (["riemannianadam", "--x", "1,1"], "not on Sphere"),
    ],
)
def test_bad_input_to_explain(capsys, words, cause):
    status, text = command(capsys, "explain", *words)
    assert status == 2 and cause in text


def test_inspect_describes_and_compares(tmp_path, capsys):
    for name, step, last in (("a", 1, np.nan), ("b", 2, 5)):
        refopt.save(
            tmp_path / name,
            {"[bold]w": refopt.LionState(step, exp_avg=np.array([3, -1, last], "f"))},
        )
    a, b = tmp_path / "a", tmp_path / "b"
    text = command(capsys, "inspect", a)[1]
    assert "[bold]w" in text and "float32[3] -1 to 3, mean 1, rms 2.24, 1 NON-FINITE" in text
    assert (
        json.loads(command(capsys, "inspect", a, "--json")[1])["[bold]w"]["exp_avg"]["nonfinite"]
        == 1
    )
    status, text = command(capsys, "inspect", a, b)
    assert status == 1 and "w/step: 1 against 2" in text and "1 of 3 elements differ" in text
    assert command(capsys, "inspect", a, a) == (0, "The records are equal.")
    b.write_bytes(b.read_bytes()[:-9])
    assert command(capsys, "inspect", b) == (
        2,
        f"refopt inspect: {b}: its checksum is wrong: the file is truncated or corrupt",
    )
