"""The rules by name. Groups, records, the command line and the docs all find them here."""

import functools
import typing
from typing import Any, TypeVar

from refopt.records.items import Recordable
from refopt.rule import Rule
from refopt.state import State
from refopt.validation import choose

R = TypeVar("R", bound=type[Rule[Any]])

_RULES: dict[str, type[Rule[Any]]] = {}


def register(kind: R) -> R:
    """Make a rule known under the name of its class. A name that is taken is an error."""
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise TypeError(f"only a subclass of refopt.Rule can be registered, got {kind!r:.60}")
    if vars(kind).get("__annotations__") and "__dataclass_fields__" not in vars(kind):
        raise TypeError(f"{kind.__name__} needs @dataclass(frozen=True) below @register")
    state = state_type(kind)
    if state is State:
        raise TypeError(f"{kind.__name__} must name its state, as in Rule[{kind.__name__}State]")
    state.kinds()  # it refuses a field without a mark
    in_use = {name.lower(): rule for name, rule in _RULES.items()}
    in_use |= {own.__name__.lower(): own for own in map(state_type, _RULES.values())}  # type: ignore[misc]
    in_use |= {k.lower(): own for k, own in Recordable.TYPES.items() if is_built_in(own)}  # type: ignore[misc]
    for new in (kind, state):
        old = in_use.get(new.__name__.lower(), new)
        if old is not new or new in _RULES.values():
            raise ValueError(
                f"the name {new.__name__} is taken by {old.__module__}.{old.__qualname__}. Choose "
                "another, or call `unregister` first to define a rule of your own anew"
            )
    Recordable.TYPES |= {kind.__name__: kind, state.__name__: state}
    _RULES[kind.__name__] = kind
    return kind


def unregister(name: str) -> None:
    """Free the name of a rule of your own. Optimizers that were made with it must not be used."""
    kind = rule_named(name)
    if is_built_in(kind):
        raise ValueError(f"{kind.__name__} is part of refopt, and stays registered")
    del _RULES[kind.__name__], Recordable.TYPES[kind.__name__]


def is_built_in(kind: type) -> bool:
    """Whether a class is one of refopt's own."""
    return kind.__module__.startswith("refopt.")


def rules() -> dict[str, type[Rule[Any]]]:
    """Every rule by name."""
    return dict(_RULES)


def rule_named(name: str) -> type[Rule[Any]]:
    """The rule of this name, in any case. A near miss gets a suggestion."""
    return _RULES.get(name) or _RULES[choose("rule", name, _RULES)]


def check_registered(kind: type) -> None:
    """Raise unless this very class is what its name stands for."""
    if _RULES.get(kind.__name__) is not kind:
        raise ValueError(f"the rule {kind.__name__} is not registered: decorate it with `register`")


def state_type(kind: Any) -> type[State]:
    """The class in the brackets of `class Name(Rule[NameState])`, or else `State`."""
    return _state_type(kind)


@functools.cache
def _state_type(kind: Any) -> type[State]:
    for owner in kind.__mro__:
        for base in vars(owner).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, State):
                    return argument
    return State
