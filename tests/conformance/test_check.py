import json
import re
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import mlx.core as mx
import mlx.optimizers
import pytest

from conformance.checking import runner
from conformance.checking.diagnosis import diagnose
from conformance.commands.main import main
from conformance.protocol.case import SPEC_VERSION
from conformance.protocol.requests import in_dialect
from conformance.targets.mlx_optimizers import MLXTarget
from conformance.targets.reference import ReferenceTarget
from conformance.testing import as_test
from tests.support import command

LION = ["-k", "lion/first-step", "-k", "lion/step-2"]


def child(manner):
    return shlex.join([sys.executable, "-m", "tests.conformance.child", manner])


class Impostor(ReferenceTarget):
    """Follows a dialect, whatever the request says, and may add an error of its own."""

    supports = {"Adam": {"*"}, "RMSprop": {"*"}}  # noqa: RUF012

    def __init__(self, dialect="keras", error=0.0):
        self.dialect, self.error = dialect, error

    def run(self, request):
        reply = super().run(in_dialect(request, self.dialect))
        return {
            "parameters": {k: x + x.dtype.type(self.error) for k, x in reply["parameters"].items()}
        }

    def declares(self, subject, feature):
        return feature != "read-state" and not feature.startswith("like-")


test_as_pytest_cases = as_test(
    MLXTarget({"sgd": mlx.optimizers.SGD}, like="mlx"), "sgd/nest*rov", "sgd/damp*ing"
)


def test_the_default_check_prints_the_device_and_writes_counts(tmp_path, capsys):
    status, text = command(
        capsys,
        "check",
        "-k",
        "adam/*ges-*",
        "-k",
        "adam/bf*16",
        "--dtype",
        "bfloat16",
        "--json",
        tmp_path / "r",
    )
    report = json.loads((tmp_path / "r").read_text())
    assert status == 0 and f"mlx_backend (compiled) on {mx.default_device().type.name}" in text
    assert [report[key] for key in ("passed", "failed", "unsupported", "spec_version")] == [
        4,
        0,
        0,
        SPEC_VERSION,
    ]


def test_a_failure_shows_where_by_how_much_and_why(capsys):
    status, text = command(capsys, "check", "--target", f"{__name__}:Impostor", "-k", "adam/eps")
    assert status == 1 and "Diagnosis: adam-eps-misplaced" in text
    assert re.search(r"adam/eps parameters.w\[\d, \d\]: got \S+, expected \S+ ± \d", text)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--target", "refopt", "-k", "no-such-case"], "Nothing was checked"),
        (["--dtype", "float64", "-k", "lion"], "Nothing was checked"),
        (["--target", "refopt", "--device", "gpu"], "runs on cpu, not on gpu"),
        (["--target", "trch"], "Did you mean torch"),
        (["--target", "json:JSONDecoder"], "is no Target"),
        (["--target", "nowhere:x"], "cannot load"),
        (["--like", "kears"], "Did you mean keras"),
        (["--exec", "no-such-program"], "no handshake"),
        (["--exec", "echo hello"], "where a length belongs"),
        (["--json", "no/such/folder"], "no folder"),
    ],
)
def test_a_run_that_checks_nothing_is_no_success(capsys, words, cause):
    status, text = command(capsys, "check", *words)
    assert status == 2 and cause in text


@pytest.mark.skipif(mx.is_available(mx.gpu), reason="this machine has a GPU")
def test_the_gpu_does_not_fall_back(capsys):
    assert command(capsys, "check", "--device", "gpu") == (
        2,
        "refopt check: MLX finds no GPU on this machine",
    )


def test_a_missing_peer_gets_its_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "geoopt", None)
    status, text = command(capsys, "check", "--target", "geoopt")
    assert status == 2 and "pip install geoopt" in text


