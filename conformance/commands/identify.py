"""`refopt identify`"""

from argparse import Namespace

from rich import box
from rich.console import Console
from rich.table import Table

from conformance.checking.identify import identify
from conformance.commands.shared import targets_of
from conformance.reports.terminal import printable
from conformance.targets.target import CannotRunError


def run(arguments: Namespace, console: Console) -> int:
    with targets_of(arguments) as targets:
        identities = identify(targets[0])
    if not identities:
        raise CannotRunError("the target answered no float32 probe of any rule")
    table = Table("Rule", "Switches", "Matches", box=box.SIMPLE_HEAD, show_lines=True)
    for identity in identities:
        switches = "\n".join(f"{name}={value}" for name, value in (identity.switches or {}).items())
        matches = [
            f"{name}{'' if name in identity.same_defaults else ' (other defaults)'}"
            for name in identity.libraries
        ]
        table.add_row(
            identity.rule,
            "no setting fits" if identity.switches is None else switches,
            "\n".join(matches) or "no library",
        )
    console.print(printable(targets[0].name), style="bold")
    console.print(table)
    console.print("Switches that the probes cannot see in this target are left out.")
    return 0
