"""What a maintainer is told of a failure, and of the cases that did not run."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from conformance import cases
from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.checking.experiments import Bench
from conformance.protocol.judge import judge
from conformance.suite import records
from conformance.targets.reference import ReferenceTarget
from tests.conformance.faulty import FAULTS, GOLDEN, Faulty, chosen, diagnosis_of, spoiling, using
from tests.support import command

late_tail = spoiling(lambda run, n, x, i: (i >= 12) & (run.state.step >= 5))
raising = FAULTS["raises-on-scalars"][0]


class Narrow(ReferenceTarget):
    name = "narrow"
    like = "torch"
    supports = {"Lion": {"float64", "betas", "reload"}}  # noqa: RUF012


class TorchStyle(ReferenceTarget):
    supports = {"Adam": {"float32", "betas", "eps"}}  # noqa: RUF012


class Scribbling(Faulty):
    """Overwrites the gradients, on top of another fault."""

    def run(self, request):
        reply = super().run(request)
        return reply | {"gradients": {name: g * 0 for name, g in reply["gradients"].items()}}


@pytest.fixture(autouse=True)
def read_the_golden_files_once(monkeypatch):
    monkeypatch.setattr(records, "read", lambda: GOLDEN)


def target(name):
    return ["--target", f"{__name__}:{name}"]


def test_show_prints_settings_shapes_and_inputs(capsys):
    status, text = command(capsys, "show", "Adam/Step-10")
    first = chosen("adam/step-10")[0].request["steps"][0]["gradients"]["w"][0, 0]
    assert status == 0 and "betas=[0.75, 0.875]" in text and "w: float32 (3, 5)" in text
    assert "State at the start" in text and f"{first:.6g}" in text
    assert f"{first:.9g}" in command(capsys, "show", "adam/step-10", "--full")[1]


@pytest.mark.parametrize(
    "id", ["sgd/hundreds-and-empty", "sgd/chunk-edges", "sphere/*", "rotary/*"]
)
def test_show_abridges_any_kind_of_case(capsys, id):
    status, text = command(capsys, "show", chosen(id)[0].id)
    assert status == 0 and "Expected" in text and len(text) < 6000


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "adam/frist-step"], "Did you mean adam/first-step"),
        (["show", "adam/first-step", "--like", "keras"], "add --target"),
        (["show", "lion/first-step", *target("Narrow")], "needs float32"),
        (["check", "--min-coverage", "0.8"], "is a percentage"),
        (["check", "--min-coverage", "101"], "is a percentage"),
        (["check", "--min-coverage", "most"], "is a percentage"),
    ],
)
def test_bad_input_names_its_cause(capsys, words, cause):
    status, text = command(capsys, *words)
    assert status == 2 and cause in text


def test_show_and_the_page_say_when_and_where_a_target_goes_wrong(capsys, tmp_path):
    status, text = command(capsys, "show", "sgd/trajectory", *target("late_tail"))
    words = ["check", "-k", "sgd/trajectory", *target("late_tail"), "--html", tmp_path / "page"]
    assert f"refopt show sgd/trajectory --target {__name__}:late_tail" in command(capsys, *words)[1]
    assert status == 1
    for shown in (text, (tmp_path / "page").read_text()):
        assert "Step 5 of 12" in shown and "3 of 15 elements" in shown
        assert "flat indices 12–14" in shown and "rows 2; columns 2–4" in shown
    assert command(capsys, "show", "sgd/first-step", *target("late_tail"))[0] == 0


def test_an_exception_has_its_traceback_and_is_reported_once(capsys, tmp_path):
    assert "in _raise_on_scalars" in command(capsys, "show", "sgd/ranks", *target("raising"))[1]
    selection = ["-k", "sgd/ranks", "-k", "sgd/rough*", "-k", "sgd/first-step"]
    _, text = command(capsys, "check", *selection, *target("raising"), "--html", tmp_path / "page")
    assert re.search(r"sgd/ranks and \d more with the same error", text)
    assert "some tensor is a scalar" in text
    assert (tmp_path / "page").read_text().count("in _raise_on_scalars") == 1


def test_a_changed_gradient_hides_no_wrong_parameter():
    (case,) = chosen("sgd/first-step")
    reply = Scribbling(after_step=FAULTS["tail-of-4"][0].after_step).run(case.request)
    result = judge("", case, reply, reads_state=True)
    assert result.worst.field == "parameters.w"
    assert re.fullmatch(r"parameters\.w.*; gradients\.w.*changed its input\)", result.message)
    allowed = judge("", case, reply, reads_state=True, overwrites_gradients=True)
    assert allowed.status == "failed" and "gradients" not in allowed.message


def test_a_changed_gradient_hides_no_mistake():
    with cases.catalogue()["adam-eps-under-root"].planted():
        results = runner.check(Scribbling(), chosen("adam/eps", "adam/trajectory"))
    (found,) = diagnose(results)
    assert found.mistakes == ["adam-eps-under-root"] and "overwrites the caller's" in str(found)


@pytest.mark.parametrize("mistake", ["step-count-shared", "missing-gradient-as-zero"])
def test_mistakes_that_agree_on_a_case_are_told_apart_or_called_alike(mistake):
    class Mistaken(Faulty):
        def run(self, request):
            with cases.catalogue()[mistake].planted():
                return {"parameters": super().run(request)["parameters"]}

        def declares(self, subject, feature):
            return feature != "read-state"

    late = chosen("adam/late-parameter")
    results = runner.check(Mistaken(), late)
    assert diagnose(results, Bench([Mistaken()], late))[0].mistakes == [mistake]
    assert str(diagnose(results)[0]).startswith("One of these, which the cases cannot tell apart")


@pytest.mark.parametrize(
    ("fault", "names"),
    [
        ("tail-of-long-tensors", ["block-edges", "transposed-both", "chunk-edges"]),
        ("overlap", ["block-edges"]),
        ("from-tensor-110", ["hundreds"]),
        ("reload", ["save-and-load", "reloaded-amsgrad"]),
        ("beta-clamped", ["high-betas", "defaults"]),
    ],
)
def test_a_fault_that_the_catalogue_lacks_is_located(fault, names):
    faulty, rule, words = FAULTS[fault]
    found = diagnosis_of(faulty, *(f"{rule}/{name}" for name in [*names, "first-step", "sizes"]))
    assert [word for word in words if word not in str(found)] == [] and found.mistakes == []


def test_a_single_step_is_no_evidence_against_a_hyperparameter():
    found = diagnosis_of(using("momentum", lambda _: 0.25), "sgd/first-step", "sgd/step-10")
    assert found.findings and "hyperparameter" not in str(found)


def test_a_few_passes_do_not_look_like_passing(capsys, tmp_path):
    files = [word for form in ("json", "junit", "html") for word in (f"--{form}", tmp_path / form)]
    selection = ["-k", "lion/float64", "-k", "lion/*-step", "-k", "lion/step-2", "-k", "lion/sizes"]
    status, text = command(capsys, "check", *target("Narrow"), *selection)
    assert status == 0 and text.endswith("but most cases did not run for Lion")
    status, text = command(
        capsys, "check", *target("Narrow"), *selection, *files, "--min-coverage=26%"
    )
    assert status == 1 and text.endswith("coverage is below 26% for Lion")
    for report in (text, (tmp_path / "junit").read_text(), (tmp_path / "html").read_text()):
        assert "1 of 4 (25%)" in report and "float32 (2), float32 and set-state (1)" in report
        assert "It follows the dialect of torch." in report and "state is not read" in report
    document = json.loads((tmp_path / "json").read_text())
    (coverage,) = document["coverage"]
    assert (coverage["percent"], coverage["too_low"], coverage["unlocks"]["float32"]) == (
        25,
        True,
        2,
    )
    assert document["targets"][0]["declarations"]["It follows the dialect of torch."] == ["Lion"]
    assert ElementTree.parse(tmp_path / "junit").find(".//*[@name='coverage']/failure") is not None
    assert command(capsys, "check", *target("Narrow"), *selection, "--min-coverage=25")[0] == 0


def test_extensions_and_other_dialects_do_not_count_against_a_target(capsys):
    names = [
        "first-step",
        "like-keras",
        "row-gradient",
        "rough-all-switches",
        "small-updates-float16",
    ]
    selection = np.ravel([("-k", f"adam/{name}*") for name in names])
    status, text = command(capsys, "check", *target("TorchStyle"), *selection, "--min-coverage=100")
    assert status == 0 and "1 of 1 (100%)" in text and "not counted: 4 more" in text
