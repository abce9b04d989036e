"""Tells an optimizer's rule from its name."""

import functools
import re
from typing import Any

from conformance.targets.target import CannotRunError
from refopt.registry import rules

# The words of "FusedAdamW8bit", "CPUAdam" or "adam_step".
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def rule_in_name(make: Any) -> str:
    """The rule that a class or function is named after, or else one of its base classes."""
    while isinstance(make, functools.partial):
        make = make.func
    names = [getattr(kind, "__name__", "") for kind in getattr(make, "__mro__", [make])]
    if rule := next(filter(None, map(_rule_among_words, names)), None):
        return rule
    name = names[0] or "it"
    raise CannotRunError(
        f"the name {name} does not tell which rule it implements. Say so, as in "
        f'--target FILE.py:{name}:AdamW, or in Python with {{"AdamW": {name}}}. '
        f"The rules are {', '.join(rules())}"
    )


def _rule_among_words(name: str) -> str | None:
    words = [word.lower() for word in WORD.findall(name)]
    spans = [(i, j) for i in range(len(words)) for j in range(i + 1, len(words) + 1)]
    for rule in sorted(rules(), key=len, reverse=True):
        parts = {part.lower() for part in WORD.findall(rule)}
        if len(parts) > 2 and parts <= set(words):  # in any order, as in AdamWScheduleFree
            return rule
        for i, j in spans:
            if "".join(words[i:j]) == rule.lower():
                # One more letter makes another rule, as in QAdam or AdamP.
                beside = words[max(i - 1, 0) : i] + words[j : j + 1]
                return None if any(len(w) == 1 and w.isalpha() for w in beside) else rule
    return None