@pytest.mark.parametrize(
    ("manner", "verdict"),
    [
        ("crash", "(exit status 1). Its standard error ends: out of cheese"),
        ("hang", "did not reply within 1 s"),
        ("noise", "printed b'debu'"),
        ("garbage", "no valid CBOR"),
        ("shape", "shape (5, 3), expected (3, 5)"),
        ("silent", "the reply has no parameters.w"),
        ("decline", "declared, but replied unsupported: not today"),
    ],
)
def test_a_child_that_misbehaves_fails_one_case(capsys, manner, verdict):
    status, text = command(capsys, "check", "--exec", child(manner), "--timeout", 1, *LION)
    assert status == 1 and verdict in text and text.endswith("1 passed, 1 failed, 0 unsupported")


def test_a_targets_text_stays_text_in_every_report(tmp_path, capsys):
    files = [word for form in ("json", "junit", "html") for word in (f"--{form}", tmp_path / form)]
    _, text = command(capsys, "check", "--exec", child("markup"), *LION, *files)
    assert r"[/b] <script>\x1b[2J" in text
    page, suite = (
        (tmp_path / "html").read_text(),
        ElementTree.parse(tmp_path / "junit").find("testsuite"),
    )
    assert (
        "&lt;script&gt;" in page
        and "<script" not in page
        and "<i>" not in page
        and page.count("<circle") == 1
    )
    assert (suite.get("name"), suite.get("failures"), len(suite.findall("*/failure"))) == (
        "<i>child",
        "1",
        1,
    )


@pytest.mark.parametrize(
    ("manner", "status", "words"),
    [("shape", 0, "1 failed as expected"), ("well", 1, "passed, but was to fail: known")],
)
def test_expected_failures(tmp_path, capsys, manner, status, words):
    (tmp_path / "x").write_bytes('\ufeff# why\r\n"*child: lion/first-*" = "known"\r\n'.encode())
    result = command(
        capsys, "check", "--exec", child(manner), *LION, "--expect-failures", tmp_path / "x"
    )
    assert result[0] == status and words in result[1]


@pytest.mark.slow
def test_the_diagnosis_names_another_dialect_and_admits_ignorance():
    chosen = [case for case in runner.select(["adam/*"], "float32") if not case.is_large]
    chosen = [case for case in chosen if case.id.count("-") < 2]
    (other,), (unknown,) = (
        diagnose(runner.check(t, chosen)) for t in (Impostor(), Impostor("torch", 0.01))
    )
    assert other.dialects == ["keras"] and "--like keras" in str(other)
    assert (unknown.mistakes, unknown.dialects) == ([], []) and "in every case" in str(unknown)


def test_a_users_adapter_is_judged_by_the_dialect_given(capsys):
    words = ["check", "--target", f"{__name__}:Impostor", "-k", "adam/eps"]
    assert [command(capsys, *words, *like)[0] for like in ([], ["--like", "Keras"])] == [1, 0]


@pytest.mark.slow
def test_without_mlx_all_but_the_default_check_works(tmp_path):
    def refopt(*words):
        script = "import sys; sys.modules['mlx'] = None;"
        script += "from conformance.commands.main import main; sys.exit(main())"
        return subprocess.run(
            [sys.executable, "-c", script, *words], capture_output=True, text=True
        )

    working = [
        ("explain", "adam"),
        ("inspect", "tests/refopt/format1/run.cbor"),
        ("check", "--exec", child("well"), *LION),
        ("exercise", "adam", str(tmp_path / "mine.py")),
        ("show", "adam/first-step", "--target", "refopt"),
        ("export", str(tmp_path / "cases"), *LION),
    ]
    assert [words for words in working if refopt(*words).returncode] == []
    assert (failed := refopt("check")).returncode == 2 and "pip install" in failed.stderr
    assert "it needs MLX" in refopt("lora").stderr


def test_without_its_extra_lora_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert main(["lora", "--train"]) == 2 and "refopt[lora]" in capsys.readouterr().err
