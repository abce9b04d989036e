"""`refopt exercise` writes a starter, and `refopt check` grades what a student makes of it."""

import ast
import json
from pathlib import Path

import pytest

from conformance import cases
from conformance.checking import beginners, runner
from conformance.commands.starter import starter
from conformance.suite import records
from conformance.targets import open_targets
from refopt.registry import rules
from tests.conformance.solutions import ADAM, BY_THE_REFERENCE, SOLUTIONS, filled_in
from tests.support import command

FEW = ("first-step", "step-10")


@pytest.fixture(scope="module")
def golden():
    return records.read()


@pytest.fixture(autouse=True)
def in_an_empty_folder(golden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(records, "read", lambda: golden)


def write(rule, body):
    text = filled_in(starter(rules()[rule], records.read(), "refopt check"), body)
    Path("mine.py").write_text(text, encoding="utf-8")
    return text


def graded(capsys, *options, rule="adam", names=FEW):
    selection = [word for name in names for word in ("-k", f"{rule}/{name}")]
    return command(capsys, "check", "--target", "mine.py", *selection, *options)


def assert_passes(rule, body, chosen):
    write(rule, body)
    (target,) = open_targets("mine.py")
    results = runner.check(target, [c for c in records.read() if c.subject == rule and chosen(c)])
    assert [result.message for result in results if result.status == "failed"] == []
    assert "passed" in {result.status for result in results} and not target.remarks(rule)


def is_plain(case):
    return case.id.endswith(("/trajectory", "/step-10", "sgd/defaults", "asgd/rough"))


def test_an_untouched_starter_is_told_so_and_no_file_is_overwritten(capsys):
    status, text = command(capsys, "exercise", "adam", "mine.py")
    assert status == 0 and "refopt check --target mine.py" in text
    status, text = graded(capsys)
    assert status == 1 and "adam is not written yet" in text and "fails" not in text
    Path("mine.py").write_text("my work")
    status, text = command(capsys, "exercise", "adam", "mine.py")
    assert status == 2 and "already exists" in text and Path("mine.py").read_text() == "my work"


@pytest.mark.parametrize(
    ("rule", "file", "words"),
    [("adma", "a.py", "Did you mean Adam"), ("sgd", "a", "in .py"), ("sgd", "b/a.py", "no folder")],
)
def test_bad_arguments_write_nothing(capsys, rule, file, words):
    status, text = command(capsys, "exercise", rule, file)
    assert status == 2 and words in text and not any(Path().iterdir())


def test_a_starter_explains_its_arguments_and_holds_no_solution(golden):
    text = starter(rules()["Muon"], golden, "refopt check")
    function = ast.parse(text).body[-1]
    assert [type(statement) for statement in function.body] == [ast.Expr, ast.Raise]
    assert all(f"\n    {argument.arg}: " in text for argument in function.args.args)
    for fact in ("A = o·oᵀ", "(1 − lr · weight_decay) · x", "3.4445", 'state["velocity"]'):
        assert fact in text


@pytest.mark.parametrize("rule", SOLUTIONS)
def test_a_solution_from_the_starter_alone_passes(rule):
    assert_passes(rule, SOLUTIONS[rule], is_plain)


@pytest.mark.parametrize("rule", rules())
def test_every_starter_can_be_passed(rule):
    assert_passes(rule, BY_THE_REFERENCE.format(rule=rule), is_plain)


@pytest.mark.slow
@pytest.mark.parametrize("rule", rules())
def test_every_starter_can_be_passed_in_every_case(rule):
    assert_passes(rule, SOLUTIONS.get(rule, BY_THE_REFERENCE.format(rule=rule)), lambda _: True)
    for mistake in beginners.mistakes_for(rule).values():
        assert mistake.code and mistake.id not in cases.catalogue()


@pytest.mark.parametrize(
    ("old", "new", "mistake"),
    [
        ("**t", "**(t - 1)", "t-from-zero"),
        ("**t", "**(t + 1)", "t-off-by-one"),
        ("np.sqrt(v_hat)", "v_hat", "root-forgotten"),
        ("x - lr", "x + lr", "wrong-sign"),
        ("m / (1 - beta1**t), v / (1 - beta2**t)", "m, v", "adam-uncorrected"),
        ("(v_hat) + eps", "(v_hat + eps)", "adam-eps-under-root"),
        ("beta1, beta2 =", "beta2, beta1 =", "adam-betas-swapped"),
        ('state["exp_avg"], state["exp_avg_sq"] = m, v', "", "state-not-stored"),
        ("(np.sqrt(v_hat) + eps)", "np.sqrt(v_hat) + eps", "eps-outside-divisor"),
    ],
)
def test_a_mistake_is_named(capsys, old, new, mistake):
    write("Adam", ADAM.replace(old, new))
    status, text = graded(capsys, "--json", "grade.json")
    assert status == 1 and f"Diagnosis: {mistake}:" in text
    assert json.loads(Path("grade.json").read_text())["diagnoses"][0]["mistakes"] == [mistake]


@pytest.mark.parametrize(
    ("old", "new", "words", "line_with"),
    [
        ("return x", "x = x", "needs a last line", "def adam"),
        ("lr * m_hat", "lr * mhat", "misspelt", "mhat"),
        ("lr * m_hat", "lr * m_hat.T", "shapes do not fit", "m_hat.T"),
        ("np.sqrt", "__import__('math').sqrt", "such as np.sqrt", "'math'"),
    ],
)
def test_a_crash_gets_its_line_and_a_hint(capsys, old, new, words, line_with):
    lines = write("Adam", ADAM.replace(old, new)).splitlines()
    number = next(i for i, line in enumerate(lines, 1) if line_with in line)
    status, text = graded(capsys, names=["first-step"])
    assert status == 1 and words in text and f"In mine.py, line {number}" in text


@pytest.mark.slow
def test_the_first_wrong_step_is_shown_with_its_inputs_and_both_values(capsys):
    write("SGD", SOLUTIONS["SGD"].replace("+ g", "+ g + (t == 3)"))
    status, text = graded(capsys, rule="sgd", names=["trajectory", "first-step"])
    assert status == 1 and "No single known mistake" in text and "in step 3 of 12" in text
    momentum, g = (
        float(text.split(before)[1].split()[0].rstrip(",")) for before in ("momentum=", "] = ")
    )
    old, yours, right = map(float, text.split('state["velocity"]')[1].split()[2:5])
    assert (right, yours) == pytest.approx((momentum * old + g, right + 1), abs=1e-4)


def test_the_value_that_is_wrong_is_marked_and_the_others_are_not(capsys):
    write("Adam", ADAM.replace("g**2", "g**2 + 1"))
    status, text = graded(capsys, names=["step-10"])
    m, v = text.split('state["exp_avg')[1:]
    yours, right = map(float, v.split()[3:5])
    assert status == 1 and "t=10, lr=0.25" in text and "wrong" not in m
    assert yours - right == pytest.approx(1, abs=1e-4) and v.split()[5] == "wrong"


def test_a_pass_suggests_more_arguments_and_obeys_the_least_coverage(capsys):
    write("Adam", ADAM)
    status, text = graded(capsys, names=["first-step", "weight-decay"])
    assert status == 0 and "passes 1 of 1 case." in text and "weight_decay (1 case)" in text
    status, text = graded(capsys, "--min-coverage", "80", names=["first-step", "weight-decay"])
    assert status == 1 and "below 80%" in text
