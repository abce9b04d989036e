import ast
import inspect
import re
import typing

import pytest

import mlx_backend
import refopt
from docs.generate import rendered
from refopt.registry import rules
from tests.pages import PAGES, ROOT, run_page

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
NEED_OTHER_LIBRARIES = ("peers.md", "from-pytorch.md")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in NEED_OTHER_LIBRARIES], ids=lambda page: page.stem
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@every_page
def test_generated_parts_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == rendered(text), "run: python -m docs.generate"
    assert [
        link
        for link in re.findall(r"\]\(([^)#]+)[^)]*\)", text)
        if not (page.parent / link).exists()
    ] == []


def test_every_rule_has_its_equations_in_the_guide():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in rules() if f"<!-- rule: {name} -->" not in text] == []


@pytest.mark.parametrize("package", [refopt, mlx_backend])
def test_every_public_name_has_a_docstring(package):
    for name in package.__all__:
        value = getattr(package, name)
        is_annotation = typing.get_origin(value)  # which can have none; see docs/own-rules.md
        if is_annotation or inspect.getmodule(value).__name__.startswith("mlx."):
            continue
        assert ast.get_docstring(tree := ast.parse(inspect.getsource(value))) or ast.get_docstring(
            tree.body[0]
        ), name
        for method, member in vars(value).items() if inspect.isclass(value) else ():
            if not method.startswith("_") and isinstance(
                member, (type(run_page), property, classmethod, staticmethod)
            ):
                assert inspect.getdoc(getattr(value, method)), f"{name}.{method}"
