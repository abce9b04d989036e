"""`--rules` and `as_test_of_rule`, as the author of a rule uses them."""

import os
from contextlib import contextmanager

import pytest

from conformance.suite import twins
from conformance.targets.source import rules_of
from conformance.testing import as_test_of_rule
from mlx_backend.optimizers.base import optimizer_of
from refopt.registry import rules
from tests.support import command

TWIN = '''
from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import mlx.core as mx
import numpy as np

import mlx_backend as optim
import refopt


@dataclass(frozen=True, eq=False, kw_only=True)
class Unit_StepState(refopt.State):
    average: refopt.FirstMoment


@dataclass(frozen=True)
class Unit_Step(refopt.Rule[Unit_StepState]):
    """Steps of one length."""

    beta: refopt.DecayRate = 0.99
    eps: refopt.NonNegative = 1e-8
    length: Literal["one", "two", "three"] = "one"

    def init(self, x):
        return Unit_StepState(average=refopt.zeros(x.shape))

    def step(self, x, g, state):
        """x ← x − lr · m / ‖m‖"""
        m = self.beta * state.average + g
        rate = self.learning_rate * {"one": 1, "two": 2, "three": 3}[self.length]
        x = x - rate * m / (np.linalg.norm(m) + self.eps)
        return x, Unit_StepState(state.step + 1, average=m)
'''
ON_MLX = """

@optim.register
class OnMlx(optim.Rule):
    SPEC = Unit_Step

    def apply_single(self, g, x, state):
        m = state["average"] = self.beta * state["average"] + g
        rate = self.learning_rate * {"one": 1, "two": 2, "three": 3}[self.length]
        return x - rate * m / (mx.sqrt(mx.sum(m * m)) + self.eps)
"""
ALONE = """
import mlx_backend as optim


@optim.register
class Alone(optim.Rule):
    def apply_single(self, g, x, state):
        return x - self.learning_rate * g
"""
RIGHT = TWIN + ON_MLX


@pytest.fixture
def file(tmp_path):
    def write(source):
        (path := tmp_path / "mine.py").write_text(source, encoding="utf-8")
        return path

    return write


@contextmanager
def twin_in(path):
    with rules_of(path) as (twin,):
        yield twin


def test_a_right_rule_passes_in_worker_processes_and_leaves_no_name(file, capsys, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # one worker then takes both rules
    before, other = rules(), RIGHT.replace("Unit_Step", "Other").replace("OnMlx", "OtherOnMlx")
    source = RIGHT + other.replace("from __future__ import annotations", "") + ALONE
    status, text = command(capsys, "check", "--rules", file(source), "-k", "first-step")
    assert status == 0 and "4 passed, 0 failed" in text
    assert "Not checked: Alone has no twin" in text and rules() == before


def test_a_wrong_rule_fails_and_the_report_tells_how_to_see_the_case(file, capsys):
    path = file(TWIN + ON_MLX.replace(" + self.eps", ""))
    status, text = command(capsys, "check", "--rules", path, "-k", "step-")
    assert status == 1 and "The hyperparameter eps is ignored" in text
    status, text = command(capsys, *text.partition("To see one: refopt ")[2].split()[:6])
    assert status == 1 and "Wrong at the end" in text


@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ("", "", []),
        ("mx.sum(m * m)", "mx.sum(m * m, -1, keepdims=True)", ["step-10", "rough-length-three"]),
        ('"three": 3', '"three": 2', ["rough-length-three"]),
    ],
)
def test_a_rule_as_a_test(file, old, new, failing):
    with twin_in(file(TWIN + ON_MLX.replace(old, new))) as twin:
        test, failed = as_test_of_rule(optimizer_of(twin), "step-10", "length-three"), []
        recipes = test.pytestmark[0].args[1]
        for recipe in recipes:
            try:
                test(recipe)
            except AssertionError:
                failed.append(recipe.id.partition("/")[2])
    assert len(recipes) == 2 and failed == failing


@pytest.mark.parametrize(
    ("old", "new", "id", "reason"),
    [
        (" + self.eps", "", "zero-gradients", "not finite"),
        ("norm(m)", "norm(m, 'fro')", "ranks", "raises ValueError"),
        ("rate * m", "1e-12 * rate * m", "first-step", "could hide the step"),
        ("rate * m", "rate * np.roll(m, 1)", "large", "depends on the place"),
    ],
)
def test_a_case_that_the_twin_cannot_answer_is_named(file, old, new, id, reason):
    with twin_in(file((TWIN + ON_MLX).replace(old, new, 1))) as twin:
        (recipe,) = (case for case in twins.recipes_of(twin) if case.id.endswith(f"/{id}"))
        with pytest.raises(twins.NoCaseError, match=reason):
            twins.filled(recipe)


def test_small_steps_are_checked_at_a_higher_rate(file):
    with twin_in(file(RIGHT.replace("rate * m", "1e-5 * rate * m"))) as twin:
        (recipe,) = (case for case in twins.recipes_of(twin) if case.id.endswith("first-step"))
        assert twins.filled(recipe).request["steps"][0]["learning_rate"] >= 4


def test_a_twin_is_explained(file, capsys):
    status, text = command(capsys, "explain", "unit_step", "--rules", file(RIGHT), "beta=0.5")
    assert status == 0 and "Steps of one length. x ← x − lr · m / ‖m‖" in text and "m [[ 3" in text


@pytest.mark.parametrize(
    ("words", "source", "cause"),
    [
        (["check"], ALONE, "Alone has no twin in NumPy"),
        (["explain", "alone"], ALONE, "Alone has no twin in NumPy"),
        (["check"], TWIN, "registers no rule"),
        (["check"], RIGHT + "1 / 0", "ZeroDivisionError"),
        (["explain", "unitstep"], RIGHT, "Did you mean Unit_Step"),
    ],
    ids=["check-alone", "explain-alone", "unregistered", "raises", "typo"],
)
def test_bad_input(file, capsys, words, source, cause):
    before = rules()
    status, text = command(capsys, *words, "--rules", file(source))
    assert status == 2 and cause in text and rules() == before
