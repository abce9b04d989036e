"""A Sphinx extension that turns the project's plain docstrings into reStructuredText."""

import re
import textwrap
from typing import Any

from sphinx.application import Sphinx

# Equations assign with an arrow, align their columns with spaces, or have no closing full stop.
EQUATIONS = re.compile(r"←|\S {3,}\S|[^.:]\Z")
SECTION_OR_EXAMPLE = re.compile(r"\s*(\w+:\n|>>>)")
CODE_OR_MARKUP = re.compile(r"(`[^`]+`)(\w?)|([|*])")


def escaped(text: str) -> str:
    """The text, with |x| and x* kept from being read as markup."""

    def replacement(match: re.Match[str]) -> str:
        code, letter, sign = match.groups()
        return f"\\{sign}" if sign else f"{code}\\ {letter}" if letter else code

    return CODE_OR_MARKUP.sub(replacement, text)


def converted(paragraph: str, is_first: bool) -> str:
    if paragraph.startswith(">>>"):
        return paragraph
    if not is_first and not SECTION_OR_EXAMPLE.match(paragraph) and EQUATIONS.search(paragraph):
        return "::\n\n" + textwrap.indent(paragraph, "    ")
    return escaped(paragraph)


def convert(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    if (getattr(value, "__module__", None) or "").startswith("mlx."):
        return  # MLX's own docstrings are reStructuredText already.
    paragraphs = "\n".join(lines).strip().split("\n\n")
    text = "\n\n".join(converted(paragraph, i == 0) for i, paragraph in enumerate(paragraphs))
    lines[:] = [*text.splitlines(), ""]


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", convert, priority=400)  # before Napoleon reads them
