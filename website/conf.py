"""Sphinx's settings. The source folder is the repository's root, so links work as they do there."""

import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.append(str(Path(__file__).parent))

project = html_title = "refopt"
extensions = [
    "myst_parser",
    "sphinx_external_toc",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "docstrings",
]
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "website/*.rst"]
exclude_patterns = [".*", "build", "**/node_modules"]
external_toc_path = "website/navigation.yml"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4

default_role = "literal"
highlight_language = "none"
autodoc_default_options = {"members": True, "special-members": "__call__", "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_copy_source = html_show_copyright = False
html_static_path = ["static", "node_modules/katex/dist"]
html_css_files = ["katex.min.css", "site.css"]
html_js_files = ["mathematics.js"]
# Sphinx loads this script on the pages that have mathematics. KaTeX stands in for MathJax, which
# would fetch some of its fonts from the network.
mathjax_path = "katex.min.js"


def copy_home_page(app: Sphinx, error: Exception | None) -> None:
    """A web server looks for index.html."""
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("build-finished", copy_home_page)
