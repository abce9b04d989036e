from dataclasses import replace

import numpy as np
import pytest

import refopt
from conformance import cases
from conformance.suite import noise, records
from conformance.suite.recipes import Recipes
from conformance.suite.tolerances import check_sharp, with_expectations
from refopt.records import cbor
from tests.support import command

SCHEMA = (records.GOLDEN.parent / "schema.cddl").read_text()
FILES = sorted(records.GOLDEN.glob("*.cbor"))


def validate(rule, data):
    pycddl = pytest.importorskip("pycddl", reason="it has no wheel for Python 3.14")
    pycddl.Schema(f"root = {rule}\n{SCHEMA}").validate_cbor(data)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_file_fits_the_schema(path):
    validate("golden-file", path.read_bytes())


def test_the_schema_can_reject():
    request = records.read()[0].request
    validate("request", cbor.encode(request))
    for broken in (
        {"dtype": "int8"},
        {"parameters": {"w": "x"}},
        {"steps": []},
        {"state": {"w": {"step": "1"}}},
    ):
        with pytest.raises(Exception, match="error validating"):
            validate("request", cbor.encode(request | broken))


def test_the_records_are_small():
    assert 0 < sum(path.stat().st_size for path in FILES) < 5e6


def test_fill_does_not_bless_a_regression(tmp_path, monkeypatch):
    recipes = [Recipes(refopt.Adam, {"eps": 0.5}).case("eps", "adam-eps-under-root")]
    assert records.fill(recipes, tmp_path) == ["adam/eps"]
    before = (tmp_path / "adam.cbor").read_bytes()
    assert records.fill(recipes, tmp_path) == []
    with cases.catalogue()["adam-eps-under-root"].planted():
        for wanted in (recipes, []):
            with pytest.raises(ValueError, match="raise SPEC_VERSION"):
                records.fill(wanted, tmp_path)
        assert (tmp_path / "adam.cbor").read_bytes() == before
        monkeypatch.setattr(records, "SPEC_VERSION", records.SPEC_VERSION + 1)
        assert records.fill(recipes, tmp_path) == ["adam/eps"]


def test_a_case_that_could_not_see_its_update_is_refused():
    with pytest.raises(ValueError, match="changes by"):
        check_sharp(
            with_expectations(Recipes(refopt.SGD).case("faint", "gradient-sign", rate=1e-6))
        )


def test_noise_sees_cancellation():
    with noise.erring_like(noise.FLOAT32, seed=0):
        x = np.full(999, 1e-4).view(noise.Noisy)
        spreads = [np.std(np.asarray(y)) / 2**-24 for y in (x * 2, (1 + x) - 1, np.maximum(x, 0))]
    assert spreads == pytest.approx([2e-4, 1, 0], rel=0.01, abs=1e-9)


def test_export_restates_the_records_for_a_dialect(tmp_path, capsys):
    assert command(capsys, "export", tmp_path, "--like", "MLX", "-k", "adam/first-step")[0] == 0
    ((case, *_), right) = (
        records.read(tmp_path),
        next(c for c in records.read() if c.id == "adam/first-step"),
    )
    assert not case.request["settings"]["bias_correction"] and not records.agrees(
        right, replace(case)
    )
    assert (tmp_path / "schema.cddl").read_text() == SCHEMA
