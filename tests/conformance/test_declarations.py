import tomllib

import pytest

from conformance import cases
from conformance.checking import runner
from conformance.protocol.declaration import Declaration
from conformance.suite import records
from conformance.targets.reference import ReferenceTarget
from tests.conformance import libraries
from tests.conformance.libraries import Float32Rope, Library, in_8_bits, in_bfloat16
from tests.conformance.test_check import LION, child
from tests.support import command

GOLDEN = {case.id: case for case in runner.select()}


def statuses(target, declarations, *ids):
    target.declarations = declarations
    return [runner.check_case(target, GOLDEN[id]).status for id in ids]


def written(tmp_path, text):
    (tmp_path / "d.toml").write_bytes(text.encode())
    return tmp_path / "d.toml"


def test_keys_at_the_top_reach_the_rules_that_have_them_and_a_table_overrides_them(tmp_path):
    target = ReferenceTarget()
    target.declarations = written(
        tmp_path,
        '\ufeffLike = "Keras"\r\nprecision = "bfloat16-iterations"\r\nsettings.eps_hat = false\r\n'
        "overwrites_gradients = true\r\n[adamw]\r\nlike = 'refopt'\r\n"
        "overwrites_gradients = false\r\nsettings.Betas = [0.5, 0]\r\n",
    )
    assert target.declaration("AdamW") == Declaration(
        "refopt", {"eps_hat": False, "betas": (0.5, 0.0)}
    )
    assert target.declaration("Muon") == Declaration(
        "keras", precision=("bfloat16-iterations",), overwrites_gradients=True
    )
    target.declare({"Muon": {"precision": []}})
    assert target.declaration("Muon") == target.declaration("Sphere")
    assert target.declaration("Sphere").like == "keras"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[Adm]", "Did you mean Adam"),
        ("presicion = []", "Did you mean precision"),
        (
            "[Adam]\nsettings.eps_hut = true",
            "[Adam]: unknown setting 'eps_hut'. Did you mean",
        ),
        ("[Adam]\nsettings.eps = -1", "eps must lie in [0, inf)"),
        ("[Adam]\nsettings.amsgrad = 'no'", "amsgrad must be of type bool"),
        ("[Adam]\nprecision = ['bfloat16-iterations']", "unknown precision"),
        ("[Lion]\nlike = 'torch'", "unknown dialect 'torch'"),
        ("[Adam]\nmoments.exp_av = 'm'", "Did you mean exp_avg"),
        ("[Adam]\n[adam]", "comes twice"),
        ("Adam = 3", "a table is expected"),
        ("quantized_from = 4096", "needs the precision"),
        ("precision = ['8-bit-state', 'bfloat16-state']", "in one way"),
        ("[Adam", "d.toml: Expected ']'"),
        ("[Lion]\narguments.betas = 'b'", "arguments cannot be declared"),
        ("[Adam]\nlike = 'keras'", "has no Adam"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, capsys, text, cause):
    target = f"{libraries.__name__}:LION"
    status, printed = command(
        capsys, "check", "--target", target, "--declare", written(tmp_path, text)
    )
    libraries.LION.declarations = None
    assert status == 2 and cause in printed


def test_a_program_declares_in_its_handshake_and_a_file_overrides_that(tmp_path, capsys):
    words = ["check", "--exec", child("overwrite"), *LION]
    assert command(capsys, *words)[0] == 0
    strict = written(tmp_path, "overwrites_gradients = false")
    assert command(capsys, *words, "--declare", strict)[0] == 1


def test_own_settings_are_defaults_and_a_case_that_chooses_otherwise_is_not_put():
    own = {"Adam": Declaration(settings={"eps_hat": True, "weight_decay": 0.5})}
    library = Library("Adam", "betas eps", eps_hat=True, weight_decay=0.5)
    ids = "adam/eps", "adam/weight-decay"
    assert statuses(library, None, *ids) == ["failed", "unsupported"]
    assert statuses(library, own, *ids) == ["passed", "passed"]
    library = Library("Adam", "betas eps", weight_decay=0.25)
    own = {"Adam": {"settings": {"weight_decay": 0.25}}}
    assert statuses(library, own, *ids) == ["passed", "unsupported"]
    library = Library("Adam", "betas eps weight_decay", deaf=["weight_decay"], weight_decay=0.25)
    assert statuses(library, own, *ids) == ["passed", "failed"]


