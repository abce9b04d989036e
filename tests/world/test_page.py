"""Each bug in docs/peers.md shows without refopt."""

import re
import subprocess

from docs.peer_matrix import ADAPTERS
from tests.causes import PAGE
from tests.pages import run_page


def test_the_python_runs():
    run_page(PAGE)


def test_the_javascript_prints_what_its_comments_say():
    code = "".join(re.findall(r"(?s)```js\n(.*?)```", PAGE.read_text(encoding="utf-8")))
    command = ["node", "--input-type=module", "--eval", code]
    printed = subprocess.check_output(command, cwd=ADAPTERS / "tfjs", text=True).split()
    assert printed and printed == re.findall(r"// (\S+)\n", code)
