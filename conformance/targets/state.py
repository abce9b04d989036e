"""Sets and reads the state of an optimizer that keeps it under keys of its own."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.protocol import requests
from conformance.targets.groups import groups_of
from conformance.targets.run import Run
from refopt.arrays import Array


class StatefulRun(Run):
    """A run whose optimizer shows what it keeps."""

    def kept(self, path: str) -> dict[str, Any]:
        """A parameter's arrays and numbers. Those that it shares with others have a dotted key."""
        raise NotImplementedError

    def as_array(self, value: Any) -> Array:
        """One of those as NumPy's."""
        return np.array(value)

    def put(self, path: str, key: str, values: Array) -> None:
        """Replace the values under a key. Keep the type, dtype, shape and layout that are there."""
        raise NotImplementedError

    def rewind(self) -> None:
        """Give the parameters the request's values again."""
        raise NotImplementedError


@dataclass(frozen=True)
class StateForm:
    """Where an optimizer keeps the state of a rule.

    Attributes:
        moments: For each of refopt's moments, the optimizer's key.
        negated: The moments that it keeps with the other sign.
        counts: The keys that count steps.
        own_count: The one among them that is the number of a parameter's steps.
    """

    moments: dict[str, str] = field(default_factory=dict)
    negated: frozenset[str] = frozenset()
    counts: tuple[str, ...] = ()
    own_count: str | None = None

    def write(self, run: StatefulRun) -> None:
        """Start a run from its request's state.

        A step at rate 0 has the optimizer create its state, so that every array is laid out and
        typed as in training. Only the values are then replaced.
        """
        states, parameters = run.request["state"], run.request["parameters"]
        run.step(0.0, {"gradients": {path: np.ones_like(parameters[path]) for path in states}})
        run.rewind()
        after_one_step = {path: self._counts(run, path) for path in states}
        # Of a count that several parameters share, the largest is written last.
        for path, fields in sorted(states.items(), key=lambda item: item[1]["step"]):
            for key, count in after_one_step[path].items():
                run.put(path, key, np.asarray(count - 1 + fields["step"]))
            for name in fields.keys() - {"step"} if parameters[path].size else ():
                run.put(path, self.moments.get(name, name), self._signed(name, fields[name]))

    def read(self, run: StatefulRun) -> dict[str, dict[str, Any]]:
        """The state of every parameter, under refopt's names."""
        states = {}
        for group in groups_of(run.request):
            rule = requests.rule_of(group.request)
            for path in group.paths:
                x = run.request["parameters"][path]
                started = (run.request["state"] or {}).get(path, {})
                like = rule.blank_state(x.shape).arrays()
                like |= {name: moment for name, moment in started.items() if name != "step"}
                # An optimizer may well keep nothing for a parameter without elements.
                states[path] = self._fields(run, path, like) if x.size else like
        return states

    def _signed(self, name: str, moment: Array) -> Array:
        return np.asarray(-moment) if name in self.negated else moment

    def _counts(self, run: StatefulRun, path: str) -> dict[str, int]:
        kept = run.kept(path)
        return {key: int(run.as_array(kept[key]).item()) for key in self.counts if key in kept}

    def _fields(self, run: StatefulRun, path: str, like: dict[str, Array]) -> dict[str, Any]:
        kept, fields = run.kept(path), {}
        for name, moment in like.items():
            if (key := self.moments.get(name, name)) in kept:
                found = self._signed(name, run.as_array(kept[key]))
                fields[name] = found.reshape(moment.shape) if found.size == moment.size else found
        if self.own_count in kept and not run.request["settings"]["shared_step"]:
            fields["step"] = run.as_array(kept[self.own_count]).reshape(())
        return fields
