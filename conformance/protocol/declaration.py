"""What a target says of how it implements one subject, so that it is judged by that."""

from dataclasses import dataclass, field
from typing import Any

from refopt.validation import Count

# The name of refopt's own dialect, with which one rule can leave the dialect of the others.
OWN_DIALECT = "refopt"

# Each way of being less exact than float32, as it ends a sentence about the target.
PRECISIONS = {
    "bfloat16-iterations": "runs the Newton–Schulz iterations in bfloat16",
    "float32-angles": "computes frequencies and angles in float32",
    "stochastic-rounding": "rounds a 16-bit parameter up or down at random after each step",
    "16-bit-state": "keeps the moments and intermediate results of a 16-bit parameter in its dtype",
    "bfloat16-state": "stores its moments in bfloat16",
    "8-bit-state": "stores its moments in blocks of 8-bit codes",
}
QUANTIZED_STATES = ("bfloat16-state", "8-bit-state")


@dataclass(frozen=True)
class Declaration:
    """Where an implementation of one rule, or of rotary encoding, differs from refopt on purpose.

    Attributes:
        like: The dialect that it follows.
        settings: Switches and defaults of its own, under refopt's names. They override `like`.
        arguments: For refopt's name of a setting, the name of the constructor's argument.
        moments: For refopt's name of a moment, its key in the implementation's state.
        precision: The ways in which it is less exact than float32, from `PRECISIONS`.
        overwrites_gradients: Whether a step may leave other values in the caller's gradients.
        quantized_from: The least number of elements at which a tensor's state is quantized.
    """

    like: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    moments: dict[str, str] = field(default_factory=dict)
    precision: tuple[str, ...] = ()
    overwrites_gradients: bool = False
    quantized_from: Count = 0

    def stated(self) -> dict[str, Any]:
        """The keys that say something, as a table of a declaration file has them."""
        return {key: value for key, value in vars(self).items() if value}

    def described(self) -> list[str]:
        """One sentence for each thing that is declared."""
        lines = [f"It follows the dialect of {self.like}."] if self.like else []
        if self.settings:
            own = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
            lines.append(f"Unless a case chooses otherwise, it has {own}.")
        for holder, names in (("constructor", self.arguments), ("state", self.moments)):
            if names:
                pairs = ", ".join(f"{theirs} for {ours}" for ours, theirs in names.items())
                lines.append(f"Its {holder} has the name {pairs}.")
        for name in self.precision:
            limited = self.quantized_from and name in QUANTIZED_STATES
            limit = f", for tensors of {self.quantized_from:,} elements or more" if limited else ""
            lines.append(f"It {PRECISIONS[name]}{limit}.")
        if self.overwrites_gradients:
            lines.append("It may overwrite the gradients, so they are not compared.")
        return lines