@pytest.mark.parametrize(
    ("precision", "library", "id", "mistake"),
    [
        ("8-bit-state", {"store": in_8_bits(0)}, "adam/eps", "adam-uncorrected"),
        ("bfloat16-state", {"store": in_bfloat16}, "adam/eps", "adam-eps-misplaced"),
        ("stochastic-rounding", {"rounding": "stochastic"}, "adam/bfloat16", "adam-uncorrected"),
    ],
)
def test_a_precision_admits_its_rounding_and_no_mistake(precision, library, id, mistake):
    target, declared = Library("Adam", "betas eps", **library), {"precision": precision}
    assert statuses(target, None, id) + statuses(target, declared, id) == ["failed", "passed"]
    with cases.catalogue()[mistake].planted():
        assert statuses(target, declared, id) == ["failed"]


def test_state_below_the_least_size_is_held_to_float32():
    declared = {"precision": "8-bit-state", "quantized_from": 1024}
    ids = "adam/block-edges", "adam/large"
    assert statuses(Library("Adam", "betas eps", in_8_bits(1024)), declared, *ids) == 2 * ["passed"]
    assert statuses(Library("Adam", "betas eps", in_8_bits(0)), declared, *ids)[0] == "failed"


def test_float32_angles_pass_until_they_prove_nothing():
    declared = {"Rotary": {"precision": ["float32-angles"]}}
    ids = "rotary/decode", "rotary/offset-100000", "rotary/offset-16777217"
    assert statuses(Float32Rope(), None, *ids) == ["failed"] * 3
    assert statuses(rope := Float32Rope(), declared, *ids) == ["passed", "passed", "unsupported"]
    assert "not checked: with float32-angles" in runner.check_case(rope, GOLDEN[ids[2]]).message
    assert statuses(Float32Rope(base_error=1), declared, *ids[:2]) == ["failed"] * 2


def test_a_case_that_the_declared_settings_make_impossible_is_not_passed():
    target = ReferenceTarget()
    target.declarations = {"Adam": {"settings": {"amsgrad": True}}}
    result = runner.check_case(target, GOLDEN["adam/step-10"])
    assert result.status == "unsupported" and "max_exp_avg_sq" in result.message


def test_export_restates_and_leaves_out_what_proves_nothing(tmp_path, capsys):
    path = written(tmp_path, "[Rotary]\nprecision = ['float32-angles']")
    chosen = ["-k", "rotary/decode", "-k", "rotary/offset-16777217"]
    status, text = command(capsys, "export", tmp_path / "out", "--declare", path, *chosen)
    (case,) = records.read(tmp_path / "out")
    loose, usual = (c.expected["results.0"]["tolerance"].max() for c in (case, GOLDEN[case.id]))
    assert status == 0 and "rotary/offset-16777217 is left out" in text and loose > 10 * usual


def test_every_part_of_a_declaration_is_put_in_words():
    lines = Declaration(
        "keras", {"eps": 1e-6}, {"eps": "tiny"}, {"exp_avg": "m"}, ("8-bit-state",), True, 4096
    ).described()
    words = ["keras", "eps=1e-06", "tiny for eps", "m for exp_avg", "4,096", "overwrite"]
    assert all(word in line for word, line in zip(words, lines, strict=True))
    assert Declaration().described() == []


def test_identify_writes_a_file_once_and_check_reads_it(tmp_path, capsys):
    path, target = tmp_path / "d.toml", f"{libraries.__name__}:ADJACENT_ROPE"
    words = ["identify", "--target", target, "--write", path]
    assert command(capsys, *words)[0] == 0
    assert tomllib.loads(path.read_text()) == {
        "Rotary": {"precision": ["float32-angles"], "settings": {"pairing": "adjacent"}}
    }
    path.write_text(mine := path.read_text() + "# mine\n")
    status, text = command(capsys, *words)
    assert status == 2 and "--force" in text and path.read_text() == mine
    check = ["check", "--target", target, "-k", "rotary/*"]
    assert [command(capsys, *check, *more)[0] for more in ([], ["--declare", path])] == [1, 0]
