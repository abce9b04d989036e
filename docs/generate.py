"""Rewrites the parts of the docs that come from the code: `python -m docs.generate`.

A part stands between `<!-- kind: arguments -->` and `<!-- end -->`.
"""

import inspect
import re
from pathlib import Path
from typing import Any

import refopt
from conformance.cases import catalogue
from conformance.explain.tracing import equations, idea
from refopt.registry import rule_named, rules

DOCS = Path(__file__).parent
PART = re.compile(r"(<!-- (\w+): ([^\n]*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={value!r}`" for name, value in values.items())


def rule(name: str) -> str:
    """The idea, equations, state, defaults and dialects of a rule."""
    kind = rule_named(name)
    state = type(kind().blank_state((2, 2)))
    own = {
        k: v
        for k, v in kind().settings().items()
        if k == "learning_rate" or k not in refopt.Rule().settings()
    }
    file = Path(inspect.getfile(kind)).name
    inherited = "step" not in vars(kind)
    parts = [
        *idea(kind),
        "" if inherited else f"```text\n{equations(kind)}\n```",
        f"**State** (`{state.__name__}`): {inspect.getdoc(state)} {inspect.getdoc(kind.init)}",
        f"**Defaults** ([{file}](../../refopt/rules/{file}) explains each): {settings(own)}",
        "[Weight decay](README.md#weight-decay) comes first."
        * ("decay(x, g" in inspect.getsource(kind.step)),
        dialects(name),
    ]
    return "\n\n".join(filter(None, parts))


def dialects(name: str) -> str:
    rows = [
        [like, settings(row) or "as ours"] for like, row in getattr(refopt, name).DIALECTS.items()
    ]
    return table([f"`{name}.like`", "Differs in"], rows) if rows else ""


def coverage(_: str) -> str:
    """Which rules have which dialects."""
    names = dict.fromkeys(like for kind in rules().values() for like in kind.DIALECTS)
    rows = [
        [like, ", ".join(n for n, kind in sorted(rules().items()) if like in kind.DIALECTS)]
        for like in names
    ]
    return table(["Dialect", "Rules"], rows)


def differences(dialect: str) -> str:
    """Every setting in which a dialect differs from our defaults."""
    kinds: dict[str, Any] = {**rules(), "Clipping": refopt.Clipping}
    rows = [
        [name, f"`{setting}`", f"`{getattr(kind, setting)!r}`", f"`{value!r}`"]
        for name, kind in sorted(kinds.items())
        for setting, value in kind.DIALECTS.get(dialect, {}).items()
    ]
    return table(["Rule", "Setting", "Ours", dialect], rows)


def mistakes(ids: str) -> str:
    return "\n".join(f"- {catalogue()[id].description} (`{id}`)" for id in ids.split())


def maps(names: str) -> str:
    """The formulas of some manifolds' maps."""
    rows = [
        [
            name,
            f"`{method}`",
            (inspect.getdoc(getattr(getattr(refopt, name), method)) or "").splitlines()[0],
        ]
        for name in names.split()
        for method in ("riemannian_gradient", "inner", "retract", "transport", "exp", "distance")
        if method in vars(getattr(refopt, name))
    ]
    return table(["Manifold", "Map", "Formula"], rows)


def docstring(path: str) -> str:
    """The docstring of something in `refopt`, as it stands."""
    found: Any = refopt
    for name in path.split("."):
        found = getattr(found, name)
    return f"```text\n{inspect.getdoc(found)}\n```"


KINDS = {f.__name__: f for f in (rule, dialects, coverage, differences, mistakes, maps, docstring)}


def rendered(text: str) -> str:
    """A page with its generated parts up to date."""
    return PART.sub(lambda m: f"{m[1]}{KINDS[m[2]](m[3])}\n{m[4]}", text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(rendered(page.read_text(encoding="utf-8")), encoding="utf-8")
