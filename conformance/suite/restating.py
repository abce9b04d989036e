"""A case as it is for a target that has declared a dialect, settings or a precision."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.protocol.case import Case, Request
from conformance.protocol.declaration import Declaration
from conformance.protocol.requests import in_dialect, with_switches
from conformance.suite.precisions import Precision, sizes_in
from conformance.suite.tolerances import with_expectations

# Within half of its change, an element is nearer to the right step than to none or a double one.
TELLING = 0.5


def concerns(case: Case, declaration: Declaration) -> bool:
    """Whether the case is for such a target. One with a dialect is not asked about the others."""
    return not (case.pinned and (declaration.like or declaration.settings))


def request_for(case: Case, like: str | None, settings: dict[str, Any]) -> Request:
    """The case's request with this dialect and these settings. What the case chose stays."""
    request = in_dialect(case.request, like.lower()) if like else case.request
    chosen = request.get("given", case.needs)
    own = {name: value for name, value in settings.items() if name not in chosen}
    if not own:
        return request
    if request["kind"] == "call":
        return request | {"settings": request["settings"] | own}
    return with_switches(request, own)


def restated(case: Case, declaration: Declaration) -> Case:
    """The case for such a target, or a ValueError if the reference refuses the combination."""
    settings = tuple(declaration.settings.items())
    return _restated(case, declaration.like, settings, Precision.of(case, declaration))


@functools.lru_cache(1024)  # the variants of a target share their cases
def _restated(
    case: Case, like: str | None, settings: tuple[tuple[str, Any], ...], precision: Precision
) -> Case:
    request = request_for(case, like, dict(settings))
    same = all(request.get(key) == case.request.get(key) for key in ("settings", "clipping"))
    if same and not precision.names:
        return case
    case = _split_at(replace(case, request=request), precision.quantized_from)
    return with_expectations(case, precision)


def _split_at(case: Case, least: int) -> Case:
    """Tensors below this size get a copy of a pattern that they share with larger ones.

    They then keep their own, sharper tolerances.
    """
    sizes = sizes_in(case)
    shared = {p for p, size in sizes if size < least} & {p for p, size in sizes if size >= least}
    if not shared:
        return case

    def with_copies(by_pattern: dict[str, Any]) -> dict[str, Any]:
        return by_pattern | {f"{p}-small": by_pattern[p] for p in by_pattern if p in shared}

    request = case.request | {
        "parameters": with_copies(case.request["parameters"]),
        "state": case.request["state"] and with_copies(case.request["state"]),
        "steps": [s | {"gradients": with_copies(s["gradients"])} for s in case.request["steps"]],
    }
    tensors = [
        [f"{pattern}-small" if pattern in shared and size < least else pattern, shape]
        for (pattern, shape), (_, size) in zip(case.tensors, sizes, strict=True)
    ]
    return replace(case, request=request, tensors=tensors)


def too_loose(case: Case, declaration: Declaration) -> str | None:
    """Why a pass of this restated case would prove nothing, if that is so.

    It proves something if most of the elements that change are held to half of their change.
    """
    names = Precision.of(case, declaration).names
    if not names:
        return None
    shares = []
    for path, expected in case.expected.items():
        section, _, name = path.partition(".")
        if section in ("parameters", "results"):
            start = case.request["parameters"][name] if section == "parameters" else 0
            change = abs(expected["value"] - np.asarray(start, np.float64))
            shares.append(expected["tolerance"][change > 0] / change[change > 0])
    every = np.concatenate(shares)
    if not every.size or (typical := np.median(every)) <= TELLING:
        return None
    return (
        f"not checked: with {' and '.join(names)}, the typical tolerance is {typical:.2g} times "
        "the change to be seen"
    )
