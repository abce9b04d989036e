"""Checks every peer and rewrites the table in peers.md: `python -m docs.peer_matrix`."""

import re

from conformance.checking import runner
from conformance.protocol.judge import Result
from conformance.targets import open_targets
from docs.generate import DOCS, table

PEERS = ["torch", "optax", "keras", "mlx.optimizers", "geoopt"]


def cell(results: list[Result]) -> str:
    parts = [
        [r.status == "passed" for r in results if ("16" in r.case.dtype) == narrow]
        for narrow in (False, True)
    ]
    return ", ".join(f"{sum(passes)}/{len(passes)}" for passes in parts if passes)


def main() -> None:
    targets = [target for name in PEERS for target in open_targets(name)]
    columns = [[r for r in runner.check(target) if r.status != "unsupported"] for target in targets]
    subjects = sorted({result.case.subject for column in columns for result in column})
    rows = [
        [s, *(cell([r for r in column if r.case.subject == s]) for column in columns)]
        for s in subjects
    ]
    versions = "; ".join(dict.fromkeys(target.version for target in targets))
    text = f"{table(['', *(target.name for target in targets)], rows)}\n\n{versions}.\n"
    page = DOCS / "peers.md"
    old = page.read_text(encoding="utf-8")
    page.write_text(
        re.sub(r"(?s)(?<=<!-- matrix -->\n).*?(?=<!-- end -->)", text, old), encoding="utf-8"
    )


if __name__ == "__main__":
    main()
