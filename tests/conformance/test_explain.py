import re
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import refopt
from conformance import cases
from conformance.commands.main import main
from conformance.explain import choices, landscapes
from conformance.explain.symbols import symbols_of, worked_steps
from conformance.explain.tracing import equations
from refopt.registry import rules
from tests.support import command

# With these, a rule computes the symbols that it has no use for by default.
SWITCHES = {
    "SGD": ["momentum=0.9"],
    "RiemannianSGD": ["momentum=0.9"],
    "RMSprop": ["momentum=0.9", "centered=true"],
    "Adam": ["amsgrad=true"],
    "AdamW": ["amsgrad=true"],
    "RiemannianAdam": ["amsgrad=true"],
    "Adafactor": ["beta_1=0.5"],
}
X, G = np.array([[1.0, 0.5], [-0.5, 2.0], [0.0, 1.0]]), np.array([[3.0, 1], [0, -2], [1, 0.5]])


def printed(capsys, *words):
    assert main(["explain", *words]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", rules())
def test_every_rule_fits_80_columns_with_no_label_twice(capsys, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    text = printed(capsys, name.upper(), "--steps", "1")
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text and "nan" not in text.split()
    labels = re.findall(r"(?m)^(\S.*?)   ", text.partition("\nstep 1")[2])
    assert len(labels) == len(set(labels)) >= 4


@pytest.mark.parametrize("name", rules())
def test_the_rows_are_the_symbols_that_the_equations_assign(name):
    (rule,) = choices.chosen_rules([name], SWITCHES.get(name, []), []).values()
    x = choices.usual_parameter({name: rule})
    shown = {
        label for rows in worked_steps(rule, x, [choices.usual_gradient(x)] * 6) for label in rows
    }
    assert {label.format(0) for label in symbols_of(type(rule)).readers} <= shown
    assigned = set(re.findall(r"(?m)(?:^|  )(\w+?)²? [=←] ", equations(type(rule))))
    settings = {"mu"} if name == "Muon" else set()  # another name for its momentum
    assert assigned - settings <= {label.partition(",")[0] for label in shown}


def test_the_values_come_from_the_real_rule(capsys):
    words = ["explain", "rms-prop", "--x=1", "--grad", "4", "alpha=0.75", "EPS=0", "--steps", 1]
    assert "s [4] w [4] d [2] new x [0.8] change in x [-0.2]" in command(capsys, *words)[1]
    with cases.catalogue()["rmsprop-alpha-reversed"].planted():
        assert "s [12]" in command(capsys, *words)[1]


def test_adafactor_shows_its_row_and_column_averages():
    (rows,) = worked_steps(refopt.Adafactor(clip_threshold=0.5), X, [G])
    assert np.allclose(rows["r"].ravel(), (G * G).mean(1))
    assert np.allclose(rows["c"].ravel(), (G * G).mean(0))
    assert np.allclose(rows["u, clipped"], 0.5 * rows["u"] / rows["rms(u)"])


def test_muon_shows_its_polynomial_acting_on_singular_values():
    rule = refopt.Muon(ns_steps=2)
    (rows,), (a, b, c) = worked_steps(rule, X, [G]), rule.ns_coefficients
    sigma = rows["σ(d)"] / np.linalg.norm(rows["d"])
    for i in range(3):
        assert np.allclose(sorted(rows[f"σ(o), round {i}"]), sorted(sigma), atol=1e-5)
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    assert "σ(o), round 3" not in rows


def test_twiddle_shows_the_direction_that_it_takes():
    rows = worked_steps(refopt.Twiddle(0.1), np.array([1.0, 0]), G[:2])[1]
    turn = complex(*rows["new w"]) / complex(*rows["u"])
    assert np.allclose(np.angle(turn), -0.1 * rows["d"]) and not np.allclose(rows["d"], rows["a"])


def test_a_cautious_rule_shows_the_step_that_has_weight_decay():
    rule = refopt.SGD(0.1, 0.9, weight_decay=0.5, cautious=True, maximize=True)
    (rows,) = worked_steps(rule, X, [G])
    assert np.allclose(rows["b"], 0.5 * X - G) and np.allclose(rows["g, decayed"], rows["b"])
    assert np.array_equal(rows["mask"], G != 0)


def test_a_users_step_shows_the_last_value_of_each_variable():
    @dataclass(frozen=True)
    class Clipped(refopt.SGD):
        def step(self, weights, slope, state):
            slope = np.clip(slope, -1, 1)
            d = slope
            d = 2 * d
            return weights - d, state

    (rows,) = worked_steps(Clipped(), X, [G])
    assert list(rows) == ["x", "g", "g, changed", "d", "new x", "change in x"]
    assert np.array_equal(rows["d"], 2 * G.clip(-1, 1))


def test_two_dialects_are_marked_where_they_part(capsys):
    text = command(capsys, "explain", "adam", "--like", "torch", "--like", "mlx")[1]
    assert "c1 0.1 1 ≠" in text and "They part here, in step 1, at c1." in text
    text = command(capsys, "explain", "adam", "--like", "torch", "--like", "refopt")[1]
    assert "They agree" in text and "≠" not in text


def test_several_rules_share_a_table_and_the_settings_that_they_have(capsys):
    words = [
        "sgd",
        "momentum",
        "adam",
        "adam.lr=0.25",
        "--x",
        "-1",
        "--grad",
        "-2",
        "lr=1",
        "eps=0",
    ]
    text = command(capsys, "explain", *words)[1]
    assert "step 2 SGD momentum Adam" in text and "≠" not in text
    assert text.endswith("new x [3] [4.8] [-0.5] change in x [2] [3.8] [0.25]")


def test_columns_that_do_not_fit_go_below(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = ["SGD", "Muon", "Shampoo", "Adam", "Adafactor"]
    lines = printed(capsys, *names, "--steps", "1").splitlines()
    headings = [line.split()[2:] for line in lines if line.startswith("step 1")]
    assert len(headings) > 1 and [name for some in headings for name in some] == names
    no_row_is_wrapped = all(("[" in line) == ("]" in line) for line in lines)
    assert no_row_is_wrapped and max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("pairing", "turned"),
    [("adjacent", "[0.540302 0.841471 0 0]"), ("halves", "[0.540302 0 0.841471 0]")],
)
def test_rope_turns_a_pair_and_keeps_the_dot_products_relative(capsys, pairing, turned):
    text = command(capsys, "explain", "rope", f"pairing={pairing}", "--x", "1,0,0,0")[1]
    assert f"new x {turned}" in text
    assert "query at 0 1 0.5403 -0.4161 -0.99 query at 1 0.5403 1 0.5403 -0.4161" in text


def test_a_plot_without_a_name_overwrites_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sgd-muon.png").write_text("mine")
    status, text = command(capsys, "explain", "sgd", "muon", "sgd.lr=1", "--steps", 4, "--plot")
    assert status == 0 and text.startswith("SGD, lr=1: diverged at step 2 Muon, lr=0.1: final loss")
    assert text.endswith("Wrote sgd-muon-2.png")
    assert (tmp_path / "sgd-muon.png").read_text() == "mine"
    assert (tmp_path / "sgd-muon-2.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "frames"), [("riemannianadam", 4), ("rope", 3)])
def test_an_animation_has_a_frame_for_each_point(tmp_path, capsys, name, frames):
    assert command(capsys, "explain", name, "--steps", 3, "--plot", tmp_path / "a.gif")[0] == 0
    with Image.open(tmp_path / "a.gif") as animation:
        assert animation.n_frames == frames


@pytest.mark.parametrize(
    "rule",
    [
        refopt.SGD(0.1),
        refopt.Twiddle(0.1, "sgd"),
        refopt.RiemannianSGD(0.1, manifold=refopt.Sphere()),
        refopt.RiemannianSGD(0.1, manifold=refopt.PoincareBall()),
    ],
    ids=["valley", "circle", "sphere", "disk"],
)
def test_descent_ends_at_the_marked_minimum(rule):
    scene = landscapes.scene_of(rule)
    points = landscapes.trajectory(rule, scene.loss, np.array(scene.start), 80)
    assert np.allclose(points[-1], scene.minimum, atol=0.02)


@pytest.mark.parametrize(
    ("losses", "outcome"),
    [
        ([5, 1e4, 2], "final loss 2"),
        ([5, 6], "final loss 6, higher than at the start"),
        ([5, 1e4, 7, 1e3, 1e5], "diverged at step 3"),
        ([5, np.nan], "diverged at step 1"),
    ],
)
def test_the_outcome_of_a_run(losses, outcome):
    assert landscapes.outcome(np.array(losses)) == outcome


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("adamm", "Did you mean Adam"),
        ("lr=1", "name a rule"),
        ("adam Adam", "named twice"),
        ("adam beta=0.5", "Did you mean betas"),
        ("sgd adam sgd.betas=0,0", "unknown setting of SGD 'betas'"),
        ("sgd adam.lr=1", "unknown rule of this command 'Adam'"),
        ("adam eps=-1", "eps must lie in"),
        ("adam --x one", "--x takes numbers"),
        ("adam --grad 1,2,3", "gradient has shape"),
        ("adam --grad 1,2 --grad 3,4 --steps 1", "--steps is only 1"),
        ("riemannianadam --x 1,1", "not on Sphere"),
        ("adam twiddle --plot", "different spaces"),
        ("adam --x nan,1 --plot", "one point of 2 numbers"),
        ("adam --plot notes.txt", "ends in"),
        ("rope adam", "not an optimizer"),
        ("rope --x 1,2,3", "dims must be even"),
    ],
)
def test_bad_input(tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    status, text = command(capsys, "explain", *words.split())
    assert status == 2 and cause in text and not list(tmp_path.iterdir())
