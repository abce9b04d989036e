"""What an implementation must offer in order to be checked."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace

from conformance.protocol.case import Case, Reply, Request
from conformance.protocol.declaration import Declaration
from conformance.protocol.declaring import OTHERS, Declared, read_declarations
from conformance.protocol.requests import LATER_FEATURES, LATER_SETTINGS


class CannotRunError(Exception):
    """The check cannot start, so there is no verdict."""


class UnsupportedError(Exception):
    """A target declines a request. For something that it declared, that is a failure."""


class Target:
    """An implementation under test. Subclass it, set `supports` and write `run`.

    Attributes:
        like: The dialect to judge it by. None is refopt's own.
        declarations: Where it differs from refopt on purpose: the path of a TOML file, or what
            such a file holds. A table may be a `Declaration`. See docs/declarations.md.
        reads_names: Which of a declaration's "arguments" and "moments" it acts on.
        compiles_slowly: Have `refopt check` spread the subjects over several processes.
        supports: For each subject, such as "Adam", its features. "*" stands for all of either,
            except the `LATER_SETTINGS` and `LATER_FEATURES`.
    """

    name: str = "custom"
    version: str = ""
    device: str = "cpu"
    like: str | None = None
    declarations: Declared | None = None
    reads_names: Collection[str] = ()
    compiles_slowly: bool = False
    supports: Mapping[str, Collection[str]] = {}

    _amendments: tuple[Declared, ...] = ()
    _read: tuple[object, dict[str, Declaration]] = (None, {})

    def run(self, request: Request) -> Reply:
        """Answer one request, as docs/protocol.md says. Arrays are NumPy's."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what the target holds."""

    def declare(self, source: Declared) -> None:
        """Add declarations, which override its own. Raise if it cannot act on one of them."""
        for declaration in read_declarations(source).values():
            for key in declaration.stated().keys() & {"arguments", "moments"}:
                if key not in self.reads_names:
                    raise ValueError(
                        f"{self.name} is sent refopt's names and translates them itself, "
                        f"so {key} cannot be declared for it"
                    )
        self._amendments += (source,)

    def declaration(self, subject: str) -> Declaration:
        """What it has declared for this subject. Without a dialect there, `like` applies."""
        sources = (self.declarations or {}, *self._amendments)
        if self._read[0] != sources:
            found: dict[str, Declaration] = {}
            for source in sources:
                found = read_declarations(source, below=found)
            self._read = copy.deepcopy(sources), found
        own = self._read[1].get(subject, self._read[1][OTHERS])
        return replace(own, like=own.like or self.like)

    def declaration_for(self, case: Case) -> Declaration:
        """The one that a case is judged by. A case of clipping takes its steps with a rule."""
        return self.declaration(case.request.get("rule", case.subject))

    def lacks(self, case: Case) -> list[str]:
        """What the case needs and the target has not declared."""
        if case.subject not in self.supports and "*" not in self.supports:
            return [case.subject]
        missing = [need for need in case.needs if not self.declares(case.subject, need)]
        return [need for need in missing if not self._has_fixed(need, case)]

    def _has_fixed(self, setting: str, case: Case) -> bool:
        """Whether it has declared as its own the very value that the case chooses."""
        own = self.declaration_for(case).settings
        if setting not in own:
            return False
        groups = case.request.get("groups") or ()
        tables = [case.request["settings"], *(group["settings"] for group in groups)]
        chosen = [table[setting] for table in tables if setting in table]
        return all((tuple(v) if isinstance(v, list) else v) == own[setting] for v in chosen)

    def declares(self, subject: str, feature: str) -> bool:
        """Whether the target has this feature for this subject."""
        features = self.supports.get(subject, self.supports.get("*", ()))
        return feature in features or (
            "*" in features and feature not in LATER_SETTINGS | LATER_FEATURES
        )

    def require_device(self, device: str | None) -> None:
        """Raise if a device was asked for and the target runs on another."""
        if device and device != self.device.split()[0] and (device, self.device) != ("gpu", "cuda"):
            raise CannotRunError(f"{self.name} runs on {self.device}, not on {device}")
