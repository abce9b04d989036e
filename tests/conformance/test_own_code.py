"""A user's function or class is checked without an adapter."""

import functools
from pathlib import Path

import mlx.core as mx
import mlx.optimizers
import numpy as np
import pytest

from conformance.checking import runner
from conformance.protocol.declaration import Declaration
from conformance.targets import open_targets
from conformance.targets.function import FunctionTarget
from conformance.targets.mlx_optimizers import MLXTarget
from conformance.targets.names import rule_in_name
from conformance.targets.reference import ReferenceTarget
from conformance.targets.target import CannotRunError
from refopt.registry import rules
from tests.conformance import textbook
from tests.support import command


def statuses(target, *ids):
    cases = {case.id: case for case in runner.select(ids)}
    return [runner.check_case(target, cases[id]).status for id in ids]


def test_textbook_functions_pass_with_their_state_set_and_read():
    (target,) = open_targets(textbook.__file__)
    cases = [c for c in runner.select() if not c.is_large or c.id.startswith("lion/hundreds")]
    results = [r for r in runner.check(target, cases) if r.status != "unsupported"]
    assert {r.status for r in results} == {"passed"} and not any(
        map(target.remarks, target.supports)
    )
    assert len({r.case.subject for r in results}) == 5
    needed = {need for r in results for need in r.case.needs}
    assert needed >= {"set-state", "groups", "maximize", "empty-tensor", "residual", "Sphere"}


def test_a_function_that_keeps_the_callers_gradient_fails_when_it_is_reused():
    def sgd(x, g, state, t, lr, momentum, dampening, nesterov, weight_decay):
        new = textbook.sgd(x, g, state, t, lr, momentum, dampening, nesterov, weight_decay)
        if t == 1 and momentum:
            g[...] = state["velocity"]
            state["velocity"] = g
        return new

    cases = [case for case in runner.select(["sgd/*"]) if "reused-gradients" in case.needs]
    assert "failed" in {r.status for r in runner.check(FunctionTarget(sgd), cases)}
    assert statuses(FunctionTarget(sgd), "sgd/trajectory") == ["passed"]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("\ufeffdef Lion(x, g, lr, betas):\r\n  return x - oops\r\n", 1, "line 2: return x - oops"),
        ("def lion(x, g, lr, betas):\n  x -= g", 1, "must return the new parameter"),
        ("def lion(x, g, lr, betas):\n  return x.T", 1, "returned the shape (5, 3) for (3, 5)"),
        ("def lion(x, g, lr):\n  return x -", 2, "SyntaxError: invalid syntax, in"),
        ("import sys\nsys.exit(3)", 2, "line 2: sys.exit(3)"),
        ("def step(x, g, lr): ...", 2, "has no function with the name of a rule"),
        ("def lion(x, g, lr, beta): ...", 2, "no setting 'beta'. Did you mean betas?"),
        ("def lion(x, g, betas): ...", 2, "needs the learning rate"),
        ("def lion(state, x, g, lr): ...", 2, "must come first"),
        ("def lion(x, g, lr): ...\ndef lion_step(x, g, lr): ...", 2, "two functions for Lion"),
    ],
)
def test_a_faulty_file_gets_a_message_that_names_the_cause(
    tmp_path, monkeypatch, capsys, source, status, words
):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_bytes(source.encode())
    result = command(capsys, "check", "--target", "mine.py", "-k", "lion/first-step")
    assert result[0] == status and words in result[1]


def test_a_class_is_named_on_the_command_line(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(
        "from mlx.optimizers import Lion, Optimizer\n"
        "class Turbo(Optimizer):\n"
        "    init_single, apply_single = Lion.init_single, Lion.apply_single\n"
        "    def __init__(self, lr, betas):\n"
        "        super().__init__()\n"
        "        self.betas, self.weight_decay = betas, 0\n"
    )
    unnamed, named, misspelt = (
        command(capsys, "check", "--target", f"{file}:{name}", "-k", "lion/step-2")
        for name in ("Turbo", "Turbo:lion", "Trubo")
    )
    assert unnamed[0] == 2 and "FILE.py:Turbo:AdamW" in unnamed[1]
    assert named[0] == 0 and "Did you mean Turbo" in misspelt[1]


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *[("FusedAdamW", "AdamW"), ("AdamW8bit", "AdamW"), ("DeepSpeedCPUAdam", "Adam")],
        *[("RMSpropTF", "RMSprop"), ("Adadelta", "AdaDelta"), ("my_sgd_kernel", "SGD")],
        *[(f"Fused{rule}8bit", rule) for rule in rules() if rule[1].islower()],
        *[(rule, rule) for rule in rules()],
        *[("QAdam", None), ("Qadam", None), ("AdamP", None), ("SGDW", None), ("Million", None)],
    ],
)
def test_the_rule_is_told_from_a_name(name, rule):
    if rule:
        assert rule_in_name(type(name, (), {})) == rule
    else:
        with pytest.raises(CannotRunError, match="does not tell"):
            rule_in_name(type(name, (), {}))


