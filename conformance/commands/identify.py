"""`refopt identify`"""

import textwrap
from argparse import Namespace

import tomli_w
from rich.console import Console

from conformance.commands.shared import targets_of, with_progress
from conformance.identifying.identify import Identity, identify
from conformance.protocol.declaration import OWN_DIALECT
from conformance.reports.terminal import printable
from conformance.targets.target import CannotRunError

FAILURES_SHOWN = 3


def run(arguments: Namespace, console: Console) -> int:
    path = arguments.write
    if arguments.force and not path:
        raise ValueError("--force needs --write")
    if path and not path.parent.is_dir():
        raise CannotRunError(f"{path}: there is no folder {path.parent}")
    if path and path.exists() and not arguments.force:
        raise CannotRunError(f"{path} exists. Give another name, or --force to overwrite it")
    with targets_of(arguments) as targets:
        identities = identify(targets[0], with_progress)
    if not identities:
        raise CannotRunError("the target answers no float32 probe of any rule")
    heading = _comment(f"What `refopt identify` found in the outputs of {targets[0].name}.")
    text = "\n".join([heading, *map(_table, identities)])
    console.print(text, soft_wrap=True)
    if path:
        with path.open("w" if arguments.force else "x", encoding="utf-8") as file:
            file.write(text)
        console.print(f"Written to {path}. Read it, and keep only what is intended.")
    return int(any(identity.failures or not identity.fits for identity in identities))


def _table(identity: Identity) -> str:
    """A subject's table, below comments on what it leaves unexplained."""
    remarks = [f"Not declared: {reason}." for reason in identity.withheld.values()]
    if not identity.fits:
        remarks.append("No dialect and no settings fit its outputs, so none are declared.")
    elif identity.libraries:
        remarks.append(f"Its switches and defaults fit {', '.join(identity.libraries)}.")
    if failures := identity.failures:
        some = ", ".join(failures[:FAILURES_SHOWN]) + ", …" * (len(failures) > FAILURES_SHOWN)
        remarks.append(f"`refopt check` still fails {len(failures)} of its cases: {some}")
    table = identity.declaration.stated()
    if identity.subject != "Rotary":
        table = {"like": OWN_DIALECT} | table
    return "".join(map(_comment, remarks)) + tomli_w.dumps({identity.subject: table})


def _comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), 96, break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)
