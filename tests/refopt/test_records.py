import contextlib
import dataclasses
import errno
import fcntl
import os
import subprocess
import sys
import zlib
from pathlib import Path

import cbor2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import refopt
from refopt import RecordError
from refopt.records import cbor, files
from refopt.registry import rules
from tests.support import same_bits, settings_for

FORMAT_1 = Path(__file__).parent / "format1"


def stepped(name, dtype="float32", **settings):
    rule, x = rules()[name](**settings_for(name) | settings), np.eye(2, 4).astype(dtype)
    return rule.step(x, np.arange(8.0).reshape(2, 4), rule.init(x))[1]


def sealed(body):
    data = files.MAGIC + b"\x01" + body
    return data + b"\x44" + zlib.crc32(data).to_bytes(4)


def test_an_item_is_saved_as_the_object_that_it_stands_for(tmp_path):
    refopt.save(tmp_path / "a", refopt.into_item(stepped("Lion")))
    assert same_bits(refopt.load(tmp_path / "a"), stepped("Lion"))


@pytest.mark.parametrize(
    "value",
    [
        *map(stepped, rules()),
        stepped("Adam", "bfloat16", state_dtype="int8"),
        refopt.TwiddleOptState("adam", 4, 8),
        refopt.RotaryEncoding(4, pairing="halves", scaling=lambda theta: theta / 3).shift(77),
        {"type": stepped("Lion"), "others": [stepped("SGD")]},
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_record_comes_back_bit_for_bit(tmp_path, value):
    refopt.save(tmp_path / "a", value)
    loaded = refopt.load(tmp_path / "a")
    assert type(loaded) is type(value) and same_bits(loaded, value)
    refopt.save(tmp_path / "b", loaded)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@given(
    st.sampled_from([*cbor.TAGS, "bool", "complex64"]).flatmap(
        lambda t: arrays(t, array_shapes(min_dims=0, min_side=0))
    )
)
def test_arrays_of_any_shape_and_layout(array):
    assert same_bits(cbor.decode(cbor.encode(array.T)), array.T)


def test_the_file_is_canonical_cbor_that_any_decoder_reads(tmp_path):
    refopt.save(path := tmp_path / "a", stepped("Adam"))
    name, version, item, _ = cbor2.loads(data := path.read_bytes())
    shape, elements = item["exp_avg"].value
    assert (name, version, item["exp_avg"].tag, tuple(shape), elements.tag) == (
        "refopt",
        1,
        40,
        (2, 4),
        85,
    )
    assert data[3:] == cbor2.dumps(cbor2.loads(data[3:]), canonical=True)


def test_files_of_format_1_open_whole():
    kinds = {path.stem: refopt.load(path) for path in FORMAT_1.glob("*.cbor")}
    assert len({type(state) for state in kinds["states"].values()}) == 13
    assert kinds["states"]["Adam"].exp_avg[0] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert (kinds["twiddle-pair"].step, kinds["rotary"].start_offset) == (1, 77)
    assert kinds["run"].state.parameters["w"].exp_avg.codes.dtype == np.int8
    for name, value in kinds.items():
        saved, read = (
            refopt.trees.flatten(item)
            for item in (files.read_item(FORMAT_1 / f"{name}.cbor"), refopt.into_item(value))
        )
        assert same_bits(saved, {path: read[path] for path in saved})


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_half_precision_is_safe_to_resume_from(source):
    v = np.array([0, 1e-44, 1e-10, 1.001, 7e4, 3.4e38], source)
    state = refopt.AdamState(
        2**40 + 1, exp_avg=-v, exp_avg_sq=v, residual=np.arange(6, dtype=np.int16)
    )
    half = refopt.AdamState.from_item(state.into_item("half"))
    assert (half.step, half.exp_avg.itemsize) == (state.step, 2) and same_bits(
        half.residual, state.residual
    )
    assert np.isfinite(half.exp_avg_sq).all() and half.exp_avg_sq[0] == 0
    assert np.all(half.exp_avg_sq[1:5] >= v[1:5]) and np.all(abs(half.exp_avg) <= v)
    assert half.exp_avg_sq[2:].astype(float) == pytest.approx(v[2:], rel=2**-7)
    assert [state.into_item(p)["exp_avg"].dtype for p in ("full", "double", None)] == [
        "f4",
        "f8",
        source,
    ]


def test_every_prefix_and_every_changed_byte_is_refused():
    data = sealed(cbor.encode(stepped("Lion").into_item()))
    assert files.parse(memoryview(data))["step"] == 1
    changes = (
        data[:i] + bytes([b]) + data[i + 1 :]
        for i in range(len(data))
        for b in range(256)
        if b != data[i]
    )
    for bad in [*(data[:i] for i in range(len(data))), *changes, data + b"\0"]:
        with pytest.raises(RecordError):
            files.parse(memoryview(bad))


@settings(max_examples=400)
@given(st.data())
def test_damage_under_a_right_checksum_gives_no_other_error(data):
    body = bytearray(
        (FORMAT_1 / data.draw(st.sampled_from(["run.cbor", "rotary.cbor"]))).read_bytes()[
            len(files.MAGIC) + 1 : -5
        ]
    )
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(RecordError):
        assert refopt.from_item(files.parse(memoryview(sealed(bytes(body))))) is not None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04" * 9, "not a refopt record"),
        (files.MAGIC + b"\x02" + b"\0" * 9, "format version is 2"),
        (sealed(cbor2.dumps(cbor2.CBORTag(35, "a+"))), "tag 35"),
        (sealed(b"\x81" * 40 + b"\0"), "nested more than"),
        (sealed(b"\x9a\xff\xff\xff\xff"), "more than 5,000,000 items"),
        (sealed(b"\xd8\x55\x5b" + b"\x7f" * 8), "truncated"),
        (sealed(b"\xa1\x01\x02"), "keys must be text"),
        (sealed(b"\x61\xff"), "malformed"),
        (sealed(b"\xa2aa\x01aa\x02"), "malformed"),
        (sealed(b"\xd8\x28\x82\x81\x02\xd8\x55\x44\0\0\0\0"), "do not fill"),
        (sealed(cbor.encode({"type": "os.system"})), "unknown type"),
        (
            sealed(cbor.encode({"type": "LionState", "step": -1, "exp_avg": np.ones(1)})),
            "step must lie in",
        ),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(tmp_path, data, cause):
    (path := tmp_path / "bad.cbor").write_bytes(data)
    with pytest.raises(RecordError, match=f"bad.cbor: .*{cause}"):
        refopt.load(path)


def test_a_full_disk_leaves_the_old_file(tmp_path):
    refopt.save(path := tmp_path / "a", 1)
    script = (
        "import refopt, numpy, resource, sys;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999));"
        "refopt.save(sys.argv[1], numpy.ones(9999))"
    )
    assert (
        "File too large"
        in subprocess.run(
            [sys.executable, "-c", script, path], capture_output=True, text=True
        ).stderr
    )
    assert refopt.load(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_a_save_syncs_before_it_replaces_and_keeps_links_and_permissions(tmp_path, monkeypatch):
    refopt.save(path := tmp_path / "a", 1)
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    seen = []
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(refopt.load(path)))
    refopt.save(link, 2)
    assert seen == [1, 2] and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("supported", [True, False])
def test_a_save_flushes_the_drive_where_the_system_can(tmp_path, monkeypatch, supported):
    calls = []

    def control(_, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "not on this file system")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    refopt.save(tmp_path / "a", 1)
    assert calls == ([51, 51] if supported else [51, "fsync", 51, "fsync"])


def test_a_write_protected_file_stays(tmp_path):
    refopt.save(path := tmp_path / "a", 1)
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="write-protected"):
        refopt.save(path, 2)
    assert refopt.load(path) == 1


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    refopt.save("~/a", 1)
    assert refopt.load(tmp_path / "a") == refopt.load("~/a") == 1


def nested(depth, value=1):
    return value if depth == 0 else [nested(depth - 1, value)]


def edited_run():
    optimizer, parameters = refopt.Optimizer(refopt.Adam()), {"w": np.ones(2)}
    run = refopt.Checkpoint.of(optimizer, parameters, optimizer.init(parameters))
    run.state.parameters["w"] = stepped("Lion")
    return run


def edited_pair():
    pair = refopt.TwiddleOptState("adam", 4, 8)
    pair.beta1 = 2.0
    return pair


def namesake():
    return dataclasses.make_dataclass(
        "Lion", [("mane", int, 1)], bases=(refopt.Lion,), frozen=True
    )()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(40), "nested more than 32"),
        (lambda: [0] * 5_000_000, "more than 5,000,000 items"),
        (lambda: np.ones((1,) * 33), "at most 32 axes"),
        (lambda: np.ones((0,) * 33), "at most 32 axes"),
        (lambda: {"schedule": {"type": "cosine"}}, "'cosine' under .type."),
        (lambda: {"type": "bfloat16"}, "'bfloat16' under .type."),
        (lambda: {"a": {1, 2}}, "cannot hold"),
        (lambda: 2**64, "cannot hold"),
        (lambda: {1: 2}, "keys are text"),
        (edited_run, "needs AdamState"),
        (edited_pair, "beta1 must lie in"),
        (namesake, "not a valid Lion"),
    ],
)
def test_what_load_would_refuse_replaces_no_file(tmp_path, make, cause):
    refopt.save(path := tmp_path / "a", 1)
    with pytest.raises((TypeError, ValueError), match=cause):
        refopt.save(path, make())
    assert refopt.load(path) == 1 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("leaf", [1, {}, {"a": 1}, np.ones((1, 2)), np.ones(2, bool), np.ones(0)])
@pytest.mark.parametrize(("limit", "values"), [("MAX_DEPTH", range(9)), ("MAX_ITEMS", range(22))])
def test_writing_and_reading_have_the_same_limits(monkeypatch, leaf, limit, values):
    def accepts(function, argument):
        with contextlib.suppress(RecordError):
            function(argument)
            return True
        return False

    data, verdicts = cbor.encode(item := nested(2, leaf)), set()
    for value in values:
        monkeypatch.setattr(cbor, limit, value)
        verdicts.add((accepts(cbor.encode, item), accepts(cbor.decode, data)))
    assert verdicts == {(False, False), (True, True)}


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**64), 2**64 - 1)
        | st.floats(allow_nan=False)
        | st.text(),
        lambda items: st.lists(items) | st.dictionaries(st.text().filter("type".__ne__), items),
    )
)
def test_plain_items_are_written_and_read_as_by_cbor2(item):
    data = cbor2.dumps(item, canonical=True)
    assert cbor.encode(item) == data
    assert repr(cbor.decode(data)) == repr(cbor2.loads(data))