def test_an_argument_with_the_name_of_an_add_on_is_left_alone():
    def lion(x, g, state, lr, betas, ema=1.0, cautious="never", lookahead=-1):
        direction = np.sign(betas[0] * state["exp_avg"] + (1 - betas[0]) * g)
        state["exp_avg"] = betas[1] * state["exp_avg"] + (1 - betas[1]) * g
        return x + lookahead * ema * lr * direction * (cautious == "never")

    ids = "lion/trajectory", "lion/cautious-rescaled"
    assert statuses(FunctionTarget(lion), *ids) == ["passed", "unsupported"]


def test_a_declared_argument_gets_an_add_on():
    def lion(x, g, state, lr, betas, weight_decay, caution):
        move = -lr * np.sign(betas[0] * state["exp_avg"] + (1 - betas[0]) * g)
        state["exp_avg"] = betas[1] * state["exp_avg"] + (1 - betas[1]) * g
        mask = (move * g <= 0) & (g != 0) if caution else np.ones_like(g)
        return x * (1 - lr * weight_decay) + move * mask / (max(mask.mean(), 1e-3))

    target = FunctionTarget(lion, declarations={"Lion": {"arguments": {"cautious": "caution"}}})
    ids = "lion/trajectory", "lion/cautious-rescaled", "lion/cautious", "lion/cautious-decay"
    assert statuses(target, *ids) == ["passed", "passed", "failed", "unsupported"]


class Forwarding(mlx.optimizers.Adam):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Swallowing(mlx.optimizers.Adam):
    def __init__(self, learning_rate, eps=0.125, **kwargs):
        super().__init__(learning_rate, kwargs.get("betas", (0.5, 0.5)), eps)


@pytest.mark.parametrize("make", [Forwarding, Swallowing, functools.partial(Forwarding, eps=1.0)])
def test_open_constructors_and_other_defaults_lose_no_case(make):
    found = statuses(MLXTarget(make, "mlx"), "adam/step-2", "adam/defaults", "adam/amsgrad")
    assert found == ["passed", "passed", "unsupported"]


def test_defaults_are_checked_on_request():
    assert statuses(MLXTarget(Swallowing, "mlx", own_defaults=True), "adam/defaults") == ["failed"]


def test_declared_names_apply_after_construction_and_must_exist():
    def lion(x, g, state, lr, decays=(0.5, 0.5)):
        return textbook.lion(x, g, state, lr, decays)

    target = FunctionTarget(lion)
    assert statuses(target, "lion/step-2") == ["unsupported"]
    target.declarations = {"Lion": Declaration(arguments={"betas": "decays"})}
    assert statuses(target, "lion/step-2") == ["passed"]
    for wrong in (Declaration(arguments={"betas": "decay"}), Declaration(moments={"exp_avg": "m"})):
        target.declarations = {"Lion": wrong}
        with pytest.raises(ValueError, match="unknown"):
            statuses(target, "lion/step-2")


class Scaled(mlx.optimizers.Lion):
    """Right, but its moment is three times the rule's."""

    def apply_single(self, gradient, parameter, state):
        return super().apply_single(3 * gradient, parameter, state)


class Forgetful(mlx.optimizers.Lion):
    """Its moment is right after several steps only if it has seen all of them."""

    def apply_single(self, gradient, parameter, state):
        state["m"] = state.get("copy", mx.zeros_like(gradient))
        new = super().apply_single(gradient, parameter, state)
        state["copy"] = state["m"]
        return new


@pytest.mark.parametrize(
    ("make", "note"),
    [(Scaled, "holds the moment in another form"), (Forgetful, "state is not set")],
)
def test_state_of_another_form_is_no_alarm_and_is_mentioned(make, note):
    target = MLXTarget(make, "mlx")
    assert statuses(target, "lion/trajectory", "lion/step-2") == ["passed", "unsupported"]
    assert note in target.remarks("Lion")[0]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"status": "error", "message": "no cheese"}, "no cheese"),
        ({"status": "unsupported", "message": "not today"}, "replied unsupported: not today"),
        ({"status": "fine"}, "its status is 'fine'"),
        (None, "must be a dict"),
    ],
)
def test_a_python_targets_status_is_heard(reply, words):
    target = ReferenceTarget()
    target.run = lambda request: reply
    (result,) = runner.check(target, runner.select(["lion/step-2"])[:1])
    assert result.status == "failed" and words in result.message
