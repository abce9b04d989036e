"""Commands end cleanly: on Ctrl-C, on a timeout, and when their reader leaves."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

REFOPT = [sys.executable, "-m", "conformance"]
SLEEPER = shlex.join([sys.executable, "-c", "import time; time.sleep(600)"])
SLOW_TARGET = """
import pathlib, time
from conformance.targets.reference import ReferenceTarget

class Slow(ReferenceTarget):
    compiles_slowly = True

    def run(self, request):
        pathlib.Path("running").touch()
        time.sleep(600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "parent alone"])
@pytest.mark.parametrize("moment", ["handshake", "workers start", "workers run"])
def test_ctrl_c_leaves_no_traceback_and_no_child(tmp_path, moment, send):
    (tmp_path / "slow.py").write_text(SLOW_TARGET)
    words = ["--exec", SLEEPER] if moment == "handshake" else ["--target", "slow.py:Slow"]
    check = psutil.Popen(
        [*REFOPT, "check", *words, "-k", "step-2"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A test run in the background would pass on that it ignores the signal.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    conditions = {
        "handshake": check.children,
        "workers start": lambda: len(check.children()) > 1,
        "workers run": (tmp_path / "running").exists,
    }
    wait_until(conditions[moment])
    time.sleep(0.1)
    children = check.children(recursive=True)
    send(check.pid, signal.SIGINT)
    _, errors = check.communicate(timeout=60)
    assert (check.returncode, errors) == (130, b"refopt: interrupted\n")
    wait_until(lambda: not any(map(is_running, children)))


def test_the_timeout_holds_although_a_helper_keeps_the_pipes_open(tmp_path):
    script = f"import subprocess; helper = subprocess.Popen({shlex.split(SLEEPER)}, "
    script += "start_new_session=True); open('pid', 'w').write(str(helper.pid))"
    child = shlex.join([sys.executable, "-c", script])
    try:
        words = [*REFOPT, "check", "--timeout", "0.5", "--exec", child]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert done.returncode == 2 and "did not reply within 3 s" in done.stderr


def test_a_reader_that_leaves_changes_neither_the_reports_nor_the_status(tmp_path):
    words = [*REFOPT, "check", "--target", "refopt", "-k", "lion/step-2", "--json", tmp_path / "r"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as check:
        check.stdout.close()
        assert (check.stderr.read(), check.wait()) == (b"", 0)
    assert json.loads((tmp_path / "r").read_text())["passed"]
