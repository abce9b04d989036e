"""Reads and validates declarations, as docs/declarations.md describes them."""

import dataclasses
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from conformance.protocol.declaration import OWN_DIALECT, PRECISIONS, QUANTIZED_STATES, Declaration
from conformance.protocol.requests import ADD_ONS
from refopt import RotaryEncoding
from refopt.registry import rules
from refopt.validation import choose, conform, field_types

# The path of a TOML file, what such a file holds, or one Declaration for every rule.
Declared = str | PathLike[str] | Mapping[str, Any] | Declaration

# The entry for the subjects that have no table, such as the manifolds.
OTHERS = "*"
KEYS = {field.name: field.type for field in dataclasses.fields(Declaration)}
# A manifold is the case's to choose, and how state is stored is declared as a precision.
UNDECLARABLE = ("dialect", "manifold", "state_dtype", "rounding")


class Declarations(dict[str, Declaration]):
    """What has been read: a whole declaration for every subject, and one for the `OTHERS`."""


def dialects() -> list[str]:
    """The name of every dialect."""
    return list(dict.fromkeys(name for rule in rules().values() for name in rule.DIALECTS))


def subjects() -> list[str]:
    """The subjects that can have a table of their own."""
    return [*rules(), "Rotary"]


def declarable_settings(subject: str) -> dict[str, Any]:
    """The annotation of each setting that a target may declare for this subject."""
    if subject == "Rotary":
        fields = dataclasses.fields(RotaryEncoding)
        return {field.name: field.type for field in fields if get_origin(field.type) is Literal}
    rule: Any = rules()[subject]
    types = field_types(rule)
    return {name: kind for name, kind in types.items() if name not in {*UNDECLARABLE, *ADD_ONS}}


def switches(subject: str) -> dict[str, tuple[Any, ...]]:
    """The values of each setting that is no number."""
    return {
        name: (False, True) if kind is bool else get_args(kind)
        for name, kind in declarable_settings(subject).items()
        if kind is bool or get_origin(kind) is Literal
    }


def read_declarations(source: Declared, below: Declarations | None = None) -> Declarations:
    """Each subject's declaration. What the source does not mention stays as it is `below`."""
    if isinstance(source, Declarations):
        return source
    with _blaming(source):
        shared, tables = _split(source)
        found = Declarations()
        for subject in (*subjects(), OTHERS):
            declaration = below[subject] if below else Declaration()
            with _blaming(f"[{subject}]"):
                for table in (_part_for(subject, shared), tables.get(subject, {})):
                    declaration = _amended(subject, declaration, table)
            found[subject] = declaration
        _check_least_size([*tables.items(), (None, shared)], found)
        return found


def named_subjects(source: Declared) -> list[str]:
    """The subjects for which the source has a table."""
    with _blaming(source):
        return list(_split(source)[1])


@contextmanager
def _blaming(place: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        name = place if isinstance(place, str | PathLike) else "declarations"
        raise ValueError(f"{name}: {error}") from None


def _split(source: Declared) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The keys at the top, and the table of each subject, with all names checked."""
    if isinstance(source, str | PathLike):
        try:
            source = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ValueError(error.strerror) from None
    entries = _by_known_names("key or rule", _entries(source), [*KEYS, *subjects()])
    tables = {}
    for subject in [name for name in entries if name not in KEYS]:
        with _blaming(f"[{subject}]"):
            tables[subject] = _checked(_entries(entries.pop(subject)), [subject])
    return _checked(entries, subjects()), tables


def _entries(table: Any) -> Mapping[str, Any]:
    if isinstance(table, Declaration):
        return table.stated()
    if not isinstance(table, Mapping):
        raise TypeError(f"a table is expected, got {table!r:.60}")
    return table


def _by_known_names(what: str, table: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    named = {choose(what, conform(f"a {what}", k, str), known): v for k, v in table.items()}
    if len(named) < len(table):
        raise ValueError(f"a {what} comes twice, in different letter case: {', '.join(table)}")
    return named


def _known(key: str, subject: str) -> list[str]:
    """The names that this key can hold for a subject."""
    if subject == OTHERS:
        return []
    if key == "precision":
        only = {"bfloat16-iterations": ("Muon", "NorMuon"), "float32-angles": ("Rotary",)}
        if subject == "Rotary":
            return [name for name, owners in only.items() if subject in owners]
        return [name for name in PRECISIONS if subject in only.get(name, [subject])]
    if subject == "Rotary":
        return list(declarable_settings(subject)) if key == "settings" else []
    if key == "like":
        return list(rules()[subject].DIALECTS)
    if key == "moments":
        return ["step", *rules()[subject]().blank_state((2, 2)).kinds()]
    # A wrapper cannot ask for the average that `ema` keeps, so that argument would go unused.
    return [*declarable_settings(subject), *sorted(ADD_ONS - {"ema"}) * (key == "arguments")]


def _checked(table: Mapping[str, Any], scope: list[str]) -> dict[str, Any]:
    """A table in plain form. Each name in it must mean something to a subject in the scope."""
    checked = {}
    for key, value in _by_known_names("key", table, KEYS).items():
        if key == "precision" and isinstance(value, str):
            value = [value]
        value = conform(key, dict(value) if isinstance(value, Mapping) else value, KEYS[key])
        if key in ("like", "precision") or isinstance(value, dict):
            known = list(dict.fromkeys(name for s in scope for name in _known(key, s)))
        if key == "like" and value is not None:
            value = choose("dialect", value, [OWN_DIALECT, *known])
        elif key == "precision":
            value = tuple(dict.fromkeys(choose("precision", name, known) for name in value))
        elif isinstance(value, dict):
            value = _by_known_names("moment" if key == "moments" else "setting", value, known)
        checked[key] = value
    return checked


def _part_for(subject: str, shared: dict[str, Any]) -> dict[str, Any]:
    """What the keys at the top mean for one subject."""
    part = dict(shared)
    for key, value in shared.items():
        if isinstance(value, dict):
            part[key] = {name: v for name, v in value.items() if name in _known(key, subject)}
        elif key == "precision":
            part[key] = tuple(name for name in value if name in _known(key, subject))
    return part


def _amended(subject: str, declaration: Declaration, table: dict[str, Any]) -> Declaration:
    """A table's names are added to those that are there. Its other keys replace what is there."""
    changes = dict(table)
    if "settings" in table and subject != OTHERS:
        kinds = declarable_settings(subject)
        changes["settings"] = {k: conform(k, v, kinds[k]) for k, v in table["settings"].items()}
    for key in changes.keys() & {"settings", "arguments", "moments"}:
        changes[key] = names = getattr(declaration, key) | changes[key]
        if key != "settings" and len(set(names.values())) < len(names):
            raise ValueError(f"two of the {key} have the same name: {names}")
    amended = dataclasses.replace(declaration, **changes)
    if set(QUANTIZED_STATES) <= set(amended.precision):
        raise ValueError(f"state is stored in one way, not as {' and '.join(QUANTIZED_STATES)}")
    return amended


def _check_least_size(
    tables: list[tuple[str | None, dict[str, Any]]], found: dict[str, Declaration]
) -> None:
    for subject, table in tables:
        reached = [found[subject]] if subject else found.values()
        quantized = any(name in QUANTIZED_STATES for own in reached for name in own.precision)
        if table.get("quantized_from") and not quantized:
            raise ValueError(f"quantized_from needs the precision {' or '.join(QUANTIZED_STATES)}")
