"""One case and one verdict in full, as sections of text for `refopt show` and the HTML page."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance import cases
from conformance.checking.experiments import Bench
from conformance.checking.findings import step_name
from conformance.checking.regions import best_region, runs
from conformance.checking.symptoms import symptom
from conformance.checking.tensors import Tensor, tensors_of
from conformance.protocol.case import Case, Request
from conformance.protocol.judge import Result, expectations, mismatch_in
from conformance.suite.spreading import spread
from refopt.arrays import Array
from refopt.trees import flatten

Section = tuple[str, list[str]]  # a heading and its lines

WIDTH = 92
SHOWN = 4  # tensors, steps, fields or runs of indices, before the others are only counted
WHOLE_UP_TO = 36  # elements of an array
TRACEBACK_LINES = 60


def of_case(case: Case, in_full: bool = False) -> Iterator[Section]:
    """A case's settings, shapes and inputs. Unless `in_full`, long lists and arrays are cut."""
    request = spread(case).request
    catalogue = cases.catalogue()
    yield (
        "It was made to catch",
        _wrapped(*(f"{id}: {catalogue[id].description}" for id in case.catches)),
    )
    yield "It needs", _wrapped(", ".join(case.needs))
    yield "Settings", _wrapped(*_settings(request))
    arrays = request.get("parameters") or request["arguments"]
    if len(arrays) > SHOWN:
        shapes = [f"{name} {x.shape}".replace(" ", "\0") for name, x in arrays.items()]
        listed = _wrapped(", ".join(_first(shapes, None if in_full else 12 * SHOWN)))
        yield "Shapes", [line.replace("\0", " ") for line in listed]
    yield "Parameters" if "steps" in request else "Arguments", _arrays(arrays, in_full)
    if request.get("state"):
        yield "State at the start", _arrays(flatten(request["state"]), in_full)
    steps = request.get("steps", [])
    for number, step in enumerate(steps if in_full else steps[:SHOWN], 1):
        heading = f"Step {number} of {len(steps)}: learning rate {step['learning_rate']:g}"
        lines = _arrays(flatten({"gradients": step["gradients"]}), in_full)
        yield heading + ", after saving and loading" * bool(step["reload"]), lines
    if not in_full and (later := steps[SHOWN:]):
        rates = ", ".join(f"{step['learning_rate']:g}" for step in later)
        yield f"{len(later)} more steps", _wrapped(f"learning rates {rates}")
    values = {path: own["value"] for path, own in spread(case).expected.items()}
    yield "Expected", _arrays(values, in_full)


def _settings(request: Request) -> Iterator[str]:
    settings: dict[str, Any] = request["settings"]
    chosen = {name: own for name, own in settings.items() if name in request.get("given", [name])}
    yield f"{request.get('rule') or request['function']}({_keywords(chosen)})"
    if others := {name: value for name, value in settings.items() if name not in chosen}:
        yield f"by default: {_keywords(others)}"
    for key in ("clipping", "transposed", "layout", "reuses_gradients", "groups", "maximize"):
        if request.get(key):
            yield f"{key}: {request[key]}"


def _keywords(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _wrapped(*paragraphs: str) -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]


def _first(items: list[str], most: int | None = SHOWN) -> list[str]:
    if most is None or len(items) <= most:
        return items
    return [*items[:most], f"and {len(items) - most:,} more"]


def _arrays(arrays: dict[str, Any], in_full: bool) -> list[str]:
    names = list(arrays)[: None if in_full else SHOWN]
    lines = [_array(name, np.asarray(arrays[name]), in_full) for name in names]
    return lines + [f"and {len(arrays) - len(names):,} more"] * (len(arrays) > len(names))


def _array(name: str, array: Array, in_full: bool) -> str:
    # Nine digits give a float32 back exactly.
    digits = (17 if array.dtype == np.float64 else 9) if in_full else 6
    values = np.array2string(
        array.astype(float),
        WIDTH,
        separator=", ",
        formatter={"float_kind": lambda x: f"{x:{digits + 3}.{digits}g}"},
        threshold=array.size if in_full else WHOLE_UP_TO,
        edgeitems=3 if array.ndim < 2 else 2 if array.ndim < 3 else 1,
    )
    label = f"{name}: {array.dtype.name} {array.shape}"
    return (
        f"{label} {values.strip()}"
        if array.size < 2
        else f"{label}\n{textwrap.indent(values, '  ')}"
    )


def of_result(result: Result, bench: Bench | None) -> Iterator[Section]:
    """What is wrong and where. With a bench, also the step at which that begins."""
    count = len(result.case.request.get("steps", ()))
    if bench and count > 1 and (result.wrong or result.traceback):
        step, early = bench.first_wrong_step(result)
        lines = [step_name(result, step).capitalize()]
        yield "First step that differs", lines + (_wrong_fields(early) if step < count else [])
    if result.wrong:
        yield "Wrong at the end", _wrong_fields(result)
    if result.traceback:
        lines = result.traceback.splitlines()[-TRACEBACK_LINES:]
        yield "Traceback", [line[: 4 * WIDTH] for line in lines]


def _wrong_fields(result: Result) -> list[str]:
    """For the first few fields: how many elements are wrong, which, and the worst."""
    paths = sorted(result.wrong, key=lambda p: (p.startswith("gradients."), p.startswith("state.")))
    tensors = tensors_of(result)
    wrong = {tensor.path: tensor for tensor in tensors if tensor.path in result.wrong}
    expected, lines = expectations(result.case), []
    if wrong and len(tensors) > 1:
        places = _ranges(np.array([tensor.position for tensor in wrong.values()]), 2 * SHOWN)
        lines += _wrapped(f"{len(wrong)} of {len(tensors)} tensors, by position from 0: {places}")
    if region := best_region(list(wrong.values())):
        lines += _wrapped(f"Pattern: {region.text}")
    for path in paths[:SHOWN]:
        mask, worst = result.wrong[path], mismatch_in(path, result.outputs[path], expected[path])
        count = f"{int(mask.sum()):,} of {mask.size:,} elements"
        lines += [f"{path} {mask.shape}: {count} are {_fate(wrong.get(path), path)}"]
        lines += [f"  {line}" for line in (*_where(mask), f"worst: {worst}")]
    return lines + _wrapped(*[f"also {', '.join(_first(paths[SHOWN:]))}"] * (len(paths) > SHOWN))


def _fate(tensor: Tensor | None, path: str) -> str:
    if tensor:
        return symptom([tensor])
    return "overwritten" if path.startswith("gradients.") else "wrong"


def _where(mask: Array) -> Iterator[str]:
    if mask.all():
        return
    yield f"flat indices {_ranges(np.flatnonzero(mask))}"
    if mask.ndim > 1:
        matrix = mask.reshape(math.prod(mask.shape[:-1]), -1)
        rows, columns = (_ranges(np.flatnonzero(matrix.any(axis))) for axis in (1, 0))
        yield f"rows {rows}; columns {columns}"


def _ranges(indices: Array, most: int = SHOWN) -> str:
    """Such as "0, 8–15, … 63"."""
    found = runs(indices, most)
    words = [str(first) if first == last else f"{first}–{last}" for first, last in found]
    return ", ".join(words + [f"… {indices[-1]}"] * int(found[-1][1] < indices[-1]))
