"""Searches for the settings with which the reference gives a target's outputs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.checking.agreement import fits
from conformance.protocol.case import Request
from conformance.protocol.declaration import OWN_DIALECT
from conformance.protocol.declaring import declarable_settings, switches
from conformance.protocol.judge import Result, shares
from conformance.suite.restating import request_for
from conformance.suite.tolerances import outputs
from refopt.registry import rules

Settings = dict[str, Any]

# Where the search for a default starts. It goes on from the best of them, digit by digit.
ROUND_NUMBERS = [0.0, *(10.0**-power for power in (*range(13), 15, 16, 20, 30))]
ROUND_NUMBERS += [0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999]


def defaults_of(rule: str, like: str) -> Settings:
    """Every setting that can be declared, as this dialect has it."""
    kind = rules()[rule]
    settings = (kind() if like == OWN_DIALECT else kind.like(like)).settings()
    return {name: settings[name] for name in declarable_settings(rule) if name != "learning_rate"}


@dataclass
class Search:
    """Compares settings of one rule with what a target answered to some probes."""

    rule: str
    results: Sequence[Result]
    _verdicts: dict[tuple[Result, str], bool] = field(default_factory=dict)

    def reproduces(self, like: str, settings: Settings, result: Result) -> bool:
        """Whether the reference gives this result, in a dialect and with settings on top."""
        try:
            request = request_for(result.case, like, settings)
        except ValueError:
            return False
        key = result, repr(request["settings"])
        if key not in self._verdicts:
            self._verdicts[key] = fits([result], lambda _: request)
        return self._verdicts[key]

    def misses(self, like: str, settings: Settings, limit: int | None = None) -> int:
        """How many results they do not reproduce. Counting stops at the limit."""
        missed = (r for r in self.results if not self.reproduces(like, settings, r))
        return len(list(itertools.islice(missed, limit)))

    def nearest(self, most_misses: int) -> tuple[str, Settings] | None:
        """The dialect and the fewest switches on top of it that reproduce most results."""
        best, limit = None, most_misses + 1
        for like, changed in self._candidates():
            if (misses := self.misses(like, changed, limit)) < limit:
                best, limit = (like, changed), misses
            if not limit:
                break
        return best

    def _candidates(self) -> Iterator[tuple[str, Settings]]:
        """Every dialect, and then every combination of switches, the nearest to a dialect first."""
        names = (OWN_DIALECT, *rules()[self.rule].DIALECTS)
        rows, options = {like: defaults_of(self.rule, like) for like in names}, switches(self.rule)
        yield from ((like, {}) for like in names)
        nearest = []
        for values in itertools.product(*options.values()):
            chosen = dict(zip(options, values, strict=True))
            apart = {
                like: {name: value for name, value in chosen.items() if row[name] != value}
                for like, row in rows.items()
            }
            nearest.append(min(apart.items(), key=lambda item: len(item[1])))
        yield from sorted(nearest, key=lambda item: len(item[1]))

    def tuned(self, like: str, settings: Settings, names: Sequence[str]) -> Settings | None:
        """The settings with these changed, one at a time, until they reproduce every result."""
        error = self._error(like, settings)
        while self.misses(like, settings, 1):
            trials = [settings | {n: v} for n in names for v in self._near(n, settings[n])]
            errors = [self._error(like, trial) for trial in trials]
            if not trials or not min(errors) < 0.99 * error:
                return None
            settings, error = trials[int(np.argmin(errors))], min(errors)
        return settings

    def _near(self, name: str, value: Any) -> list[Any]:
        """The values to try next for a setting."""
        if options := switches(self.rule).get(name):
            return list(options)
        known = [row[name] for row in rules()[self.rule].DIALECTS.values() if name in row]
        return known + _numbers_near(value)

    def _error(self, like: str, settings: Settings) -> float:
        """How far the reference is from the results, in a measure that no one element rules."""
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return sum(_error(request_for(r.case, like, settings), r) for r in self.results)
        return np.inf


def _error(request: Request, result: Result) -> float:
    candidate = outputs(request)
    apart = (
        shares(got.astype(float), candidate[path], result.case.expected[path]["tolerance"])
        for path, got in result.outputs.items()
    )
    return sum(float(np.mean(np.log1p(np.minimum(share, 1e12)))) for share in apart)


def _numbers_near(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [
            (*value[:i], other, *value[i + 1 :])
            for i, entry in enumerate(value)
            for other in _numbers_near(entry)
        ]
    if isinstance(value, int):
        return list(range(1, 11))
    if not value:
        return ROUND_NUMBERS
    unit = 10 ** np.floor(np.log10(abs(value)))
    steps = [size * unit / 10**digit for digit in range(4) for size in (-5, -2, -1, 1, 2, 5)]
    return ROUND_NUMBERS + [float(f"{value + step:.4g}") for step in steps]
