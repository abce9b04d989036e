"""Finds the names under which a constructor or a function takes a rule's settings."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from conformance.protocol import requests
from conformance.protocol.case import Request
from refopt.rule import Rule
from refopt.validation import choose

# For each setting that is taken: its argument, or one argument for each of its entries.
Arguments = dict[str, tuple[str, ...]]
# Takes a few steps with these keywords, and gives something by which two outcomes compare.
Attempt = Callable[[dict[str, Any]], object]

OTHER_NAMES = {
    "learning_rate": ["lr"],
    "betas": ["beta1 beta2", "beta_1 beta_2", "b1 b2"],
    "eps": ["epsilon", "eps1 eps2", "epsilon_1 epsilon_2"],
    "alpha": ["rho"],
    "weight_decay": ["wd"],
    "decoupled_decay": ["decoupled_weight_decay", "weight_decouple", "decouple_wd"],
    "bias_correction": ["correct_bias"],
    "decay_rate": ["beta2_decay", "beta_2_decay"],
    "clip_threshold": ["d", "clipping_threshold"],
    "beta_1": ["beta1"],
    "ns_coefficients": ["ns_coeffs", "muon_a muon_b muon_c"],
}
# These are about refopt's own storage and bookkeeping, whatever an argument of that name means.
NOT_PASSED = {"state_dtype", "rounding", "shared_step", "dialect"}
# Libraries mean different things by these names, so only a declared argument gets one.
NOT_PASSED |= requests.ADD_ONS - {"maximize"}


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that can be given by name."""
    parameters = inspect.signature(function).parameters
    return {
        name: p
        for name, p in parameters.items()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def spellings(setting: str, value: Any) -> list[tuple[str, ...]]:
    """The ways in which libraries take this setting."""
    lengths = {1, len(value)} if isinstance(value, tuple) else {1}
    known = [tuple(names.split()) for names in (setting, *OTHER_NAMES.get(setting, ()))]
    return [names for names in known if len(names) in lengths]


def find_arguments(
    function: Callable[..., Any], rule: Rule[Any], declared: Mapping[str, str], attempt: Attempt
) -> Arguments:
    """The settings that the signature names, and those that get through its `**kwargs`."""
    settings = {k: v for k, v in rule.settings().items() if k not in NOT_PASSED}
    named = named_parameters(function)
    is_open = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
    found = {ours: tuple(theirs.replace(",", " ").split()) for ours, theirs in declared.items()}
    taken = {name for names in found.values() for name in names}
    if not is_open:
        for name in sorted(taken - named.keys()):
            meant = choose(f"argument of {type(rule).__name__}", name, named)
            raise ValueError(f"{type(rule).__name__} has no argument {name!r}, but {meant!r}")
    for setting, value in settings.items():
        for names in spellings(setting, value):
            if named.keys() - taken >= set(names):
                found.setdefault(setting, names)
    return _with_unnamed(found, settings, attempt) if is_open else found


def keywords(arguments: Arguments, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that are taken, under the names of their arguments."""
    passed: dict[str, Any] = {}
    for setting, value in settings.items():
        if names := arguments.get(setting):
            passed |= zip(names, value if len(names) > 1 else [value], strict=True)
    return passed


def settings_to_pass(request: Request, own_defaults: bool) -> dict[str, Any]:
    """Every setting of a request. With `own_defaults`, only those that the case chose."""
    settings = (
        requests.given_settings(request) if own_defaults else requests.rule_of(request).settings()
    )
    return settings | ({"maximize": True} if request.get("maximize") else {})


def _with_unnamed(named: Arguments, settings: dict[str, Any], attempt: Attempt) -> Arguments:
    """Try each other setting. Where any keyword is swallowed, one counts if it changes a step."""
    found = dict(named)
    passed: dict[str, Any] = {}

    def outcome(more: dict[str, Any]) -> object:
        try:
            return attempt(passed | more)
        except Exception as error:
            return type(error)

    for setting, value in settings.items():
        before = outcome({"no_such_argument": 0})
        for names in [found[setting]] if setting in found else spellings(setting, value):
            changed = keywords({setting: names}, {setting: _another(value)})
            after = outcome(changed)
            if after is not TypeError and after != before:
                found[setting] = names
                # Later settings may act only together with this one, as Nesterov's does.
                passed |= {} if isinstance(after, type) else changed
                break
    return found


def _another(value: Any) -> Any:
    """A value that is valid where this one is, and that makes for another step."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return tuple(map(_another, value))
    if isinstance(value, int):
        return value + 1
    if isinstance(value, float):
        return value * 0.75 if abs(value) > 0.25 else 0.375
    return 0.375 if value is None else value
