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


def introduction(name: str) -> str:
    """What a rule does and why, and the papers that it comes from."""
    return "\n\n".join(idea(rule_named(name)))


def summaries(names: str) -> str:
    """One line for each of some rules, with a link to its page."""
    rows = [[f"[{name}]({name.lower()}.md)", idea(rule_named(name))[0]] for name in names.split()]
    return table(["Rule", "What it does"], rows)


def rule(name: str) -> str:
    """The equations, the state and the settings of a rule."""
    kind = rule_named(name)
    state = type(kind().blank_state((2, 2)))
    file = Path(inspect.getfile(kind)).name
    decays_first = "decay(x, g" in inspect.getsource(kind.step)
    parts = [
        "## Equations",
        f"```text\n{equations(kind)}\n```",
        "The [shared symbols](README.md#symbols) are defined in the index. "
        + "[Weight decay](weight-decay.md) is applied first. " * decays_first
        + f"The code is in [{file}](../../refopt/rules/{file}).",
        "## State",
        f"Between steps, the rule keeps the fields of `{state.__name__}`. {inspect.getdoc(state)}",
        inspect.getdoc(kind.init) or "",
        "## Settings",
        table(["Setting", "Default", "Meaning"], own_settings(kind)),
        f"{name} also has the [settings that all rules share](README.md#shared-settings).",
    ]
    return "\n\n".join(parts)


def meanings(kind: type) -> dict[str, str]:
    """What the `Args:` of a class, and of the classes that it extends, say about each setting."""
    found = {}
    for base in reversed(kind.__mro__):
        section = inspect.cleandoc(base.__doc__ or "").partition("Args:\n")[2].split("\n\n")[0]
        for name, text in re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", section):
            found[name] = " ".join(text.split())
    return found


def setting_rows(kind: type, defaults: dict[str, Any]) -> list[list[str]]:
    meaning = meanings(kind)
    return [[f"`{name}`", f"`{value!r}`", meaning[name]] for name, value in defaults.items()]


def own_settings(kind: type[refopt.Rule[Any]]) -> list[list[str]]:
    shared = refopt.Rule().settings().keys() - {"learning_rate"}
    return setting_rows(kind, {k: v for k, v in kind().settings().items() if k not in shared})


def shared_settings(_: str) -> str:
    """The settings that every rule has, apart from the learning rate."""
    defaults = {k: v for k, v in refopt.Rule().settings().items() if k != "learning_rate"}
    return table(["Setting", "Default", "Meaning"], setting_rows(refopt.Rule, defaults))


def dialects(name: str) -> str:
    """The settings that `like` changes for each library."""
    rows = [
        [f'`{name}.like("{like}")`', settings(row) or "None"]
        for like, row in getattr(refopt, name).DIALECTS.items()
    ]
    return table(["Dialect", "Settings that differ from the defaults"], rows)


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


KINDS = {
    kind.__name__: kind
    for kind in (
        introduction,
        summaries,
        rule,
        shared_settings,
        dialects,
        coverage,
        differences,
        mistakes,
        maps,
        docstring,
    )
}


def rendered(text: str) -> str:
    """A page with its generated parts up to date."""
    return PART.sub(lambda m: f"{m[1]}{KINDS[m[2]](m[3])}\n{m[4]}", text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(rendered(page.read_text(encoding="utf-8")), encoding="utf-8")
