"""`TorchTarget` adapts itself to the class that it wraps."""

import functools

import pytest
import torch

from conformance.checking import runner
from conformance.targets import open_targets
from conformance.targets.pytorch import TorchTarget


def verdicts(target, pattern):
    cases = [c for c in runner.select([pattern], "float32") if not c.is_large]
    cases = [case for case in cases if "mixed-dtypes" not in case.needs]
    return {r.case.id: r.status for r in runner.check(target, cases)}


def textbook_adam(counted_in, corrects_in_place=False):
    class Adam(torch.optim.Optimizer):
        def __init__(self, params, lr=1.0, beta1=0.5, beta2=0.5, epsilon=1.0):
            keys = {"lr": torch.tensor(lr), "b": (beta1, beta2), "eps": epsilon, "n": 0}
            super().__init__(params, keys)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                assert torch.is_tensor(group["lr"])
                group["n"] += 1
                for x in (x for x in group["params"] if x.grad is not None):
                    own, (b1, b2) = self.state[x], group["b"]
                    own["n"] = own.get("n", 0) + 1
                    t = (own if counted_in == "state" else group)["n"]
                    old, new = (1 - b1 ** (t - 1), 1 - b1**t) if corrects_in_place else (1, 1)
                    m = b1 * old * own.get("exp_avg", 0) + (1 - b1) * x.grad
                    own["exp_avg"] = m / new
                    own["second"] = b2 * own.get("second", 0) + (1 - b2) * x.grad**2
                    root = (own["second"] / (1 - b2**t)).sqrt()
                    x -= group["lr"] * m / (1 - b1**t) / (root + group["eps"])

    return Adam


@pytest.mark.parametrize(("counted_in", "like"), [("state", "torch"), ("group", "luma")])
def test_names_counts_and_a_tensor_rate_of_its_own(counted_in, like):
    target = TorchTarget(textbook_adam(counted_in), like)
    found = verdicts(target, "adam/*")
    assert "failed" not in found.values() and found["adam/step-2"] == "passed"
    assert target.supports["Adam"] >= {"groups", "read-state"}


def test_a_corrected_moment_under_the_usual_name_is_no_alarm():
    target = TorchTarget(textbook_adam("state", corrects_in_place=True))
    found = verdicts(target, "adam/*")
    # Its correction is truly wrong once beta1 has changed.
    assert [id for id, status in found.items() if status == "failed"] == ["adam/changed-settings"]
    assert "'exp_avg' holds the moment in another form" in target.remarks("Adam")[0]


def test_open_constructors_lose_nothing():
    class Adam(torch.optim.Adam):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    plain = open_targets("torch.optim:Adam")[0].supports
    assert plain["Adam"] >= {"amsgrad", "decoupled_decay", "maximize", "set-state"}
    for make in (Adam, functools.partial(Adam, foreach=True), lambda p, **k: Adam(p, **k)):
        assert TorchTarget({"Adam": make}).supports == plain


def test_decay_rate_keeps_the_name_that_the_class_has():
    def adafactor(params, lr, eps, decay_rate, clip_threshold):
        return torch.optim.Adafactor(params, lr, decay_rate, eps, clip_threshold)

    assert verdicts(TorchTarget(adafactor, "torch"), "adafactor/step-2") == {
        "adafactor/step-2": "passed"
    }


def test_state_that_is_not_saved_fails_a_reload():
    class Adam(torch.optim.Adam):
        def state_dict(self):
            return super().state_dict() | {"state": {}}

    cases = [case for case in runner.select(["adam/*"], "float32") if "reload" in case.needs][:1]
    found = [runner.check(TorchTarget(c), cases)[0].status for c in (Adam, torch.optim.Adam)]
    assert found == ["failed", "passed"]
