"""Finds a hyperparameter that the target ignores, clamps, scales or rounds."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.checking.agreement import explained, fits, outputs_for, reproduces
from conformance.checking.conditions import number
from conformance.protocol.case import Request
from conformance.protocol.judge import Result
from conformance.protocol.requests import rule_of
from refopt.arrays import Array

SEEDS = 3  # failed cases on which values are searched for
REFINEMENTS = 8
ROUND_VALUES = [0.0, 1.0, 0.5, *(10.0**power for power in (-1, -2, -3, -4, -6, -8, -10, -12, 1))]


@dataclass(frozen=True)
class Knob:
    """A setting, or one entry of a setting such as `betas`."""

    name: str
    entry: int | None = None

    def __str__(self) -> str:
        return self.name if self.entry is None else f"{self.name}[{self.entry}]"

    def read(self, settings: dict[str, Any]) -> Any:
        return settings[self.name] if self.entry is None else settings[self.name][self.entry]

    def turned(self, request: Request, law: Callable[[Any], Any]) -> Request:
        """The request with the law applied wherever it has this setting."""

        def within(settings: dict[str, Any]) -> dict[str, Any]:
            if (value := settings.get(self.name)) is None:
                return settings
            if self.entry is None:
                return settings | {self.name: law(value)}
            entries = [law(own) if i == self.entry else own for i, own in enumerate(value)]
            return settings | {self.name: entries}

        groups = [own | {"settings": within(own["settings"])} for own in request.get("groups", ())]
        steps = [within(step) for step in request["steps"]]
        return request | {"settings": within(request["settings"]), "groups": groups, "steps": steps}


@dataclass(frozen=True)
class Misuse:
    """What a target may do to a setting before it uses it."""

    knob: Knob
    words: str
    law: Callable[[Any], Any]

    def __call__(self, request: Request) -> Request:
        return self.knob.turned(request, self.law)

    def __str__(self) -> str:
        return f"{self.knob} {self.words}"


def misuses(
    failed: Sequence[Result], passed: Sequence[Result]
) -> Iterator[tuple[list[Misuse], set[str]]]:
    """Misuses that reproduce failures and spoil no pass: those that fit alike, and the cases.

    `failed` are small cases of steps, with the shortest first.
    """
    left = list(failed)
    # In a single step many settings only scale the update, so that any of them would fit.
    tried = {result for result in failed if len(result.case.request["steps"]) == 1}
    for _ in range(SEEDS):
        untried = [result for result in left if result not in tried]
        seed = min(untried, key=lambda r: abs(len(r.case.request["steps"]) - 3), default=None)
        if seed is None:
            return
        tried.add(seed)
        found: dict[Knob, tuple[Misuse, set[str]]] = {}
        for misuse in _suggested_by(seed):
            known = found[misuse.knob][1] if misuse.knob in found else set()
            ids = explained(left, misuse)
            if len(ids) > len(known) and (not passed or fits(passed, misuse)):
                found[misuse.knob] = (misuse, ids)
        if found:
            best = max((ids for _, ids in found.values()), key=len)
            yield [misuse for misuse, ids in found.values() if ids == best], best
            left = [result for result in left if result.case.id not in best]


def _knobs(settings: dict[str, Any]) -> Iterator[Knob]:
    for name, value in settings.items():
        if isinstance(value, list | tuple):
            yield from (Knob(name, i) for i, own in enumerate(value) if isinstance(own, float))
        elif isinstance(value, int | float):
            yield Knob(name)


def _suggested_by(seed: Result) -> Iterator[Misuse]:
    """The misuses under which the reference gives this one output, the plainest first."""
    request = seed.case.request
    defaults = type(rule_of(request))().settings()
    for knob in _knobs(request["settings"]):
        asked = knob.read(request["settings"])
        if knob.name not in request["given"]:
            continue  # a switch that the case did not choose is a matter of dialect
        for misuse in _laws(knob, asked, seed, knob.read(defaults)):
            if reproduces(outputs_for(request, misuse), seed):
                yield misuse


def _laws(knob: Knob, asked: Any, seed: Result, default: Any) -> Iterator[Misuse]:
    if isinstance(asked, bool):
        words = f"is ignored: it acts as {'off' if asked else 'on'}"
        yield Misuse(knob, words, lambda _: not asked)
        return
    if isinstance(asked, float):
        yield from (_rounding(knob, dtype) for dtype in ("float32", "float16", "bfloat16"))
    for value, is_sharp in _values_in_use(knob, asked, seed, default):
        yield from _laws_giving(knob, asked, value, is_sharp)


def _laws_giving(knob: Knob, asked: float, value: float, is_sharp: bool) -> Iterator[Misuse]:
    """The ways in which what was asked may have become this value."""
    acts = f"{number(value)}" + " or a value that the cases cannot tell from it" * (not is_sharp)
    yield Misuse(knob, f"is ignored: whatever is asked, it acts as {acts}", lambda _: value)
    if value == 0:
        words = f"acts as 0 when it is as small as {number(asked)}"
        yield Misuse(knob, words, lambda own: own * (abs(own) > abs(asked)))
        return
    bound, side = (min, "above") if value < asked else (max, "below")
    words = f"is clamped from {side}: asked for {number(asked)}, it acts as {acts}"
    yield Misuse(knob, words, lambda own: own and bound(own, value))
    if asked == 0:
        yield Misuse(knob, f"acts as {acts} when it is 0", lambda own: own or value)
    elif isinstance(asked, float) and is_sharp:
        factor = float(f"{value / asked:.5g}")
        yield Misuse(knob, "acts as its square", lambda own: own**2)
        yield Misuse(knob, "acts as its square root", lambda own: abs(own) ** 0.5)
        yield Misuse(knob, "acts as 1 minus what is asked", lambda own: 1 - own)
        yield Misuse(knob, f"acts as {factor:g} times what is asked", lambda own: own * factor)


def _rounding(knob: Knob, dtype: str) -> Misuse:
    return Misuse(knob, f"is rounded to {dtype}", lambda own: float(np.array(own).astype(dtype)))


def _values_in_use(
    knob: Knob, asked: Any, seed: Result, default: Any
) -> Iterator[tuple[Any, bool]]:
    """The roundest values that give the seed's output, and whether half and twice them do not."""
    paths = [path for path in seed.outputs if not path.startswith("gradients.")]

    def reply(value: float) -> dict[str, Any]:
        def law(own: Any) -> Any:
            return type(asked)(value * (own / asked) if asked else value)

        return outputs_for(seed.case.request, lambda request: knob.turned(request, law))

    def errors(value: float) -> Array:
        candidate = reply(value)
        with contextlib.suppress(KeyError, ValueError), np.errstate(all="ignore"):
            return np.concatenate([_errors(seed, path, candidate[path]) for path in paths])
        return np.array([np.inf])

    def distance(value: float) -> float:
        return float(np.nan_to_num(np.linalg.norm(errors(value)), nan=np.inf))

    usual = [0, *([default] if default is not None else [])]
    if isinstance(asked, int):
        values = [*usual, *range(1, asked + 4)]
    else:
        best = _refined(min([asked, *usual, *ROUND_VALUES], key=distance), errors)
        values = [*usual, *(float(f"{best:.{digits}g}") for digits in range(1, 10))]
    fitting = (v for v in dict.fromkeys(values) if v != asked and reproduces(reply(v), seed))
    for value in itertools.islice(fitting, 2):
        others = {2 * value, type(asked)(value / 2)} - {value}
        yield type(asked)(value), not any(reproduces(reply(other), seed) for other in others)


def _errors(seed: Result, path: str, candidate: Any) -> Array:
    got, tolerance = seed.outputs[path].astype(float), seed.case.expected[path]["tolerance"]
    scale = max(float(np.max(tolerance, initial=0)), 1e-30)
    return np.ravel((np.asarray(candidate, float) - got) / scale)


def _refined(value: float, errors: Callable[[float], Array]) -> float:
    """Gauss-Newton steps towards the least errors, each shortened until it helps."""
    here = errors(value)
    for _ in range(REFINEMENTS):
        # Towards zero, which stays within the setting's range; from zero, upwards.
        nudge = (
            -1e-2 * math.copysign(min(abs(value), abs(1 - value) or 1), value) if value else 1e-9
        )
        with np.errstate(all="ignore"):
            slope = (errors(value + nudge) - here) / nudge
            move = -np.sum(slope * here) / np.sum(slope * slope)
        if not np.isfinite(move):
            break
        for share in (1, 1 / 2, 1 / 8):
            if np.linalg.norm(there := errors(value + share * move)) < np.linalg.norm(here):
                value, here = float(value + share * move), there
                break
        else:
            break
    return value
