"""Runs the code blocks of a page in order, in one namespace and in the current folder."""

import doctest
import re
import shlex
from pathlib import Path

from conformance.commands.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for name, language, code in re.findall(
        r"(?s)(?:`(\w+\.(?:py|toml))`:\n\n)?```(\w*)\n(.*?)```", text
    ):
        if name:
            Path(name).write_text(code)
        if language == "python":
            if f"--rules {name}" not in text or not name:  # or its rules would be registered twice
                exec(code, namespace)
        elif language == "pycon":
            # A traceback may pass through an earlier block, which doctest knows by its name.
            block = f"{page.name} at character {text.index(code)}"
            test = doctest.DocTestParser().get_doctest(code, namespace, block, None, 0)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            namespace = test.globs
        elif language == "sh":
            for program, *words in map(shlex.split, code.splitlines()):
                assert program == "refopt" and main(words) == 0
        else:
            # The README's shell commands are the ones that CI itself runs.
            scripts = [ROOT / ".ci/run", ROOT / ".github/workflows/tests.yml"]
            ci = "".join(script.read_text() for script in scripts)
            assert language in ("text", "toml", "js", "yaml") or all(
                line in ci for line in code.splitlines()
            )
