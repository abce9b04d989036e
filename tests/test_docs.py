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

NEED_OTHER_LIBRARIES = ("peers.md", "from-pytorch.md")


def page_id(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in NEED_OTHER_LIBRARIES], ids=page_id
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_generated_parts_are_current_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    assert text == rendered(text), "run: python -m docs.generate"
    assert [
        link
        for link in re.findall(r"\]\(([^)#]+)[^)]*\)", text)
        if not (page.parent / link).exists()
    ] == []


@pytest.mark.parametrize("name", rules())
def test_every_rule_has_a_reference_page_that_the_index_lists(name):
    reference, file = ROOT / "docs/reference", f"{name.lower()}.md"
    page = (reference / file).read_text(encoding="utf-8")
    assert f"<!-- rule: {name} -->" in page and "](../learn/" in page
    assert (f"<!-- dialects: {name} -->" in page) == bool(rules()[name].DIALECTS)
    assert f"[{name}]({file})" in (reference / "README.md").read_text(encoding="utf-8")


def test_every_picture_is_shown():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    pictures = (ROOT / "docs/pictures").iterdir()
    assert [file.name for file in pictures if f"pictures/{file.name})" not in text] == []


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
