"""An optimizer's settings, of which each number may be a Python number, an array or a schedule.

The store has the settings as the reference's objects, with Python numbers throughout. They decide
the switches. The values that a step uses are the arrays in the state.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

import refopt
from mlx_backend.contract.numbers import entry, places, values_in, vector_number, written
from mlx_backend.contract.update import update_of
from mlx_backend.engine.one_step import Rates
from mlx_backend.kernels.workarounds import refuse_traced, try_async_eval, try_eval
from mlx_backend.manifolds import spec_of
from mlx_backend.optimizers.settings import (
    CLIPPING,
    RATE,
    ZERO_FOR_NOW,
    Key,
    entries_of,
    followers,
    is_switch,
    keeping_velocity,
    kind_in,
    numbers_in,
    replaced,
    sets_itself,
    switched_on,
    switches_in,
    with_number,
    with_plain_zeros,
)
from mlx_backend.optimizers.starting_rates import check_rate_is_read
from mlx_backend.state.entries import Entries, groups_with_velocity
from mlx_backend.state.store import StateStore
from mlx_backend.state.switching import switch
from refopt.registry import rule_named
from refopt.validation import NonNegative, conform

Schedule = Callable[[mx.array], Any]
Number = float | mx.array | Schedule

Sources = dict[Key, mx.array | Schedule]


class Hyperparameters:
    """Reads and changes the settings of the optimizer whose state is in `store`.

    Attributes:
        varying: The numbers that are no Python numbers: each one's schedule, or None for an array.
    """

    def __init__(
        self,
        kind: type[refopt.Rule[Any]],
        given: dict[str, Any],
        groups: Sequence[Any],
        dialect: str | None,
    ) -> None:
        sources: Sources = {}
        start = mx.array(0, mx.uint64)

        def plain(kind: Any, group: int | None, settings: Mapping[str, Any]) -> dict[str, Any]:
            return {k: _plain(kind, Key(group, k), v, start, sources) for k, v in settings.items()}

        given = {k: v for k, v in given.items() if k != "learning_rate" or v is not None}
        by_pattern = isinstance(spec_of(given.get("manifold")), Mapping)  # a module is a dict too
        manifolds = given.pop("manifold") if by_pattern else {}
        given = plain(kind, None, given)
        limits = {name: given.pop(name) for name in CLIPPING & given.keys()}
        rule = kind.like(dialect, **given) if dialect else kind(**given)
        plain_groups = []
        for number, group in enumerate(groups):
            own_kind = rule_named(group.rule) if group.rule else kind
            own = plain(own_kind, number, {"lr_scale": group.lr_scale, **group.settings})
            plain_groups.append(refopt.Group(group.match, group.rule, like=group.like, **own))
        self.store = StateStore(
            refopt.Optimizer(
                rule,
                groups=tuple(plain_groups),
                manifolds=tuple((pattern, spec_of(m)) for pattern, m in manifolds.items()),
                clipping=refopt.Clipping(**limits).in_dialect(rule.dialect),
            )
        )
        for group in (None, *range(len(groups))):
            _check_nesterov(self.store.settings, group)
            _check_lr_scale(self.store.settings, group)
        for key, source in sources.items():
            check_rate_is_read(self.store.settings, key, source, start)
        self.varying: dict[Key, Schedule | None] = {}
        self._written_by_traces: set[str] = set()
        self._adopt(sources)

    @property
    def schedules(self) -> dict[Key, Schedule]:
        """The numbers that follow a schedule."""
        return {key: schedule for key, schedule in self.varying.items() if schedule is not None}

    def rates(self) -> Rates:
        """The values for the next step."""
        state = self.store.state
        rates = Rates(state["learning_rate"], state["numbers"])
        for key, schedule in self.varying.items():
            if schedule is not None:
                self._written_by_traces.add(key.name)  # if this step is being traced
                rates = self._with_value(rates, key, _scalar(key.name, schedule(state["step"])))
        return rates

    def get(self, group: int | None, name: str) -> Any:
        """The setting that applies to a group. A number that varies comes as an array."""
        kind, values = values_in(self.store.settings, group)
        owner = group if sets_itself(self.store.settings, group, name) else None
        if name == "learning_rate" and owner is None:
            return self.store.state["learning_rate"]
        if name not in places(kind) or values[name] is None:
            return values[name]
        vector, own = self.store.state["numbers"][vector_number(group)], places(kind)[name]
        numbers = [
            entry(vector, place.offset) if Key(owner, name, i) in self.varying else _shown(value)
            for i, (place, value) in enumerate(zip(own, entries_of(values[name]), strict=True))
        ]
        return tuple(numbers) if len(own) > 1 else numbers[0]

    def set(self, group: int | None, name: str, value: Any) -> None:
        """Change a setting. Only a new switch or a new schedule makes a step trace again."""
        store, schedules = self.store, self.schedules
        sources: Sources = {}
        check_rate_is_read(store.settings, Key(group, name), value, store.state["step"])
        if (group, name) == RATE[:2]:
            self._set_rate(value)
        else:
            if name == "manifold" and store.parameters:
                raise ValueError("the manifold cannot change once there is state on it")
            (kind, old), key = values_in(store.settings, group), Key(group, name)
            plain = _plain(kind, key, value, store.state["step"], sources)
            settings = replaced(store.settings, group, name, plain)
            if is_switch(settings, key) and old[name]:
                settings = switched_on(settings, [key])  # so that a velocity outlasts a 0
            if name == "nesterov":
                _check_nesterov(settings, group)
            if name == "lr_scale":
                _check_lr_scale(settings, group)
            self._change(group, name, settings)
            self._adopt(sources)
        if self.schedules != schedules:
            store.force_retrace()

    def _set_rate(self, value: Number) -> None:
        """Unlike any other number, an array is not checked, since that would wait for it."""
        rate = value(self.store.state["step"]) if callable(value) else value
        if not isinstance(rate, mx.array):
            conform("learning_rate", rate, NonNegative)
        self.store.state["learning_rate"] = _scalar("learning_rate", rate)
        self.varying[RATE] = value if callable(value) else None

    def _change(self, group: int | None, name: str, settings: refopt.Optimizer) -> None:
        store, old = self.store, self.store.settings
        if settings != old and switches_in(settings) != switches_in(old):
            switch(store, settings)
        if name in self._written_by_traces and not sets_itself(old, group, name):
            store.force_retrace()  # a trace would go on giving the group the optimizer's value
        store.settings = settings
        self.varying = {key: v for key, v in self.varying.items() if key[:2] != (group, name)}
        kind, values = values_in(settings, group)
        for own in {name, "has_own_rate" if name == "learning_rate" else name} & places(
            kind
        ).keys():
            for position, value in enumerate(entries_of(values[own])):
                self._write(Key(group, own, position), float(value or 0))

    def _adopt(self, sources: Sources) -> None:
        for key, source in sources.items():
            value = source(self.store.state["step"]) if callable(source) else source
            self._write(key, _scalar(key.name, value))
            self.varying[key] = source if callable(source) else None

    def _write(self, key: Key, value: float | mx.array) -> None:
        state = self.store.state
        rates = Rates(state["learning_rate"], state["numbers"])
        rates = self._with_value(rates, key, value)
        state.update(rates._asdict())
        # Left lazy, the new vectors could not be read from another thread.
        if not try_async_eval([*rates.numbers, rates.learning_rate]):
            self._written_by_traces.add(key.name)

    def _with_value(self, rates: Rates, key: Key, value: Any) -> Rates:
        if key == RATE:
            return rates._replace(learning_rate=value)
        settings, vectors = self.store.settings, list(rates.numbers)
        for group in followers(settings, key):
            place = places(kind_in(settings, group))[key.name][key.position]
            vectors[vector_number(group)] = written(vectors[vector_number(group)], place, value)
        return rates._replace(numbers=vectors)

    def current(self) -> refopt.Optimizer:
        """The settings with the values that are now in the state. It waits for the device.

        A momentum that rests is a plain 0 here, so the store takes them only through
        `keeping_velocity` and `ready_for_schedules`.
        """
        settings, state = self.store.settings, self.store.state
        rate = np.float32(state["learning_rate"])
        if np.float32(settings.rule.learning_rate) != rate:
            settings = replaced(settings, None, "learning_rate", max(float(str(rate)), 0))
        for key, was in list(numbers_in(settings)):
            kind = kind_in(settings, key.group)
            offset = places(kind)[key.name][key.position].offset
            now = float(np.asarray(state["numbers"][vector_number(key.group)])[offset])
            if key != RATE and np.float32(was) != now:
                settings = with_number(settings, key, now)
        return with_plain_zeros(settings)

    def schedules_within(self, settings: refopt.Optimizer) -> dict[Key, Schedule]:
        """The schedules that would still have a number to change under other settings."""
        old, numbers = self.store.settings, dict(numbers_in(settings))
        return {
            key: schedule
            for key, schedule in self.schedules.items()
            if key in numbers and kind_in(settings, key.group) is kind_in(old, key.group)
        }

    def make_room_for_velocities(self, edits: dict[str, Entries]) -> None:
        """Let these states keep their velocities, even where the momentum has only been 0."""
        old = self.store.settings
        if edits and (everywhere := keeping_velocity(old, [None, *range(len(old.groups))])) != old:
            groups = groups_with_velocity(everywhere, edits, self.store.parameters)
            if (settings := keeping_velocity(old, groups)) != old:
                switch(self.store, settings)

    def ready_for_schedules(self, settings: refopt.Optimizer) -> refopt.Optimizer:
        """Other settings, in which no number that follows a schedule is switched off by a 0."""
        return switched_on(settings, self.schedules_within(settings))


def _check_nesterov(settings: refopt.Optimizer, group: int | None) -> None:
    """Asking for it without any momentum is a mistake, as in MLX and PyTorch."""
    kind, values = values_in(settings, group)
    has_velocity = not is_switch(settings, Key(group, "momentum")) or values["momentum"]
    if sets_itself(settings, group, "nesterov") and values.get("nesterov") and not has_velocity:
        raise ValueError(f"{kind.__name__}: nesterov needs a momentum above 0")


def _check_lr_scale(settings: refopt.Optimizer, group: int | None) -> None:
    values = values_in(settings, group)[1]
    makes_own_rate = values.get("fixed_relative_step") or values.get("warmup_init")
    if values["lr_scale"] != 1 and makes_own_rate and values["relative_step"]:
        raise ValueError(
            "this Adafactor reads no learning rate, so lr_scale would do nothing. "
            "Give the group relative_step=False"
        )


def _shown(number: float) -> float:
    return 0.0 if number == ZERO_FOR_NOW else number


def _plain(kind: Any, key: Key, value: Any, step: mx.array, sources: Sources) -> Any:
    """The value with Python numbers in place of arrays and schedules, which go to `sources`."""
    update, own = update_of(kind), places(kind).get(key.name, ())
    if not own or key.name in update.FIXED:
        refuse_traced(key.name, value)
        return spec_of(value)
    is_pair = isinstance(value, list | tuple) or (isinstance(value, mx.array) and value.ndim == 1)
    if len(own) > 1 and not (is_pair and len(value) == len(own)):
        return value  # the reference says what is wrong with it
    defaults, numbers = entries_of(getattr(kind, key.name, None)), []
    for position, source in enumerate(value if len(own) > 1 else [value]):
        number = source(step) if callable(source) else source
        if callable(source) or isinstance(source, mx.array):
            sources[key._replace(position=position)] = source
        if isinstance(number, mx.array):
            number = _scalar(key.name, number)
            # A traced array has no value yet, and any valid one gives the same switches.
            number = (
                number.item()
                if try_eval(number)
                else dict(enumerate(defaults)).get(position) or 0.5
            )
        if number is not source and number == 0 and key.name in update.SWITCHES:
            number = ZERO_FOR_NOW
        numbers.append(number)
    return tuple(numbers) if len(own) > 1 else numbers[0]


def _scalar(name: str, value: Any) -> mx.array:
    if not isinstance(value, mx.array):
        return mx.array(float(value))
    if value.size != 1:
        raise TypeError(f"{name} must be one number, got an array of shape {value.shape}")
    return value.astype(mx.float32).reshape(())
