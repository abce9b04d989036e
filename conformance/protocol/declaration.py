"""What a target says of how it implements one subject, so that it is judged by that."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Declaration:
    """Where an implementation of one rule, or of rotary encoding, differs from refopt on purpose.

    Attributes:
        like: The dialect that it follows.
        settings: Switches and defaults of its own, under refopt's names. They override `like`.
        arguments: For refopt's name of a setting, the name of the constructor's argument.
        moments: For refopt's name of a moment, its key in the implementation's state.
        precision: The ways in which it is less exact than float32.
        overwrites_gradients: Whether a step may leave other values in the caller's gradients.
    """

    like: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    moments: dict[str, str] = field(default_factory=dict)
    precision: tuple[str, ...] = ()
    overwrites_gradients: bool = False
