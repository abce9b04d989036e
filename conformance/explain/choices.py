"""Turns the words on the command line into rules, settings and arrays."""

import ast
import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

import refopt
from conformance.suite.twins import check_has_twin
from refopt import registry
from refopt.arrays import Array
from refopt.validation import choose

Rules = dict[str, refopt.Rule[Any]]

MOMENTUM = "momentum"  # SGD with momentum, which a course treats as a method of its own
ROPE = "rope"


def known_name(word: str) -> str:
    """Both rms-prop and rms_prop are RMSprop, though a user's rule may have an underscore."""
    names = [MOMENTUM, ROPE, *registry.rules()]  # so a user's rule may take one of the first two
    is_known = word.lower() in map(str.lower, names)
    return choose("rule", word if is_known else word.replace("-", "").replace("_", ""), names)


def chosen_rules(names: list[str], assignments: list[str], dialects: list[str]) -> Rules:
    """Each named rule in each dialect, under the heading of its column."""
    kinds: dict[str, type[refopt.Rule[Any]]] = {
        name: refopt.SGD if name == MOMENTUM else registry.rule_named(name) for name in names
    }
    if len(kinds) < len(names):
        raise ValueError("a rule is named twice. To compare its dialects, give --like twice")
    rules: Rules = {}
    for name, settings in _settings(kinds, assignments).items():
        kind = kinds[name]
        for word in dialects or ["refopt"]:
            dialect = choose(f"dialect of {kind.__name__}", word, ["refopt", *kind.DIALECTS])
            heading = f"{name} ({dialect})" if dialects else name
            rules[heading] = (
                kind(**settings) if dialect == "refopt" else kind.like(dialect, **settings)
            )
    return rules


def _settings(
    kinds: dict[str, type[refopt.Rule[Any]]], assignments: list[str]
) -> dict[str, dict[str, Any]]:
    """NAME=VALUE is for every rule that has the setting, and RULE.NAME=VALUE for one rule."""
    settings: dict[str, dict[str, Any]] = {}
    for name, kind in kinds.items():
        check_has_twin(kind)
        settings[name] = {"learning_rate": 0.1}
        settings[name] |= {"manifold": refopt.Sphere()} if hasattr(kind, "manifold") else {}
        settings[name] |= {"momentum": 0.9} if name == MOMENTUM else {}
    for text in sorted(assignments, key=lambda text: "." in text.partition("=")[0]):
        owner = text.partition("=")[0].rpartition(".")[0]
        owners = [choose("rule of this command", known_name(owner), kinds)] if owner else kinds
        accepted = {name: kinds[name]().settings() for name in owners}
        known = [setting for names in accepted.values() for setting in names]
        setting, value = assigned(text.removeprefix(f"{owner}."), " or ".join(owners), known)
        for name in owners:
            if setting in accepted[name]:
                settings[name][setting] = value
    return settings


def assigned(text: str, owner: str, known: Iterable[str]) -> tuple[str, Any]:
    """The setting and the value in NAME=VALUE."""
    name, _, written = text.partition("=")
    name = "learning_rate" if name.lower() == "lr" else name.replace("-", "_")
    name = choose(f"setting of {owner}", name, known)
    if name == "manifold":
        return name, refopt.manifolds.manifold_named(written.replace("-", ""))
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(written.capitalize())
    return name, written.lower()


def described(rule: refopt.Rule[Any], spell_out_dialect: bool) -> str:
    """The rate, and the settings that are no defaults, with or without those of the dialect."""
    kind, dialect = type(rule), None if spell_out_dialect else rule.dialect
    usual = (kind.like(dialect) if dialect else kind()).settings()
    own = [
        f"{name}={value}"
        for name, value in rule.settings().items()
        if value != usual[name] and name not in ("learning_rate", "dialect")
    ]
    return ", ".join([f"lr={rule.learning_rate:g}", *own])


def numbers(option: str, text: str) -> Array:
    """A vector from 1,-2 or a matrix from 1,2;3,4."""
    rows = [row.replace(",", " ").split() for row in text.strip("[] ").split(";")]
    with contextlib.suppress(ValueError):
        if all(rows):
            return np.array(rows if len(rows) > 1 else rows[0], float)
    raise ValueError(f'{option} takes numbers such as 1,-2 or "1,2;3,4", got {text!r}')


def usual_parameter(rules: Rules) -> Array:
    """A parameter that all these rules can take, and that is small enough to follow by hand."""
    needs_matrix = any(
        rule.coupled_axes == 2 or not (rule.POINTWISE or isinstance(rule, refopt.Twiddle))
        for rule in rules.values()
    )
    manifolds = [getattr(rule, "manifold", None) for rule in rules.values()]
    x = np.eye(2) if needs_matrix else np.array([1.0, 0.0])
    return x / 2 if any(isinstance(m, refopt.PoincareBall) for m in manifolds) else x


def usual_gradient(x: Array) -> Array:
    """A gradient for x whose elements differ in size and sign."""
    return np.resize([2.0, -0.5, 1.0, 0.25, -1.0], x.shape)
